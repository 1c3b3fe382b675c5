"""The text form of both IRs."""
