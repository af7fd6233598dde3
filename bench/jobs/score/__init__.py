"""Scoring of another tool's adversarial images."""
