"""torchvision's three IoU losses, fused, and `patch` for its FCOS and RetinaNet. See docs/torchvision.md."""

from .functions import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from .patching import patch

__all__ = ["complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss", "patch"]
