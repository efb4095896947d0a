"""YOLO's whole detection criterion, on plain tensors. See docs/detection.md."""

from .criterion import assign, describe_backend, detection_loss
from .types import Assigner, Assignment, Head, Labels, Terms

__all__ = ["Assigner", "Assignment", "Head", "Labels", "Terms", "assign", "describe_backend", "detection_loss"]
