"""Measurements against PyTorch. docs/performance.md has the commands and the results."""
