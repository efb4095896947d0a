"""The criterion as Triton kernels: seven launches forward and backward, and no host sync."""

from .assignment import assign
from .autograd import losses
from .keypoints import keypoint_losses
from .masks import mask_loss
from .semantic import semantic_loss

__all__ = ["assign", "keypoint_losses", "losses", "mask_loss", "semantic_loss"]
