"""YOLO's whole detection criterion, on plain tensors. See docs/detection.md."""

from .box_term import image_contrast
from .criterion import assign, describe_backend, detection_loss, loss_and_assignment
from .types import Assigner, Assignment, Head, Labels, Terms

__all__ = [
    "Assigner",
    "Assignment",
    "Head",
    "Labels",
    "Terms",
    "assign",
    "describe_backend",
    "detection_loss",
    "image_contrast",
    "loss_and_assignment",
]
