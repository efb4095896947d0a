"""Smooth CIoU and the other IoU box losses, forward and backward in one fused kernel."""

from .core.backends import backends
from .functional import box_loss, box_loss_and_grad
from .modules import SmoothCIoULoss
from .nms import soft_nms

__all__ = ["SmoothCIoULoss", "backends", "box_loss", "box_loss_and_grad", "soft_nms"]
