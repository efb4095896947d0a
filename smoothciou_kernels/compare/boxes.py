"""Arrays of boxes as a study holds them: xyxy in pixels.

An oriented box has a fifth number: the radians by which it is turned about its centre, from +x towards +y.
"""

import numpy as np
import torch

from ..functional import box_overlap


def is_oriented(boxes: np.ndarray) -> bool:
    return boxes.shape[1] == 5


def sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:4] - boxes[:, :2]


def to_centres(boxes: np.ndarray) -> np.ndarray:
    """As cxcywh, or as cxcywh_rad."""
    return np.hstack(((boxes[:, :2] + boxes[:, 2:4]) / 2, sides(boxes), boxes[:, 4:]))


def from_centres(boxes: np.ndarray) -> np.ndarray:
    """The reverse of `to_centres`. Any further columns are kept."""
    return np.hstack((boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2, boxes[:, 4:]))


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The exact IoU of each box in `first` with each in `second`."""
    box_format = "xyxy"
    if is_oriented(first):
        first, second, box_format = to_centres(first), to_centres(second), "cxcywh_rad"
    return box_overlap(torch.from_numpy(first), torch.from_numpy(second), box_format=box_format).numpy()
