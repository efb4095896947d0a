"""Task-aligned assignment over a flat list of (object, anchor inside it) pairs."""

import math

import torch
from torch import Tensor

from ...core.backends import reference
from ..types import METRIC_EPS, Assigner, Assignment, Head, Labels
from .geometry import anchor_points, corners_around, distances, in_parts, label_corners

_PAIRS_AT_ONCE = 1 << 17


def _search_area(corners: Tensor, small_sides: tuple[float, float] | None) -> tuple[Tensor, Tensor]:
    low, high = corners.chunk(2, 1)
    if small_sides is None:
        return low, high
    centre, size = (low + high) / 2, high - low
    size = torch.where(size < small_sides[0], small_sides[1], size)
    return centre - size / 2, centre + size / 2


def _pairs_inside(head: Head, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The area and the anchor of every anchor strictly inside an area, sorted by area and then by anchor."""
    strides = low.new_tensor(head.strides)[:, None]
    cells = torch.tensor(head.level_shapes, device=low.device).flip(1)
    level_start = cells.prod(1).cumsum(0) - cells.prod(1)
    # One rectangle of cells for each area and level.
    first = ((low[:, None] / strides - 0.5).floor() + 1).clamp(min=0).minimum(cells).long()
    end = (high[:, None] / strides - 0.5).ceil().clamp(min=0).minimum(cells).long()
    columns, rows = (end - first).clamp(min=0).flatten(0, 1).unbind(1)
    corner = (level_start + first[..., 1] * cells[:, 0] + first[..., 0]).flatten()
    sizes = columns * rows
    rectangle = torch.repeat_interleave(sizes)
    place = torch.arange(len(rectangle), device=low.device) - (sizes.cumsum(0) - sizes)[rectangle]
    levels, columns = len(head.strides), columns[rectangle]
    anchor = corner[rectangle] + place // columns * cells[rectangle % levels, 0] + place % columns
    return rectangle // levels, anchor


def _predicted_corners(head: Head) -> Tensor:
    """(images * anchors, 4), in pixels."""
    points, strides = anchor_points(head)
    reach = torch.cat([distances(part.float().unflatten(1, (4, -1))) for part in in_parts(head.box_logits)])
    return (corners_around(points, reach.transpose(1, 2)) * strides).flatten(0, 1)


def _ciou(pred: Tensor, target: Tensor) -> Tensor:
    """Not 1 minus the loss, which would cost a small CIoU its relative accuracy."""
    # With x and y each contiguous, PyTorch's CPU kernels vectorise.
    pair = reference.pair_of(pred.T.contiguous().T, target.T.contiguous().T, "xyxy")
    ciou = pair.iou - (reference.distance(pair, "enclosing") + reference.angle_shape(pair))
    return torch.where(pair.narrow.any(-1), 0, ciou)


def _largest(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """For each value, the largest in its group."""
    return values.new_zeros(groups).scatter_reduce(0, group, values, "amax")[group]


def _among_best(values: Tensor, group: Tensor, count: int) -> Tensor:
    """Whether each positive value is among the `count` largest of its group. Of equals the earlier wins."""
    # Positive floats are ordered as their bits are.
    order = ((group << 32) - values.view(torch.int32)).argsort(stable=True)
    ranked = group[order]
    best = torch.ones_like(group, dtype=torch.bool)
    best[order[count:]] = ranked[count:] != ranked[:-count]
    return best


def assign(head: Head, labels: Labels, assigner: Assigner) -> Assignment:
    images, classes, anchors = head.class_logits.shape
    corners = label_corners(head, labels)
    sound = (labels.image < images) & (labels.category >= 0) & (labels.category < classes) & corners.isfinite().all(1)
    padding = (labels.image < 0) | (corners.sum(1) <= 0)
    objects = (sound & ~padding).nonzero().squeeze(1)

    area, anchor = _pairs_inside(head, *_search_area(corners[objects], assigner.small_sides))
    label = objects[area]
    image = labels.image.long()[label]
    slot = image * anchors + anchor
    predicted = _predicted_corners(head)
    faulty = (~sound & ~padding).any() | ~predicted.isfinite().all(1)[slot].all()
    parts = zip(slot.split(_PAIRS_AT_ONCE), label.split(_PAIRS_AT_ONCE), strict=True)
    overlap = torch.cat([_ciou(predicted[slots], corners[rows]) for slots, rows in parts])

    near = (overlap > 0).nonzero().squeeze(1)
    label, image, anchor, slot, overlap = (values[near] for values in (label, image, anchor, slot, overlap))
    score = head.class_logits[image, labels.category.long()[label], anchor].float().sigmoid()
    metric = score**assigner.alpha * overlap**assigner.beta
    picked = _among_best(metric, label, assigner.top_k) & (metric > 0)

    # An anchor that several objects pick goes to the one that it fits best, of all that contain it.
    votes = torch.zeros(images * anchors, dtype=torch.long, device=slot.device).index_add(0, slot, picked.long())[slot]
    contested = (votes > 1).nonzero().squeeze(1)
    picked[contested] = _among_best(overlap[contested], slot[contested], 1)
    kept = picked.nonzero().squeeze(1)
    if assigner.one_to_one:
        kept = kept[_among_best(metric[kept], label[kept], 1)]

    label, slot, overlap, metric = (values[kept] for values in (label, slot, overlap, metric))
    weight = metric * _largest(overlap, label, len(corners)) / (_largest(metric, label, len(corners)) + METRIC_EPS)
    anchor_label = torch.full((images * anchors,), -1, dtype=torch.int32, device=slot.device)
    anchor_weight = corners.new_zeros(images * anchors)
    anchor_label[slot], anchor_weight[slot] = label.int(), weight
    anchor_weight.masked_fill_(faulty, math.nan)
    return Assignment(anchor_label.view(images, anchors), anchor_weight.view(images, anchors))
