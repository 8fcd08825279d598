"""Pairs of sentences: reading them, their subwords, and their batches."""
