"""Worst-case evaluation: a cascade of searches, and the indicators of their failure."""
