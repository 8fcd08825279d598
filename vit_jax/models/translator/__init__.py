"""The sequence Transformer. Start reading at model.py."""
