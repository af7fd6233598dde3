"""Attack loops."""
