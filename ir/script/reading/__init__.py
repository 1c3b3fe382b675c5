"""The parts of the parser, from text to syntax tree to IR."""
