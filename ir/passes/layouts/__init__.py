"""What the dimensions of each tensor mean, and the pass that moves channels last."""
