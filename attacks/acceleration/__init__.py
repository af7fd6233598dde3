"""Graph optimization of a private copy of the model."""
