"""Checking and timing candidates."""
