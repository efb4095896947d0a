"""The sigmoid focal loss and its variants, which DETRs, FCOS and RetinaNet share.

It takes each row's class and builds no one-hot tensor, which is most of what the usual form costs. `Focal` names a
variant. `pytorch` is the CPU's path and the reference, `triton` is one kernel for both directions, and `loss` chooses
between them.
"""

from .loss import focal_loss, focal_sums
from .pytorch import BACKGROUND, IGNORED, Focal

__all__ = ["BACKGROUND", "IGNORED", "Focal", "focal_loss", "focal_sums"]
