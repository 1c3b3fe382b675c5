"""Running the matrix products and convolutions of a float32 model in a lower precision."""
