"""Products of 8-bit numbers, restated in the types that a target multiplies fastest."""
