"""The criterion in PyTorch: the oracle for the Triton kernels, and what runs where they cannot."""

from ..assign.reference import assign
from ..keypoints.reference import keypoint_losses
from ..masks.reference import mask_loss
from ..semantic.reference import semantic_loss
from ..terms.reference import losses

__all__ = ["assign", "keypoint_losses", "losses", "mask_loss", "semantic_loss"]
