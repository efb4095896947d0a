"""Trains one model under several losses with the same seeds, and reports the differences. See docs/compare.md."""

import importlib.util

for _needed in ("ultralytics", "faster_coco_eval", "filelock", "matplotlib", "scipy"):
    if importlib.util.find_spec(_needed) is None:
        raise ModuleNotFoundError(f'{_needed} is not installed: run `pip install ".[compare]"` in the source folder')

from .api import compare  # noqa: E402

__all__ = ["compare"]
