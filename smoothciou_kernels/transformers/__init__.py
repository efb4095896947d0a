"""Trains the DETR family of Hugging Face transformers with the fused losses. See docs/transformers.md."""

import importlib.util

for _needed in ("transformers", "scipy"):
    if importlib.util.find_spec(_needed) is None:
        raise ModuleNotFoundError(
            f'{_needed} is not installed: run `pip install ".[transformers]"` in the source folder', name=_needed
        )

from .patching import patch  # noqa: E402
from .schedule import ScheduleCallback, set_progress  # noqa: E402

__all__ = ["ScheduleCallback", "patch", "set_progress"]
