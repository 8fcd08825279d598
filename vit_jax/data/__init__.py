"""Datasets, their order, and their augmentation."""
