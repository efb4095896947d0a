"""Trains Ultralytics' YOLO models with the fused losses. See docs/yolo.md."""

import importlib.util

if importlib.util.find_spec("ultralytics") is None:
    raise ModuleNotFoundError('Ultralytics is not installed: run `pip install ".[yolo]"` in the source folder')

from .criterion import make_criterion
from .nms import use_soft_nms
from .patching import patch

__all__ = ["make_criterion", "patch", "use_soft_nms"]
