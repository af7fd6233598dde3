"""`spillover evaluate`: worst-case robust accuracy."""
