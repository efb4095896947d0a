"""Task-aligned assignment over a flat list of (object, anchor inside it) pairs."""

import math

import torch
from torch import Tensor

from ....kinds.formulas import ALPHA_EPS
from .. import oriented
from ..geometry import (
    Grid,
    are_fractions,
    are_sound,
    corners_around,
    distances,
    grid_of,
    in_parts,
    joined,
    label_corners,
    works_in_cache,
)
from ..keypoints import Keypoints
from ..keypoints.reference import keypoint_overlap
from ..masks import Masks
from ..masks.reference import mask_iou
from ..types import METRIC_EPS, Assignment, Head, Labels, is_probiou
from . import SHORTLIST_FACTOR, Assigner, ranks_by_ciou

_OBJECTS_IN_CACHE, _PAIRS_IN_CACHE = 256, 1 << 17


def _search_area(corners: Tensor, small_sides: tuple[float, float] | None) -> tuple[Tensor, Tensor]:
    low, high = corners.chunk(2, 1)
    if small_sides is None:
        return low, high
    centre, size = (low + high) / 2, high - low
    size.masked_fill_(size < small_sides[0], small_sides[1])
    return centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)


def _suitable_levels(head: Head, corners: Tensor, sizes: Tensor, level_range: tuple[float, float]) -> Tensor:
    """(objects, levels). The finest level also takes what is smaller, and the coarsest what is larger."""
    side = (corners[:, 2:] - corners[:, :2]).prod(1, keepdim=True).clamp(min=0).sqrt()
    strides = grid_of(head).level_strides[:, 0]
    side = side.clamp(level_range[0] * min(head.strides), level_range[1] * max(head.strides))
    suitable = (side >= level_range[0] * strides) & (side <= level_range[1] * strides) & (sizes > 0)
    return suitable | ~suitable.any(1, keepdim=True)


