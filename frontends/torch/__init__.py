"""PyTorch programs as graph IR."""
