"""Fusion in three steps: classify each kernel, group the calls, merge each group."""
