"""Checks and timings of the backends, and of a user's own training step."""
