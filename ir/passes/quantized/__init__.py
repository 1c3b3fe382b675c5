"""Quantised models as integer arithmetic."""
