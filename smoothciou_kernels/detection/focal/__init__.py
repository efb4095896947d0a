"""The sigmoid focal loss and its variants, fused. It takes each row's class, and builds no one-hot tensor."""

from .loss import focal_loss
from .pytorch import BACKGROUND, IGNORED, Focal

__all__ = ["BACKGROUND", "IGNORED", "Focal", "focal_loss"]
