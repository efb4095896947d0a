"""The criterion of a dense head, which scores every anchor, as YOLO's and FCOS's do.

It has a folder for each term: `assign` picks the positive anchors, `terms` computes the box, class and DFL losses, and
`masks`, `keypoints` and `semantic` add those of segment and pose models. `criterion.py` joins the first two.

In each folder, `__init__.py` has the types, their checks, a sample and the public call. `reference.py` computes the
term in PyTorch, and `kernels.py` in Triton. The reference is what a CPU runs, and it is the kernels' oracle:
`forms.py` compares the two on the sample before a variant of the kernels first runs. Both are sparse, so nothing of
the size objects x anchors is built. The kernels have no float atomics and never make the host wait.

The files beside this one are what all terms share, and `triton/` has the same for their kernels.
"""
