"""Scores the finished runs, and decides whether the arms differ."""
