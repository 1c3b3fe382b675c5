"""A model as an object file or a shared library, with a C header."""
