"""Writes a study's results as text, tables and plots."""
