"""Smooth CIoU and the other IoU box losses, forward and backward in one fused kernel.

Each layer imports only those after it: `cli`, `compare` and `diagnostics`; the adapters for frameworks; `detection`,
which has whole criteria; the calls that are exported here; `core`, which runs a kind on tensors; `codegen`, which turns
a formula into a kernel's source; and `kinds`, the formulas.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"
# ruff: noqa: F405
__all__ = [
    "BoxLoss",
    "SmoothCIoULoss",
    "backends",
    "box_loss",
    "box_loss_and_grad",
    "box_overlap",
    "kinds",
    "linear_assignment",
    "soft_nms",
]

# Only our own command puts off importing torch, so that its help is quick. A program may need the ops at once.
_IS_SCRIPT = os.path.basename("".join(sys.argv[:1])) in ("smoothciou", "smoothciou.exe")
if TYPE_CHECKING or not (_IS_SCRIPT or sys.orig_argv[1:3] == ["-m", __name__]):
    from ._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("._public", __name__), name)
