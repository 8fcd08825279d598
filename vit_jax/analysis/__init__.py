"""Looks inside a trained image model. It computes arrays, and `report` draws them."""
