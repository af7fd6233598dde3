"""One `run_NAME(config)` function per job. Jobs return results and print nothing."""
