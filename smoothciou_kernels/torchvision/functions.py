"""torchvision's three IoU losses, with its signatures and defaults. Boxes are xyxy.

At the default `eps` they are fused, and give torchvision's result as its epsilon goes to 0. Any other `eps` gives
torchvision's result for that `eps`.
"""

import torch
from torch import Tensor

from ..functional import box_loss
from .epsilon import padded_losses

DEFAULT_EPS = 1e-7


def widened(boxes: Tensor) -> Tensor:
    return boxes if boxes.dtype == torch.float64 else boxes.float()


def _loss(kind: str, pred: Tensor, target: Tensor, reduction: str, eps: float, default: float = DEFAULT_EPS) -> Tensor:
    """TorchScript cannot read a global number, but takes it as an argument's default."""
    if reduction not in ["none", "mean", "sum"]:
        raise ValueError(f"Invalid reduction '{reduction}': it must be 'none', 'mean' or 'sum'")
    if eps != default:
        losses = padded_losses(widened(pred), widened(target), kind, eps)
        if reduction == "none":
            return losses
        return losses.mean() if reduction == "mean" and losses.numel() > 0 else losses.sum()
    if torch.jit.is_scripting():
        pred, target = torch.broadcast_tensors(widened(pred), widened(target))
        return torch.ops.smoothciou.box_loss(pred, target, None, None, None, None, kind, "xyxy", reduction, "auto")[0]
    else:  # TorchScript skips this branch only if it is one
        return box_loss(pred, target, box_format="xyxy", kind=kind, reduction=reduction)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The CIoU loss."""
    return _loss("ciou", boxes1, boxes2, reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The DIoU loss."""
    return _loss("diou", boxes1, boxes2, reduction, eps)


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The GIoU loss."""
    return _loss("giou", boxes1, boxes2, reduction, eps)
