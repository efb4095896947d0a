"""Turns a formula into code: `tracer` records it, `derivatives` differentiates it, and `printing` writes it out."""
