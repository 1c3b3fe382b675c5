"""Errors, element types and target descriptions, shared by every other part."""
