"""Code for machines that are reached from outside, and that may have no C library."""
