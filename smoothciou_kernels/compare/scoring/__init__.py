"""Scores the finished runs, and compares the arms."""
