"""torchvision's IoU losses with their epsilon, in plain PyTorch. The kernels add no epsilon."""

import math

import torch
from torch import Tensor

from ..core.backends.interface import at_least_float32


def losses_with_epsilon(pred: Tensor, target: Tensor, kind: str, eps: float) -> Tensor:
    """Each xyxy row's GIoU, DIoU or CIoU loss, with `eps` added to the divisors that torchvision adds it to."""
    pred, target = at_least_float32(pred), at_least_float32(target)
    low, high, target_low, target_high = pred[..., :2], pred[..., 2:], target[..., :2], target[..., 2:]
    w, h = (high - low).unbind(-1)
    target_w, target_h = (target_high - target_low).unbind(-1)
    shared_w, shared_h = (torch.minimum(high, target_high) - torch.maximum(low, target_low)).unbind(-1)
    hull_w, hull_h = (torch.maximum(high, target_high) - torch.minimum(low, target_low)).unbind(-1)
    intersection = torch.where((shared_w > 0) & (shared_h > 0), shared_w * shared_h, 0.0)
    union = w * h + target_w * target_h - intersection
    epsilon = 1e-7 if kind == "ciou" else eps  # torchvision's CIoU uses `eps` only in the aspect ratio's weight
    k = 1 - intersection / (union + epsilon)
    if kind == "giou":
        return k + (hull_w * hull_h - union) / (hull_w * hull_h + epsilon)
    distance = ((low + high) / 2 - (target_low + target_high) / 2).square().sum(-1)
    diou = k + distance / (hull_w.square() + hull_h.square() + epsilon)
    if kind == "diou":
        return diou
    shape = 4 / math.pi**2 * (torch.atan(target_w / target_h) - torch.atan(w / h)).square()
    return diou + (shape / (k + shape + eps)).detach() * shape
