"""torchvision's three IoU losses, with its signatures and defaults."""

import torch
from torch import Tensor

from ..core.backends.interface import at_least_float32
from ..functional import box_loss
from .epsilon import losses_with_epsilon

DEFAULT_EPS = 1e-7


def _loss(kind: str, pred: Tensor, target: Tensor, reduction: str, eps: float, default: float = DEFAULT_EPS) -> Tensor:
    """`default` is an argument because TorchScript cannot read a global number."""
    if reduction not in ["none", "mean", "sum"]:
        raise ValueError(f"Invalid reduction '{reduction}': it must be 'none', 'mean' or 'sum'")
    if eps != default:
        losses = losses_with_epsilon(pred, target, kind, eps)
        if reduction == "none":
            return losses
        return losses.mean() if reduction == "mean" and losses.numel() > 0 else losses.sum()
    if torch.jit.is_scripting():
        pred, target = torch.broadcast_tensors(at_least_float32(pred), at_least_float32(target))
        return torch.ops.smoothciou.box_loss(pred, target, None, None, None, None, kind, "xyxy", reduction, "auto")[0]
    else:  # without the `else`, TorchScript would try to compile this line
        return box_loss(pred, target, box_format="xyxy", kind=kind, reduction=reduction)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The CIoU loss of each pair of boxes, as `torchvision.ops.complete_box_iou_loss`.

    Args:
        boxes1, boxes2: xyxy boxes of shape (..., 4).
        reduction: "none", "mean" or "sum".
        eps: the default runs the fused kernel, which needs no epsilon. Any other value runs in plain PyTorch.

    Returns:
        The losses, of shape (...), or their mean or sum.
    """
    return _loss("ciou", boxes1, boxes2, reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The DIoU loss of each pair of boxes, as in torchvision. For the arguments, see `complete_box_iou_loss`."""
    return _loss("diou", boxes1, boxes2, reduction, eps)


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """The GIoU loss of each pair of boxes, as in torchvision. For the arguments, see `complete_box_iou_loss`."""
    return _loss("giou", boxes1, boxes2, reduction, eps)
