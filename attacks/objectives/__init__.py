"""The scores that an attack maximizes."""
