"""The command line and its settings. Nothing here imports torch until a job starts."""
