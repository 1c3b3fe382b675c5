"""ATen operators in terms of ours, by family."""
