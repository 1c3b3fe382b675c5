"""Finding parts of a program by pattern, and handing them to other implementations."""
