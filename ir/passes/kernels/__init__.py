"""Analyses and rewrites of single kernels."""
