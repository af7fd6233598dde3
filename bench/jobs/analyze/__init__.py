"""CKA and Eigen-CAM on a finished transfer run."""
