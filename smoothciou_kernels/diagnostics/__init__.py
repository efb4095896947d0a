"""Checks and timings on the user's own machine, since ours has no GPU to speak for theirs.

`checks` compares each backend with the reference. `speed` times the loss against eager PyTorch, and `steps` times a
real trainer with both criteria, on the user's data or on `scenes`. Only those two need Ultralytics. `timing` and
`memory` are the one clock and the one reader of memory, which studies and the benchmarks use too.
"""
