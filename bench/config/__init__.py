"""Job settings: their schema, and their parsing from files and arguments."""
