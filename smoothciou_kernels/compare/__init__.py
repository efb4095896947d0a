"""Trains one model under several losses with the same seeds, and reports the differences. See docs/compare.md."""
