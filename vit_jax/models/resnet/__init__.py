"""Residual networks. Start reading at model.py."""
