"""Search spaces, and what can be said of a schedule without running it."""
