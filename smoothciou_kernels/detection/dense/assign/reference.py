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
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


def _search_area(grid: Grid, corners: Tensor, small_sides: tuple[float, float] | None) -> Tensor:
    """(objects, 2, 2): the low and the high corner."""
    area = corners.unflatten(1, (2, 2))
    if small_sides is None:
        return area
    size = area.diff(dim=1)
    size.masked_fill_(size < small_sides[0], small_sides[1])
    return area.mean(1, keepdim=True).addcmul(size, grid.signs, value=0.5)


def _suitable_levels(head: Head, corners: Tensor, sizes: Tensor, level_range: tuple[float, float]) -> Tensor:
    """(objects, levels). The finest level also takes what is smaller, and the coarsest what is larger."""
    side = (corners[:, 2:] - corners[:, :2]).prod(1, keepdim=True).clamp(min=0).sqrt()
    strides = grid_of(head).level_strides[:, 0]
    side = side.clamp(level_range[0] * min(head.strides), level_range[1] * max(head.strides))
    suitable = (side >= level_range[0] * strides) & (side <= level_range[1] * strides) & (sizes > 0)
    return suitable | ~suitable.any(1, keepdim=True)


def _spread(counts: Tensor, firsts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Lists first, first + 1 and so on for each count. Returns whose each entry is, and the entries."""
    owner, shifts = torch.repeat_interleave(counts), counts - counts.cumsum(0)
    shifts = shifts if firsts is None else shifts + firsts
    return owner, shifts.index_select(0, owner).add_(torch.arange(len(owner), device=owner.device))


def _pairs_inside(head: Head, truth: Tensor, live: Tensor, assigner: Assigner) -> tuple[Tensor, Tensor]:
    """The label and the anchor of every anchor inside a live label's area, sorted by label and then anchor."""
    grid, levels = grid_of(head), len(head.strides)
    if head.angles is None:
        corners = _search_area(grid, truth, assigner.small_sides)
    else:
        *both, areas = oriented.search_areas(truth, assigner.small_sides)
        corners = torch.stack(both, 1)
    # One rectangle of cells for each label and level, and then one span of anchors for each of its rows.
    low, high = (corners[:, :, None] / grid.level_strides - 0.5).unbind(1)
    first, width = (low.floor() + 1).clamp(min=0), grid.level_cells[:, 0]
    columns, rows = (high.ceil().minimum(grid.level_cells) - first).clamp(min=0).unbind(2)
    rows = rows.long() * live[:, None]
    if assigner.level_range is not None:
        rows = rows * _suitable_levels(head, truth, rows * columns, assigner.level_range)
    rectangle, row = _spread(rows.flatten())
    corner = (grid.level_starts + first[..., 0]).addcmul(first[..., 1], width)
    corner, width, count = torch.stack((corner, width.expand_as(corner), columns)).flatten(1)[:, rectangle].long()
    label, start = rectangle // levels, corner.addcmul(row, width)
    if head.angles is not None and len(count):  # what a turned box leaves of a row is again one span
        known = start.clamp(max=len(grid.points) - 1)  # an empty span may start beyond the last anchor
        (x, y), stride = grid.points[known].chunk(2, 1), grid.strides[known]
        step = torch.arange(max(int(count.max()), 1), device=count.device)
        inside = oriented.are_inside((x + step).mul_(stride), y * stride, areas[label])
        inside = inside.logical_and_(step < count[:, None]).view(torch.uint8)
        start, count = start + inside.argmax(1), inside.sum(1, dtype=torch.int16).long()
    span, anchor = _spread(count, start)
    return label.index_select(0, span), anchor


def _predicted_boxes(head: Head, grid: Grid, assigner: Assigner) -> Tensor:
    """(images, anchors, numbers), in pixels."""
    reach = joined([distances(part.float().unflatten(1, (4, -1))) for part in in_parts(head.box_logits)])
    if head.angles is None:
        before, after = reach.mT.chunk(2, 2)
        return torch.cat((grid.points - before, grid.points + after), 2) * grid.strides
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
    """For each value of (rows, n), the largest in its row and group."""
    return values.new_zeros(len(values), groups).scatter_reduce_(1, group.expand_as(values), values, "amax")[:, group]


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
    """The slot, label and weight of each positive of the `live` labels, and a sum of all their candidates."""
    images, anchors, _ = predicted.shape
    label, anchor = _pairs_inside(head, truth, live, assigner)
    image = labels.image.long().index_select(0, label)
    slot = anchor.add(image, alpha=anchors)
    candidates = predicted.flatten(0, 1).index_select(0, slot)
    total = candidates.sum()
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
        total += overlap.sum()

    if works_in_cache(overlap.device):  # leaving out the pairs that cannot win pays only on a CPU
        near = (overlap > 0).nonzero().squeeze(1)
        label, image, anchor, slot, overlap = (
            values.index_select(0, near) for values in (label, image, anchor, slot, overlap)
        )
    else:
        overlap = overlap.fmax(_ZERO)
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
    both = overlap, metric
    best_overlap, best_metric = both if assigner.one_to_one else _largest(torch.stack(both), label, len(truth))
    return slot, label.int(), metric * best_overlap / (best_metric + METRIC_EPS), total


@torch.no_grad()
def assign(head: Head, labels: Labels, assigner: Assigner, backend: str) -> Assignment:
    images, _, anchors = head.class_logits.shape
    anchor_label = labels.box.new_full((images, anchors), -1, dtype=torch.int32)
    anchor_weight = labels.box.new_zeros(images, anchors)
    if not len(labels.box):
        return Assignment(anchor_label, anchor_weight)
    truth = label_corners(head, labels) if head.angles is None else oriented.label_boxes(head, labels)
    fractions = are_fractions(labels.box)
    sound, padding = are_sound(head, labels, fractions), (labels.image < 0) | ((truth.sum(1) <= 0) & fractions)
    if head.angles is not None:
        padding |= oriented.is_too_thin(truth)
    live, healthy = sound & ~padding, (sound | padding).all()
    predicted = _predicted_boxes(head, grid_of(head), assigner)

    # A crowd has millions of pairs. Images do not affect each other, so a CPU takes a few at a time.
    parts = max(1, min(images, len(truth) // _OBJECTS_IN_CACHE)) if works_in_cache(truth.device) else 1
    for part in range(parts):
        chosen = live if parts == 1 else live & (labels.image.long() % parts == part)
        slot, label, weight, total = _positives(head, labels, assigner, backend, truth, predicted, chosen)
        anchor_label.view(-1)[slot], anchor_weight.view(-1)[slot] = label, weight
        anchor_weight.add_(total, alpha=0)  # NaN unless all were finite
    return Assignment(anchor_label, torch.where(healthy, anchor_weight, math.nan))
