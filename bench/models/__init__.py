"""Load classifiers, with their preprocessing, from a name or a file, and run them."""
