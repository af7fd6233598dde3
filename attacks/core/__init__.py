"""Tensors, random streams, devices and model inspection, shared with the defenses."""
