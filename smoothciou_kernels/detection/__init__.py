"""YOLO's whole detection criterion, on plain tensors. See docs/detection.md."""

from .dense.assign import Assigner
from .dense.criterion import assign, describe_backend, detection_loss, loss_and_assignment
from .dense.keypoints import Flow, Keypoints, keypoint_losses
from .dense.masks import Masks, mask_loss
from .dense.semantic import semantic_loss
from .dense.terms import Terms
from .dense.terms.box_rule import image_contrast
from .dense.types import Assignment, Head, Labels
from .focal import focal_loss
from .queries.criterion import SetCriterion

__all__ = [
    "Assigner",
    "Assignment",
    "Flow",
    "Head",
    "Keypoints",
    "Labels",
    "Masks",
    "SetCriterion",
    "Terms",
    "assign",
    "describe_backend",
    "detection_loss",
    "focal_loss",
    "image_contrast",
    "keypoint_losses",
    "loss_and_assignment",
    "mask_loss",
    "semantic_loss",
]
