"""torchvision's three IoU losses, fused, with its signatures and defaults. Boxes are xyxy.

`eps` is accepted and not needed: the result is torchvision's as `eps` goes to 0.
"""

from torch import Tensor

from .functional import box_loss

__all__ = ["complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss"]


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The CIoU loss."""
    return box_loss(boxes1, boxes2, box_format="xyxy", kind="ciou", reduction=reduction)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The DIoU loss."""
    return box_loss(boxes1, boxes2, box_format="xyxy", kind="diou", reduction=reduction)


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The GIoU loss."""
    return box_loss(boxes1, boxes2, box_format="xyxy", kind="giou", reduction=reduction)
