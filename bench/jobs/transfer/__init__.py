"""The transfer benchmark."""
