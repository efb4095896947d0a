"""Trains Ultralytics' YOLO models with the fused losses. See docs/yolo.md."""

import importlib.util
import re

if importlib.util.find_spec("ultralytics") is None:
    raise ModuleNotFoundError('Ultralytics is not installed: run `pip install ".[yolo]"` in the source folder')

import ultralytics

if tuple(map(int, re.findall(r"\d+", ultralytics.__version__)[:3])) < (8, 3, 200):
    raise ModuleNotFoundError(  # so that the commands report it in one line
        f"Ultralytics {ultralytics.__version__} is too old: 8.3.200 is the oldest that works. "
        "Upgrade to 8.3.253 or later, or call box_loss from your fork's loss.py, as docs/recipes.md shows."
    )

from .criterion.criterion import make_criterion
from .patching import patch, use_soft_nms

__all__ = ["make_criterion", "patch", "use_soft_nms"]
