"""Checks of each model's labels and preprocessing before any attack."""
