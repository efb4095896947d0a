"""Task-aligned assignment in four launches: decode, pick, claim, weigh.

Ranks are int64 keys: a positive float's bits, then an index counted downwards so that of equals the earlier
wins. All atomics are on integers, so their order does not change the result.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ....core.backends.triton.formulas import PI, atan
from ....core.backends.triton.geometry import load_box, pair_loss
from ....core.backends.triton.launcher import kernel, scalars
from ....kinds import formulas
from .. import types
from ..keypoints import Keypoints
from ..masks import Masks
from ..masks.ranking import compare_masks
from ..triton import oriented
from ..triton.geometry import anchor_points, anchors_of_program, decode, label_box, level_of, predicted_box
from ..triton.kinds import device_function, kernel_numbers
from ..triton.layout import allocator, launch, layout_of
from ..types import Assignment, Head, Labels, is_probiou
from . import CROWD, SHORTLIST_FACTOR, USUAL_EXPONENTS, Assigner, ranks_by_ciou, reference
from .overlaps import BY_BOXES_ALONE, keypoint_arguments, task_overlap

ALPHA_EPS = tl.constexpr(formulas.ALPHA_EPS)
METRIC_EPS = tl.constexpr(types.METRIC_EPS)
LAST_INDEX = tl.constexpr(2**31 - 1)
LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)
LARGEST_CENTRE, LARGEST_SIDE = tl.constexpr(types.LARGEST_CENTRE), tl.constexpr(types.LARGEST_SIDE)
# The anchors that a label's program takes at once, and its warps. One warp ranks without barriers and wastes few
# lanes on a small object. But a large one would then keep the GPU waiting, unless a crowd gives it other work.
SEARCH, SEARCH_IN_A_CROWD = (512, 8), (128, 1)


@triton.jit
def rank_key(value: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (index ^ LAST_INDEX).to(tl.int64)


@triton.jit
def key_value(key: tl.tensor) -> tl.tensor:
    return (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return (key & LAST_INDEX).to(tl.int32) ^ LAST_INDEX


@triton.jit
def total(box: tl.tuple) -> tl.tensor:
    result = (box[0] + box[1]) + (box[2] + box[3])
    if len(box) == 5:
        result += box[4]
    return result


@triton.jit
def is_finite(box: tl.tuple) -> tl.tensor:
    return tl.abs(total(box)) <= LARGEST_FLOAT


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor, USUAL: tl.constexpr) -> tl.tensor:
    """The usual exponents are compiled in, since their forms lose less than exp and log do."""
    if USUAL is None:
        result = tl.exp(exponent * tl.log(x))
    elif USUAL == 0.5:
        result = tl.sqrt(x)
    else:
        result = tl.full(x.shape, 1, x.dtype)
        for _ in tl.static_range(USUAL):
            result *= x
    return result


@triton.jit
def ciou(pred: tl.tuple, target: tl.tuple) -> tl.tensor:
    """For a collapsed or inverted box it is not above 0."""
    w, h, W, H = pred[2] - pred[0], pred[3] - pred[1], target[2] - target[0], target[3] - target[1]
    overlap_w = tl.maximum(tl.minimum(pred[2], target[2]) - tl.maximum(pred[0], target[0]), 0.0)
    overlap_h = tl.maximum(tl.minimum(pred[3], target[3]) - tl.maximum(pred[1], target[1]), 0.0)
    hull_w = tl.maximum(pred[2], target[2]) - tl.minimum(pred[0], target[0])
    hull_h = tl.maximum(pred[3], target[3]) - tl.minimum(pred[1], target[1])
    dx, dy = (pred[0] - target[0]) + (pred[2] - target[2]), (pred[1] - target[1]) + (pred[3] - target[3])
    intersection = overlap_w * overlap_h
    iou = intersection / (w * h + W * H - intersection)
    far = 0.25 * (dx * dx + dy * dy) / (hull_w * hull_w + hull_h * hull_h)
    angle = atan((w * H - h * W) / (w * W + h * H))  # atan(w / h) - atan(W / H)
    v = 4 / (PI * PI) * angle * angle
    return iou - (far + v * v / (tl.maximum(1 - iou, 0.0) + v + ALPHA_EPS))


@triton.jit
def overlap_of(
    pred: tl.tuple, target: tl.tuple, settings: tl.tuple, FORMULA: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """The kind's score, and at least 0. Without a formula it is CIoU. The compiler drops the gradients."""
    BOX_FORMAT: tl.constexpr = "cxcywh_rad" if len(pred) == 5 else "xyxy"
    if FORMULA is None:
        value = ciou(pred, target)
    else:
        value = pair_loss(pred, target, scalars(settings, tl.float32), 0.0, FORMULA, BOX_FORMAT, True, WIDE)[0]
    return tl.where(value > 0, value, 0.0)


