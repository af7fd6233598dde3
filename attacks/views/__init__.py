"""Input transformations, over which an attack averages its gradient."""
