"""Speed benchmarks against peer libraries and plain PyTorch loops."""
