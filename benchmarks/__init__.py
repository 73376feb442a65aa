"""The evidence for the figures in docs/benchmarks.md. Run `make bench`."""
