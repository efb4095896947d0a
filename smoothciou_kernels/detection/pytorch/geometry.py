"""From the head's outputs and the labels to boxes."""

import torch
from torch import Tensor

from ..types import Head, Labels


def anchor_points(head: Head) -> tuple[Tensor, Tensor]:
    """Each anchor's (x, y) in cells, and its stride: (anchors, 2) and (anchors, 1)."""
    device = head.box_logits.device
    points, strides = [], []
    for (rows, columns), stride in zip(head.level_shapes, head.strides, strict=True):
        cell = torch.arange(rows * columns, device=device)
        points.append(torch.stack((cell % columns, cell // columns), 1).float() + 0.5)
        strides.append(torch.full((rows * columns, 1), stride, dtype=torch.float32, device=device))
    return torch.cat(points), torch.cat(strides)


def label_corners(head: Head, labels: Labels) -> Tensor:
    """xyxy in pixels, rounded at the same steps as Ultralytics': edges often fall exactly on anchors."""
    centre, size = (labels.box * labels.box.new_tensor(head.image_size[::-1] * 2)).chunk(2, 1)
    return torch.cat((centre - size / 2, centre + size / 2), 1)


def distances(logits: Tensor) -> Tensor:
    """(n, 4, bins, ...) to (n, 4, ...): the expected bin."""
    bins = logits.shape[2]
    if bins == 1:
        return logits[:, :, 0]
    steps = torch.arange(bins, device=logits.device).float().view(bins, *[1] * (logits.dim() - 3))
    return (logits.softmax(2) * steps).sum(2)


def corners_around(points: Tensor, reach: Tensor) -> Tensor:
    return torch.cat((points - reach[..., :2], points + reach[..., 2:]), -1)


def in_parts(logits: Tensor) -> tuple[Tensor, ...]:
    """On a CPU one image at a time, so that temporaries stay in the cache; a GPU prefers fewer launches."""
    return logits.split(1 if logits.is_cpu else len(logits))
