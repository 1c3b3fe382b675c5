"""Reproduces the figures in the docs. Run `python -m benchmarks --help`."""
