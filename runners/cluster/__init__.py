"""Measuring on the workers of a Dask distributed cluster."""
