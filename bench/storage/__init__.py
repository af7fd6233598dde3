"""The run directory: its layout, keys, formats and migrations."""
