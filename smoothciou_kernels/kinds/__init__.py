"""The losses as formulas, which your own function may call. See docs/losses.md and docs/own-kinds.md.

Each kind takes a `Pair` and its settings. It returns one loss for each row, in the shape of `pair.iou`.

A formula is written once, in plain PyTorch, in `formulas`. Autograd differentiates it for the reference, and `codegen`
for the kernels, so they cannot drift apart. `oriented` and `gaussians` hold its geometry for oriented boxes.
`definition` reads its settings, `compose` combines kinds as data, and `registry` finds one by name.
"""

from .definition import REQUIRED, Kind
from .formulas import *  # noqa: F403
from .pair import Pair
from .registry import resolve, with_focal, with_focaler, with_inner, with_wise

# ruff: noqa: F405, RUF022
__all__ = [
    "smooth_ciou", "iou", "giou", "diou", "ciou", "eiou", "siou", "smooth_eiou", "smooth_siou", "wiou", "wiou_v3",
    "inner_ciou", "focaler_ciou", "shape_iou", "piou", "piou_v2", "mpdiou", "nwd", "alpha_iou", "alpha_ciou",
    "probiou", "gwd", "kld", "kfiou",
    "with_inner", "with_focaler", "with_wise", "with_focal", "ranks",
    "distance", "held_if_widened", "saturate",
    "KINDS", "REQUIRED", "Kind", "Pair", "resolve",
]  # fmt: skip
