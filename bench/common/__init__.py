"""Errors and validation helpers that every layer may import. Standard library and NumPy only."""
