"""The package's public names. Importing them imports torch, and registers the ops that stored graphs hold."""

# ruff: noqa: F401
from . import kinds
from .core.backends import backends
from .core.stored_graphs import register as _register_stored_ops
from .functional import box_loss, box_loss_and_grad, box_overlap
from .matching import linear_assignment
from .modules import BoxLoss, SmoothCIoULoss
from .nms import soft_nms

_register_stored_ops()
