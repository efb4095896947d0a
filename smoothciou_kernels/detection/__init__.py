"""YOLO's whole detection criterion, on plain tensors. See docs/detection.md."""

from .dense.box_rule import image_contrast
from .dense.criterion import assign, describe_backend, detection_loss, loss_and_assignment
from .dense.types import Assigner, Assignment, Head, Labels, Terms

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
