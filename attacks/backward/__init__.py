"""Modifications of the source model's backward pass."""
