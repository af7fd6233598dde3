"""Detectors. A new one is a module with `fit` and `score`, and a line in `defenses.registry`."""
