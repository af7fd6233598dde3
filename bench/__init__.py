"""The harness: command line, models, Lightning loops, run store, reports and benchmarks."""