@kernel(fuse_multiply_add=False)
def decode_kernel(
    box_logits: tl.tensor,
    angles: tl.tensor,
    predicted: tl.tensor,
    votes: tl.tensor,
    closest: tl.tensor,
    fault: tl.tensor,
    box_image_stride: tl.int64,
    box_channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    ABSOLUTE_SIDES: tl.constexpr,
    STRIDES: tl.constexpr,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each anchor's box in pixels, and clears what `pick_kernel` accumulates."""
    image, anchor = anchors_of_program(anchors, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    x, y, stride, _ = anchor_points(anchor, height, width, STRIDES)
    reach = decode(box_logits + image * box_image_stride + anchor, box_channel_stride, inside, BINS, PADDED)
    box = predicted_box(x, y, stride, reach, angles, slot, inside)
    if ABSOLUTE_SIDES:
        box = box[0], box[1], tl.abs(box[2]), tl.abs(box[3]), box[4]
    for i in tl.static_range(len(box)):
        tl.store(predicted + len(box) * slot + i, box[i], mask=inside)
    tl.store(votes + slot, 0, mask=inside)
    tl.store(closest + slot, 0, mask=inside)
    if tl.program_id(0) == 0:
        tl.store(fault, 0)


@triton.jit
def cells_between(
    low: tl.tensor, high: tl.tensor, cells: tl.tensor, per_stride: tl.tensor, SMALL: tl.constexpr
) -> tl.tuple:
    """The first cell along one axis whose anchor lies strictly inside the search area, and how many do."""
    if len(SMALL) > 0:
        centre, size = 0.5 * (low + high), high - low
        size = tl.where(size < list(SMALL)[0], list(SMALL)[1], size)  # noqa: RUF015  (as in `level_of`)
        low, high = centre - 0.5 * size, centre + 0.5 * size
    limit = cells.to(tl.float32)
    first = tl.minimum(tl.maximum(tl.floor(low * per_stride - 0.5) + 1, 0.0), limit)
    end = tl.minimum(tl.maximum(tl.ceil(high * per_stride - 0.5), first), limit)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def anchors_inside(
    place: tl.tensor,
    box: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    STRIDES: tl.constexpr,
    SMALL: tl.constexpr,
    SIDES: tl.constexpr,
) -> tl.tuple:
    """The anchors at these places in the list of those inside the box, and that list's length.

    If there are SIDES, they are each level's least and most root of a box's area, and other levels are left out.
    """
    cell, corner, wrap, step, listed, start = place, place, place, place, 0, 0
    for level in tl.static_range(len(STRIDES)):
        level_rows, level_columns, _, per_stride = level_of(height, width, STRIDES, level)
        column, columns = cells_between(box[0], box[2], level_columns, per_stride, SMALL)
        row, rows = cells_between(box[1], box[3], level_rows, per_stride, SMALL)
        if len(SIDES) > 0:
            side = tl.sqrt_rn(tl.maximum((box[2] - box[0]) * (box[3] - box[1]), 0.0))
            rows = tl.where((side >= list(SIDES)[2 * level]) & (side <= list(SIDES)[2 * level + 1]), rows, 0)
        reached, first = place >= listed, start + row * level_columns + column
        cell, corner = tl.where(reached, place - listed, cell), tl.where(reached, first, corner)
        wrap, step = tl.where(reached, tl.maximum(columns, 1), wrap), tl.where(reached, level_columns - columns, step)
        listed += rows * columns
        start += level_rows * level_columns
    return corner + cell + cell // wrap * step, listed


@triton.jit
def merge_best(best: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Lets each key that beats the worst of `best` take its place. No two live keys are equal."""
    challenger, worst = tl.max(keys), tl.min(best)
    while (challenger > worst) & (challenger > 0):
        best, keys = tl.where(best == worst, challenger, best), tl.where(keys == challenger, 0, keys)
        challenger, worst = tl.max(keys), tl.min(best)
    return best


@kernel(fuse_multiply_add=False)
def pick_kernel(
    class_logits: tl.tensor,
    predicted: tl.tensor,
    label_images: tl.tensor,
    categories: tl.tensor,
    boxes: tl.tensor,
    votes: tl.tensor,
    closest: tl.tensor,
    peaks: tl.tensor,
    fault: tl.tensor,
    shortlist: tl.tensor,
    tallies: tl.tensor,
    keypoints: tl.tensor,
    true_keypoints: tl.tensor,
    sigmas: tl.tensor,
    ranking_settings: tl.tuple,
    class_image_stride: tl.int64,
    class_channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    images: tl.int32,
    classes: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    keypoint_count: tl.int32,
    keypoint_scale: tl.float32,
    keypoint_shift: tl.float32,
    SHORTLIST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRUE_COLUMNS: tl.constexpr,
    STRIDES: tl.constexpr,
    SMALL: tl.constexpr,
    SIDES: tl.constexpr,
    ORIENTED: tl.constexpr,
    RANKING: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each label votes for its best anchors, and offers its overlap to all that it contains.

    Given a `shortlist` but no `tallies` yet, it only writes its best anchors there. Only the order counts here, so
    oriented boxes do without float64, which most GPUs are very slow at. `claim_kernel` computes the weights with it.
    """
    LISTS: tl.constexpr = shortlist is not None and tallies is None
    label, rank = tl.program_id(0), tl.arange(0, PADDED_K)
    best = tl.where(rank < TOP_K, (-1 - rank).to(tl.int64), 2**63 - 1)
    tl.store(peaks + 2 * label + tl.arange(0, 2), 0)
    image_number, category = tl.load(label_images + label), tl.load(categories + label)
    box = label_box(boxes, label, height, width, ORIENTED)
    given = load_box(boxes, label, label >= 0, ORIENTED)
    in_fractions = (tl.maximum(given[0], given[1]) <= LARGEST_CENTRE) & (tl.maximum(given[2], given[3]) <= LARGEST_SIDE)
    padding = (image_number < 0) | ((total(box) <= 0) & in_fractions)
    if ORIENTED:
        padding |= oriented.is_too_thin(box)
        area = oriented.search_area(box, SMALL)
    sound = (image_number < images) & (category >= 0) & (category < classes) & is_finite(box) & in_fractions
    if ~padding & ~sound:
        tl.store(fault, 1)
    if ~padding & sound:
        image = image_number.to(tl.int64)
        logits = class_logits + image * class_image_stride + category.to(tl.int64) * class_channel_stride
        done, listed = 0, 1
        while done < listed:
            place = done + tl.arange(0, BLOCK)
            if ORIENTED:
                anchor, listed = anchors_inside(place, area, height, width, STRIDES, (), ())
            else:
                anchor, listed = anchors_inside(place, box, height, width, STRIDES, SMALL, SIDES)
            if len(SIDES) > 0:  # noqa: SIM102  (decided at compile time, unlike the next)
                if listed == 0:
                    anchor, listed = anchors_inside(place, box, height, width, STRIDES, SMALL, ())
            inside, slot = place < listed, image * anchors + anchor
            if ORIENTED:
                x, y, stride, _ = anchor_points(anchor, height, width, STRIDES)
                inside &= oriented.are_inside(x * stride, y * stride, area)
            pred = load_box(predicted, slot, inside, ORIENTED)
            overlap = task_overlap(
                overlap_of(pred, box, ranking_settings, RANKING, tl.float32), (label, image, anchor, inside), box,
                anchors, height, width, shortlist, tallies, keypoints, true_keypoints, sigmas,
                keypoint_count, keypoint_scale, keypoint_shift, STRIDES, SHORTLIST, COLUMNS, TRUE_COLUMNS,
            )  # fmt: skip
            tl.store(fault + tl.zeros_like(place), 1, mask=~is_finite(pred) | (overlap != overlap))
            logit = tl.load(logits + anchor, mask=inside, other=0.0).to(tl.float32)
            metric = power(tl.sigmoid(logit), alpha, ALPHA) * power(overlap, beta, BETA)
            if LISTS:
                metric += METRIC_EPS  # so that an anchor can be listed whose box misses the object
            else:
                tl.atomic_max(closest + slot, rank_key(overlap, label), mask=inside & (overlap > 0), sem="relaxed")
            best = merge_best(best, tl.where(inside & (metric > 0), rank_key(metric, anchor), 0))
            done += BLOCK
        if not LISTS:
            # The high half counts the votes. After a single one, the low half is the voter.
            vote, picked = tl.full((PADDED_K,), 2**32, tl.int64) + label, (rank < TOP_K) & (best > 0)
            tl.atomic_add(votes + image * anchors + key_index(best), vote, mask=picked, sem="relaxed")
    if LISTS:
        tl.store(shortlist + label.to(tl.int64) * TOP_K + rank, tl.where(best > 0, key_index(best), -1), rank < TOP_K)


@kernel(fuse_multiply_add=False)
def claim_kernel(
    class_logits: tl.tensor,
    predicted: tl.tensor,
    categories: tl.tensor,
    boxes: tl.tensor,
    votes: tl.tensor,
    closest: tl.tensor,
    peaks: tl.tensor,
    claims: tl.tensor,
    metrics: tl.tensor,
    shortlist: tl.tensor,
    tallies: tl.tensor,
    keypoints: tl.tensor,
    true_keypoints: tl.tensor,
    sigmas: tl.tensor,
    ranking_settings: tl.tuple,
    class_image_stride: tl.int64,
    class_channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    keypoint_count: tl.int32,
    keypoint_scale: tl.float32,
    keypoint_shift: tl.float32,
    SHORTLIST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRUE_COLUMNS: tl.constexpr,
    STRIDES: tl.constexpr,
    ORIENTED: tl.constexpr,
    RANKING: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    ONE_TO_ONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Decides each anchor's label, and gathers each label's best metric and best overlap in `peaks`."""
    image, anchor = anchors_of_program(anchors, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    vote = tl.load(votes + slot, mask=inside, other=0)
    claimed, contested = vote > 0, vote >> 32 > 1
    winner = key_index(tl.load(closest + slot, mask=contested, other=0))
    label = tl.where(contested, winner, tl.where(claimed, (vote & LAST_INDEX).to(tl.int32), -1))
    category = tl.load(categories + label, mask=claimed, other=0.0).to(tl.int64)
    logits = class_logits + image * class_image_stride + category * class_channel_stride
    logit = tl.load(logits + anchor, mask=claimed, other=0.0)
    pred, box = load_box(predicted, slot, claimed, ORIENTED), label_box(boxes, label, height, width, ORIENTED)
    overlap = task_overlap(
        overlap_of(pred, box, ranking_settings, RANKING, tl.float64), (label, image, anchor, claimed), box,
        anchors, height, width, shortlist, tallies, keypoints, true_keypoints, sigmas,
        keypoint_count, keypoint_scale, keypoint_shift, STRIDES, SHORTLIST, COLUMNS, TRUE_COLUMNS,
    )  # fmt: skip
    metric = power(tl.sigmoid(logit.to(tl.float32)), alpha, ALPHA) * power(overlap, beta, BETA)
    tl.atomic_max(peaks + 2 * label, rank_key(metric, anchor), mask=claimed, sem="relaxed")
    if ONE_TO_ONE:  # the one anchor that will be left has the best overlap among those left
        metric *= overlap
    else:
        tl.atomic_max(peaks + 2 * label + 1, rank_key(overlap, anchor), mask=claimed, sem="relaxed")
    tl.store(claims + slot, label, mask=inside)
    tl.store(metrics + slot, metric, mask=inside)


@kernel()
def weigh_kernel(
    peaks: tl.tensor,
    fault: tl.tensor,
    claims: tl.tensor,
    metrics: tl.tensor,
    anchor_labels: tl.tensor,
    weights: tl.tensor,
    anchors: tl.int32,
    ONE_TO_ONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scales an object's metrics so that the best equals its best overlap."""
    image, anchor = anchors_of_program(anchors, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    label = tl.load(claims + slot, mask=inside, other=-1)
    kept = label >= 0
    peak = tl.load(peaks + 2 * label, mask=kept, other=0)
    weight = tl.load(metrics + slot, mask=kept, other=0.0)
    if ONE_TO_ONE:
        kept &= key_index(peak) == anchor
    else:
        weight *= key_value(tl.load(peaks + 2 * label + 1, mask=kept, other=0))
    weight = tl.where(kept, weight / (key_value(peak) + METRIC_EPS), 0.0)
    tl.store(anchor_labels + slot, tl.where(kept, label, -1), mask=inside)
    tl.store(weights + slot, tl.where(tl.load(fault) != 0, float("nan"), weight), mask=inside)


@functools.lru_cache(64)
def _level_sides(strides: tuple[int, ...], low: float, high: float) -> tuple[float, ...]:
    """The finest level also takes what is smaller, and the coarsest what is larger."""
    least = [0.0 if stride == min(strides) else float(low * stride) for stride in strides]
    most = [LARGEST_FLOAT.value if stride == max(strides) else float(high * stride) for stride in strides]
    return tuple(side for pair in zip(least, most, strict=True) for side in pair)


def _top(count: int) -> dict[str, int]:
    return {"TOP_K": count, "PADDED_K": 1 << (count - 1).bit_length()}


@functools.lru_cache(64)
def _arguments_of(top_k: int, alpha: float, beta: float, one_to_one: bool, *small_sides: float) -> dict[str, Any]:
    return {
        **BY_BOXES_ALONE,
        "alpha": alpha,
        "beta": beta,
        "ALPHA": USUAL_EXPONENTS.get(alpha),
        "BETA": USUAL_EXPONENTS.get(beta),
        "SMALL": small_sides,
        **_top(top_k),
        "ONE_TO_ONE": one_to_one,
    }


def assign(head: Head, labels: Labels, assigner: Assigner, backend: str) -> Assignment:
    is_oriented, numbers, ranking = head.angles is not None, labels.box.shape[1], None
    if not ranks_by_ciou(head, assigner):
        ranking = device_function(assigner.kind, labels.box, backend, is_oriented)
        if ranking is None:
            return reference.assign(head, labels, assigner, backend)
    (images, _, anchors), objects = head.class_logits.shape, labels.box.shape[0]
    empty, slots, by_image = allocator(labels.box), (images * anchors,), (images, anchors)
    result = Assignment(empty(by_image, (anchors, 1), torch.int32), empty(by_image, (anchors, 1), torch.float32))
    if not objects:
        return Assignment(result.label.fill_(-1), result.weight.zero_())
    overlap, (block, warps) = assigner.overlap, SEARCH if objects < CROWD else SEARCH_IN_A_CROWD
    arguments = {
        **layout_of(head, labels, result),
        **_arguments_of(*assigner[:4], *assigner.small_sides or ()),
        "RANKING": ranking,
        "ABSOLUTE_SIDES": is_oriented and is_probiou(assigner.kind),
        "ranking_settings": kernel_numbers(assigner.kind, labels.box),
        "SIDES": () if assigner.level_range is None else _level_sides(head.strides, *assigner.level_range),
        "predicted": empty((images * anchors, numbers), (numbers, 1), torch.float32),
        "votes": empty(slots, (1,), torch.int64),
        "closest": empty(slots, (1,), torch.int64),
        "peaks": empty((objects, 2), (2, 1), torch.int64),
        "fault": empty((), (), torch.int32),
        "claims": empty(slots, (1,), torch.int32),
        "metrics": empty(slots, (1,), torch.float32),
    }
    launch(decode_kernel, arguments)
    if isinstance(overlap, Keypoints):
        arguments |= keypoint_arguments(overlap)
    elif isinstance(overlap, Masks):
        length = SHORTLIST_FACTOR * assigner.top_k
        arguments |= {"shortlist": empty((objects, length), (length, 1), torch.int32), "SHORTLIST": length}
        launch(pick_kernel, {**arguments, **_top(length), "BLOCK": block}, objects, warps)
        compare_masks(overlap, arguments)
    launch(pick_kernel, arguments | {"BLOCK": block}, objects, warps)
    launch(claim_kernel, arguments)
    launch(weigh_kernel, arguments)
    return result