def _spread(counts: Tensor, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """Lists first, first + 1 and so on for each count. Returns whose each entry is, and the entries."""
    owner = torch.repeat_interleave(counts)
    return owner, (firsts - counts.cumsum(0) + counts).index_select(0, owner).add_(
        torch.arange(len(owner), device=owner.device)
    )


def _pairs_inside(head: Head, truth: Tensor, live: Tensor, assigner: Assigner) -> tuple[Tensor, Tensor]:
    """The label and the anchor of every anchor inside a live label's area, sorted by label and then anchor."""
    grid, levels = grid_of(head), len(head.strides)
    if head.angles is None:
        low, high = _search_area(truth, assigner.small_sides)
    else:
        low, high, areas = oriented.search_areas(truth, assigner.small_sides)
    # One rectangle of cells for each label and level, and then one span of anchors for each of its rows.
    first = ((low[:, None] / grid.level_strides - 0.5).floor() + 1).clamp(min=0).minimum(grid.level_cells)
    end = (high[:, None] / grid.level_strides - 0.5).ceil().minimum(grid.level_cells)
    columns, rows = ((end - first).clamp(min=0).long() * live[:, None, None]).unbind(2)
    if assigner.level_range is not None:
        rows = rows * _suitable_levels(head, truth, rows * columns, assigner.level_range)
    first = first.long().flatten(0, 1)
    rectangle, row = _spread(rows.flatten(), first[:, 1])
    label, level, column, count = (
        rectangle // levels,
        rectangle % levels,
        first[rectangle, 0],
        columns.flatten()[rectangle],
    )
    if head.angles is not None and len(count):  # what a turned box leaves of a row is again one span
        stride, step = grid.level_strides[level], torch.arange(int(count.max()), device=count.device)
        x, y = (column[:, None] + 0.5 + step).mul_(stride), (row[:, None] + 0.5) * stride
        inside = oriented.are_inside(x, y, areas[label]).logical_and_(step < count[:, None]).view(torch.uint8)
        column, count = column + inside.argmax(1), inside.sum(1, dtype=torch.int16).long()
    span, anchor = _spread(count, grid.level_starts[level].addcmul(row, grid.level_cells[level, 0]).long() + column)
    return label.index_select(0, span), anchor


def _predicted_boxes(head: Head, grid: Grid, assigner: Assigner) -> Tensor:
    """(images, anchors, numbers), in pixels."""
    reach = joined([distances(part.float().unflatten(1, (4, -1))) for part in in_parts(head.box_logits)])
    if head.angles is None:
        return corners_around(grid.points, reach.transpose(1, 2)) * grid.strides
    boxes = oriented.boxes_around(grid.points, reach.mT, head.angles.mT.float(), grid.strides)
    if is_probiou(assigner.kind):
        boxes[..., 2:4].abs_()
    return boxes


def _ciou(pred: Tensor, target: Tensor) -> Tensor:
    """Of (n, 4) boxes. For a collapsed or inverted one it is not above 0."""
    # With each coordinate contiguous, PyTorch's CPU kernels vectorise.
    pred, target = pred.T.contiguous(), target.T.contiguous()
    (w, h), (W, H) = pred[2:] - pred[:2], target[2:] - target[:2]
    lower, higher, apart = torch.minimum(pred, target), torch.maximum(pred, target), pred - target
    overlap_w, overlap_h = (lower[2:] - higher[:2]).clamp(min=0)
    intersection = overlap_w * overlap_h
    iou = intersection / (torch.addcmul(W * H, w, h) - intersection).clamp(min=torch.finfo(pred.dtype).tiny)
    far = (apart[:2] + apart[2:]).square().sum(0) / (higher[2:] - lower[:2]).square().sum(0) / 4
    v = 4 / math.pi**2 * (torch.atan2(w, h) - torch.atan2(W, H)).square()
    return iou - (far + v * v / ((1 - iou).clamp(min=0) + v + ALPHA_EPS))


def _scores(head: Head, assigner: Assigner, pred: Tensor, target: Tensor, backend: str) -> Tensor:
    if ranks_by_ciou(head, assigner):
        return joined(list(map(_ciou, in_parts(pred, _PAIRS_IN_CACHE), in_parts(target, _PAIRS_IN_CACHE))))
    return assigner.kind.overlap(pred, target, "xyxy" if head.angles is None else "cxcywh_rad", backend)


def _largest(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """For each value, the largest in its group."""
    return values.new_zeros(groups).scatter_reduce_(0, group, values, "amax")[group]


def _among_best(values: Tensor, group: Tensor, count: int) -> Tensor:
    """Whether each positive value is among the `count` largest of its group. Of equals the earlier wins."""
    # Positive floats are ordered as their bits are.
    order = ((group << 32) - values.view(torch.int32)).argsort(stable=True)
    ranked = group.index_select(0, order)
    best = torch.ones_like(group, dtype=torch.bool)
    best[order[count:]] = ranked[count:] != ranked[:-count]
    return best


def _metric(head: Head, labels: Labels, assigner: Assigner, overlap: Tensor, *pairs: Tensor) -> Tensor:
    label, image, anchor = pairs
    score = head.class_logits[image, labels.category.long().index_select(0, label), anchor].float().sigmoid()
    return score**assigner.alpha * overlap**assigner.beta


def _positives(
    head: Head, labels: Labels, assigner: Assigner, backend: str, truth: Tensor, predicted: Tensor, live: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The slot, label and weight of each positive of the `live` labels, and whether all candidates were finite."""
    images, anchors, _ = predicted.shape
    label, anchor = _pairs_inside(head, truth, live, assigner)
    image = labels.image.long().index_select(0, label)
    slot = image * anchors + anchor
    candidates = predicted.flatten(0, 1).index_select(0, slot)
    healthy = candidates.sum().abs() < math.inf
    if not callable(assigner.overlap):
        overlap = _scores(head, assigner, candidates, truth.index_select(0, label), backend)
    else:
        overlap = assigner.overlap(label, image, anchor, predicted).float()
    if isinstance(assigner.overlap, Keypoints):
        overlap = keypoint_overlap(head, labels, assigner.overlap, overlap, label, image, anchor)
    elif isinstance(assigner.overlap, Masks):
        metric = _metric(head, labels, assigner, overlap.clamp_(min=0), label, image, anchor) + METRIC_EPS
        best = _among_best(metric, label, SHORTLIST_FACTOR * assigner.top_k).nonzero().squeeze(1)
        overlap[best] += mask_iou(head, labels, assigner.overlap, label[best], anchor[best], candidates[best])
        overlap /= 2
    if assigner.overlap is not None:
        healthy &= overlap.sum() < math.inf

    near = (overlap > 0).nonzero().squeeze(1)
    label, image, anchor, slot, overlap = (
        values.index_select(0, near) for values in (label, image, anchor, slot, overlap)
    )
    metric = _metric(head, labels, assigner, overlap, label, image, anchor)
    picked = _among_best(metric, label, assigner.top_k) & (metric > 0)

    # An anchor that several objects pick goes to the one that it fits best, of all that contain it.
    votes = slot.new_zeros(images * anchors).index_add_(0, slot, picked.long()).index_select(0, slot)
    contested = (votes > 1).nonzero().squeeze(1)
    picked[contested] = _among_best(overlap[contested], slot[contested], 1)
    kept = picked.nonzero().squeeze(1)
    if assigner.one_to_one:
        kept = kept[_among_best(metric[kept], label[kept], 1)]

    label, slot, overlap, metric = (values[kept] for values in (label, slot, overlap, metric))
    best_overlap, best_metric = (
        values if assigner.one_to_one else _largest(values, label, len(truth)) for values in (overlap, metric)
    )
    return slot, label.int(), metric * best_overlap / (best_metric + METRIC_EPS), healthy


@torch.no_grad()
def assign(head: Head, labels: Labels, assigner: Assigner, backend: str) -> Assignment:
    images, _, anchors = head.class_logits.shape
    anchor_label, anchor_weight = (
        labels.box.new_full((images, anchors), -1, dtype=torch.int32),
        labels.box.new_zeros(images, anchors),
    )
    if not len(labels.box):
        return Assignment(anchor_label, anchor_weight)
    truth = label_corners(head, labels) if head.angles is None else oriented.label_boxes(head, labels)
    sound, padding = are_sound(head, labels), (labels.image < 0) | ((truth.sum(1) <= 0) & are_fractions(labels.box))
    if head.angles is not None:
        padding |= oriented.is_too_thin(truth)
    live, healthy = sound & ~padding, (sound | padding).all()
    predicted = _predicted_boxes(head, grid_of(head), assigner)

    # A crowd has millions of pairs. Images do not affect each other, so a CPU takes a few at a time.
    parts = max(1, min(images, len(truth) // _OBJECTS_IN_CACHE)) if works_in_cache(truth.device) else 1
    for part in range(parts):
        chosen = live if parts == 1 else live & (labels.image.long() % parts == part)
        slot, label, weight, is_finite = _positives(head, labels, assigner, backend, truth, predicted, chosen)
        anchor_label.view(-1)[slot], anchor_weight.view(-1)[slot] = label, weight
        healthy &= is_finite
    return Assignment(anchor_label, torch.where(healthy, anchor_weight, math.nan))
