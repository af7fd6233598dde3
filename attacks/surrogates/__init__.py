"""Differentiable wrappers of the source model."""
