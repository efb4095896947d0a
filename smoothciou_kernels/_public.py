"""The package's public names. Importing them imports torch, and registers the ops that stored graphs hold."""

from . import kinds
from .core import stored_graphs
from .core.backends import backends
from .functional import box_loss, box_loss_and_grad, box_overlap
from .matching import linear_assignment
from .modules import BoxLoss, SmoothCIoULoss
from .nms import soft_nms

stored_graphs.register()

__all__ = [
    "BoxLoss",
    "SmoothCIoULoss",
    "backends",
    "box_loss",
    "box_loss_and_grad",
    "box_overlap",
    "kinds",
    "linear_assignment",
    "soft_nms",
]
