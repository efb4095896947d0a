"""Trains Ultralytics' YOLO models and its RT-DETR with the fused losses. See docs/yolo.md.

`patch` (patching.py) changes one model object. It cannot change the network itself, because Ultralytics builds that
again when training starts. So it gives `train` and `tune` a trainer of ours (training/), which installs our criterion
(criterion/). `make_criterion` gives that criterion to a loop of your own. The losses themselves are in `detection`.

options.py checks which loss was asked for, and arguments.py separates our arguments from Ultralytics'. What differs
between releases of Ultralytics is in compat.py, and what we know of their source is in releases.py.
"""

import importlib.util
import re

if importlib.util.find_spec("ultralytics") is None:
    raise ModuleNotFoundError('Ultralytics is not installed: run `pip install ".[yolo]"` in the source folder')

import ultralytics

if tuple(map(int, re.findall(r"\d+", ultralytics.__version__)[:3])) < (8, 3, 200):
    raise ModuleNotFoundError(  # so that the commands report it in one line
        f"Ultralytics {ultralytics.__version__} is too old: 8.3.200 is the oldest that works. "
        "Upgrade it, or call box_loss from your fork's loss.py, as docs/recipes.md shows."
    )

from .criterion.criterion import make_criterion
from .patching import patch, use_soft_nms

__all__ = ["make_criterion", "patch", "use_soft_nms"]
