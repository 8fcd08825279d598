"""A model in use: its outputs for images, its translations, and its analysis."""
