"""What the terms' kernels share: how anchors map onto programs, the geometry, kinds, and sums."""
