"""The loop IR: kernels made of stages, and the statements that they lower to."""
