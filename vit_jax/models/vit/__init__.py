"""The Vision Transformer. Start reading at model.py."""
