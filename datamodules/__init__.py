"""Data set discovery, image loading and Lightning DataModules that yield uint8 tensors."""
