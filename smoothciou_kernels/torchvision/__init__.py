"""torchvision's three IoU losses, fused, and `patch` for its FCOS and RetinaNet. See docs/torchvision.md.

functions.py has the three losses, and epsilon.py their plain form for an `eps` that the kernels do not have. Nothing
here imports torchvision.

`patch` attaches compute_loss.py to the model. In each call, that gives the heads the losses in heads.py, which take the
whole batch at once, and FCOS a faster matcher. It first checks torchvision's code (source.py) and results (sample.py).
"""

from .functions import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from .patching import patch

__all__ = ["complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss", "patch"]
