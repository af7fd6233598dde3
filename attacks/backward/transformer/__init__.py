"""Modifications of a vision transformer's forward and backward passes."""
