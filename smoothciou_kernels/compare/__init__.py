"""Trains one model under several losses with the same seeds, and reports the differences. See docs/compare.md.

`study` plans and trains the runs, `scoring` measures each one, and `report` writes the result. Each step keeps its work
in the study's folder, so the same call resumes, extends or only reports.
"""

import importlib.util

for _needed in ("ultralytics", "faster_coco_eval", "filelock", "matplotlib", "scipy"):
    if importlib.util.find_spec(_needed) is None:
        raise ModuleNotFoundError(f'{_needed} is not installed: run `pip install ".[compare]"` in the source folder')

from ultralytics import __version__ as _installed  # noqa: E402
from ultralytics.utils.checks import check_version as _is_new_enough  # noqa: E402

if not _is_new_enough(_installed, ">=8.4.190"):
    raise ImportError(
        f"compare needs Ultralytics 8.4.190 or later, not {_installed}. Older releases give every seed the same "
        "batches, which would make the confidence intervals too narrow."
    )

from .api import compare  # noqa: E402

__all__ = ["compare"]
