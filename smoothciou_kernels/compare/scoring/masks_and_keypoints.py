"""How well each predicted mask, or set of keypoints, fits each object of an image. Both measures are COCO's."""

from typing import Any

import numpy as np
from faster_coco_eval.core import mask as rle

from ..boxes import sides
from ..study.data import Sample
from .metrics import area

_OBJECT_SHARE = 0.53  # of a box's area. Ultralytics scales a keypoint's error by this, as YOLO labels have no areas.


def _sampled_at(small: int, large: int) -> np.ndarray:
    """Where bilinear scaling reads each new pixel, rounded as in torch."""
    places = np.float32(small / large) * (np.arange(large) + 0.5) - 0.5
    return places.astype(np.float32).clip(0, small - 1).astype(float)


def encoded(masks: np.ndarray, shape: tuple[int, int]) -> list[dict[str, Any]]:
    """Run-length encodes masks of the network's padded input, as they would be after bilinear scaling to the image.

    The scaled mask is never made. A run ends where one of its columns crosses 0.5, and that happens only in the cells
    of 2 x 2 pixels on the small mask's edge. A cell has one of 16 patterns.
    """
    gain = min(np.divide(masks.shape[1:], shape))
    height, width = (max(round(side * gain), 1) for side in shape)
    top, left = (masks.shape[1] - height) // 2, (masks.shape[2] - width) // 2
    rows, columns = _sampled_at(height, shape[0]), _sampled_at(width, shape[1])
    starts, pattern = np.searchsorted(columns, np.arange(width + 1)), np.arange(16)[:, None]
    above, below = (
        (bits & 1) * (1 - columns % 1) + (bits >> 1 & 1) * (columns % 1) for bits in (pattern, pattern >> 2)
    )
    crosses = (above > 0.5) != (below > 0.5)
    depth = (0.5 - above) / np.where(crosses, below - above, np.nan) + 1e-9 * (below > 0.5)  # exactly 0.5 is outside
    found = []
    for mask in masks[:, top : top + height, left : left + width]:
        padded = np.pad(mask, ((1, 1), (0, 1)))
        pairs = padded[:, :-1] + 2 * padded[:, 1:]
        y, x = np.divmod(np.flatnonzero(pairs[:-1] != pairs[1:]), width)
        counts = starts[x + 1] - starts[x]  # of the image's columns in each cell
        column = np.arange(counts.sum()) + (starts[x + 1] - counts.cumsum()).repeat(counts)
        crossing = (y - 1).repeat(counts) + depth[(pairs[y, x] + 4 * pairs[y + 1, x]).repeat(counts), column]
        places = (column * shape[0] + np.searchsorted(rows, crossing))[np.isfinite(crossing)]
        ends, repeats = np.unique(places, return_counts=True)
        runs = np.diff(ends[repeats % 2 == 1], prepend=0, append=shape[0] * shape[1])
        found.append(rle.frPyObjects({"counts": runs.tolist(), "size": list(shape)}, *shape))
    return found


def _keypoint_similarity(found: np.ndarray, sample: Sample, sigmas: tuple[float, ...]) -> np.ndarray:
    """An object with no labelled keypoint is fitted by any point within one side's length of its box."""
    points, boxes, found = np.array(sample.points), sample.boxes[:, None], found[:, None]
    labelled, reach = points[..., 2] > 0, sides(sample.boxes)[:, None]
    blank = labelled.sum(1, keepdims=True) == 0
    target = np.where(blank[..., None], found.clip(boxes[..., :2] - reach, boxes[..., 2:] + reach), points[..., :2])
    scale = 8 * np.square(sigmas) * _OBJECT_SHARE * area(sample.boxes)[:, None] + np.spacing(1)
    return np.exp(-np.square(found - target).sum(3) / scale).mean(2, where=labelled | blank)


def overlaps(sample: Sample, result: Any, sigmas: tuple[float, ...]) -> np.ndarray:
    """The masks' IoU or the keypoints' OKS, with a row for each detection in Ultralytics' `result`."""
    if not (len(result) and len(sample.boxes)):
        return np.zeros((len(result), len(sample.boxes)))
    if result.masks is None:
        return _keypoint_similarity(result.keypoints.xy.cpu().numpy(), sample, sigmas)
    objects = rle.frPyObjects([points.ravel().tolist() for points in sample.points], *sample.shape)
    return rle.iou(encoded(result.masks.data.cpu().numpy(), sample.shape), objects, [0] * len(objects))
