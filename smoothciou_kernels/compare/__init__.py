"""Trains one model under several losses with the same seeds, and reports the differences. See docs/compare.md.

`study` plans and trains the runs, `scoring` measures each one, and `report` writes the result. Each step keeps its work
in the study's folder, so the same call resumes, extends or only reports.
"""

import importlib.util

for _needed in ("ultralytics", "faster_coco_eval", "filelock", "matplotlib", "scipy"):
    if importlib.util.find_spec(_needed) is None:
        raise ModuleNotFoundError(f'{_needed} is not installed: run `pip install ".[compare]"` in the source folder')

from .api import compare  # noqa: E402

__all__ = ["compare"]
