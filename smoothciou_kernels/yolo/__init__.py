"""Trains Ultralytics' YOLO models with the fused losses. See docs/yolo.md."""

import importlib.util
import re

if importlib.util.find_spec("ultralytics") is None:
    raise ModuleNotFoundError('Ultralytics is not installed: run `pip install ".[yolo]"` in the source folder')

from ultralytics import __version__ as _release

if tuple(map(int, re.findall(r"\d+", _release)[:3])) < (8, 3, 200):
    raise ModuleNotFoundError(  # as for a missing one, which the commands report in one line
        f"Ultralytics {_release} is too old: 8.3.200 is the oldest that works, and 8.3.253 the oldest that is "
        "supported. Upgrade it, or call box_loss from your fork's loss.py, as docs/recipes.md shows."
    )

from .criterion.criterion import make_criterion
from .patching import patch
from .soft_nms import use_soft_nms

__all__ = ["make_criterion", "patch", "use_soft_nms"]
