"""Symbolic integers, the graph and loop IRs, operators, script and passes."""
