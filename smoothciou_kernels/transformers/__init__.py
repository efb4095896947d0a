"""Trains the DETR family of Hugging Face transformers with the fused losses. See docs/transformers.md.

`patching` replaces one model's `loss_function`. `reading` turns that function's arguments and the model's config into
those of `set_loss`, by the model's row in `detection.queries.families`.

An edit must not be dropped. So at each step the library's code is checked to be as released. And since a release may
compute another loss than the ones we know, ours is compared with it once, on the batch in `sample`.
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        'transformers is not installed: run `pip install ".[transformers]"` in the source folder', name="transformers"
    )

from .._adapters.set_loss import set_progress
from .patching import ScheduleCallback, patch

__all__ = ["ScheduleCallback", "patch", "set_progress"]
