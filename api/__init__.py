"""An auto-tuner and compiler for tensor programs."""
