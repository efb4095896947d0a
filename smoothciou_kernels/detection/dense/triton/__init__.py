"""The criterion as Triton kernels: seven launches forward and backward, and no host sync."""

from ..assign.kernels import assign
from ..keypoints.kernels import keypoint_losses
from ..masks.kernels import mask_loss
from ..semantic.kernels import semantic_loss
from ..terms.autograd import losses

__all__ = ["assign", "keypoint_losses", "losses", "mask_loss", "semantic_loss"]
