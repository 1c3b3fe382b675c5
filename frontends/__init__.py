"""Importers from other formats to the graph IR."""
