"""Speeds up the criterion in the authors' own repositories of D-FINE, DEIM, RT-DETR and RT-DETRv2. See docs/detr.md.

`patching` replaces one criterion's `forward`. At each step it reads the criterion's numbers, and passes them to
`set_loss` with its row in `detection.queries.families`. It imports none of those repositories.

Their users edit the criterion's file in place, and nothing records what that file held before. So `sources` lists the
functions that our results were compared with, and a criterion with any other code keeps its own loss.
"""

from .._adapters.set_loss import set_progress
from .patching import patch

__all__ = ["patch", "set_progress"]
