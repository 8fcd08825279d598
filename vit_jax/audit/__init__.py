"""Finds what is wrong with a dataset, from its pictures and their features."""
