"""The criterion in PyTorch: the oracle for the Triton kernels, and what runs where they cannot."""

from .assignment import assign
from .keypoints import keypoint_losses
from .masks import mask_loss
from .semantic import semantic_loss
from .terms import losses

__all__ = ["assign", "keypoint_losses", "losses", "mask_loss", "semantic_loss"]
