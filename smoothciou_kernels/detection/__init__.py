"""YOLO's whole detection criterion, on plain tensors. See docs/detection.md."""

from .dense.criterion import assign, describe_backend, detection_loss, loss_and_assignment
from .dense.task_losses import keypoint_losses, mask_loss, semantic_loss
from .dense.task_types import Flow, Keypoints, Masks
from .dense.terms.box_rule import image_contrast
from .dense.types import Assigner, Assignment, Head, Labels, Terms

__all__ = [
    "Assigner",
    "Assignment",
    "Flow",
    "Head",
    "Keypoints",
    "Labels",
    "Masks",
    "Terms",
    "assign",
    "describe_backend",
    "detection_loss",
    "image_contrast",
    "keypoint_losses",
    "loss_and_assignment",
    "mask_loss",
    "semantic_loss",
]
