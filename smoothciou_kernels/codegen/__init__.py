"""Turns a formula into a kernel's source, so that no gradient is written by hand.

`tracer` records the formula's operations, `derivatives` differentiates them into `expressions`, and `printing` writes
those as Triton or C++. The same record gives a user's function its `identity`, by which a run notices an edit. Where
the record is not enough, `python_code` describes the function's code.
"""
