"""ConvNeXt. Start reading at model.py."""
