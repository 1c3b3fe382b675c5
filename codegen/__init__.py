"""Machine code for kernels and programs."""
