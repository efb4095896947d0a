"""Benchmarks and the GPU check. docs/performance.md gives their commands and results."""
