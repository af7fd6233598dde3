"""Networks that papers released outside the model hubs, and loaders for their file layouts."""
