"""Whole criteria of detectors, on plain tensors. See docs/own-head.md and docs/detr.md.

`dense` is for heads that score every anchor, as YOLO's does. `queries` is for DETRs, which match a fixed set of queries
with the objects. `focal` is the class loss that DETRs, FCOS and RetinaNet share.

No framework is imported here. An adapter only reads its framework's outputs and settings and calls these names, so each
loss is written once, and a detector of the user's own gets the same speed.
"""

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
