"""Input defences, which are applied between the stored pixels and any classifier."""
