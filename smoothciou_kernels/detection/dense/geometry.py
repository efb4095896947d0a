"""From the head's outputs and the labels to boxes."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .types import LARGEST_CENTRE, LARGEST_SIDE, Head, Labels


class Grid(NamedTuple):
    """What depends only on the image's size and the strides, in float32. Callers share it, so none may change it."""

    points: Tensor  # (anchors, 2): x and y in cells
    strides: Tensor  # (anchors, 1)
    extent: Tensor  # (4,): width, height, width, height
    level_strides: Tensor  # (levels, 1)
    level_cells: Tensor  # (levels, 2): columns and rows
    level_starts: Tensor  # (levels,): the first anchor
    signs: Tensor  # (2, 1): -1 and 1, with which one launch gives the low and the high corner


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _grid(
    image_size: tuple[int, int], strides: tuple[int, ...], shapes: tuple[tuple[int, int], ...], device: torch.device
) -> Grid:
    with torch.device("cpu"):
        sizes = torch.tensor([rows * columns for rows, columns in shapes])
        cells = [torch.cartesian_prod(torch.arange(rows), torch.arange(columns)) for rows, columns in shapes]
        level_strides = torch.tensor(strides)[:, None]
        parts = (
            torch.cat(cells).flip(1).float() + 0.5,
            level_strides.repeat_interleave(sizes, 0),
            torch.tensor(image_size[::-1] * 2),
            level_strides,
            torch.tensor(shapes).flip(1),
            sizes.cumsum(0) - sizes,
            torch.tensor([[-1], [1]]),
        )
    # In one piece, since each upload waits for the device.
    uploaded = torch.cat([part.flatten().float() for part in parts]).to(device).split([part.numel() for part in parts])
    return Grid(*(values.view(part.shape) for values, part in zip(uploaded, parts, strict=True)))


def grid_of(head: Head) -> Grid:
    return _grid(head.image_size, head.strides, tuple(head.level_shapes), head.box_logits.device)


def are_fractions(boxes: Tensor) -> Tensor:
    return (boxes[:, :2].amax(1) <= LARGEST_CENTRE) & (boxes[:, 2:4].amax(1) <= LARGEST_SIDE)


def are_sound(head: Head, labels: Labels, fractions: Tensor | None = None) -> Tensor:
    """For each label that is not padding, whether the criterion can use it. `fractions` may be known already."""
    (images, classes, _), (image, category, box) = head.class_logits.shape, labels
    fractions = are_fractions(box) if fractions is None else fractions
    checks = image < images, category >= 0, category < classes, fractions, box.sum(1).abs() < math.inf
    return torch.stack(checks).all(0)


def label_corners(head: Head, labels: Labels) -> Tensor:
    """xyxy in pixels, rounded at the same steps as Ultralytics': edges often fall exactly on anchors."""
    grid = grid_of(head)
    centre, size = (labels.box * grid.extent)[:, None].chunk(2, 2)
    return centre.addcmul(size, grid.signs, value=0.5).flatten(1)


def distances(logits: Tensor) -> Tensor:
    """(n, 4, bins, ...) to (n, 4, ...): the expected bin."""
    bins = logits.shape[2]
    if bins == 1:
        return logits.squeeze(2)
    steps = torch.arange(bins, dtype=logits.dtype, device=logits.device).view(bins, *[1] * (logits.dim() - 3))
    return (logits.softmax(2) * steps).sum(2)


def works_in_cache(device: torch.device) -> bool:
    """A CPU is fastest on pieces whose temporaries stay in its cache. A GPU prefers fewer launches."""
    return device.type == "cpu"


def in_parts(values: Tensor, size: int = 1) -> tuple[Tensor, ...]:
    return values.split(size) if works_in_cache(values.device) else (values,)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
