"""Schedule primitives, traces, and the rules that generate search spaces."""
