"""Task-aligned assignment in four launches: decode, pick, claim, weigh.

Ranks are int64 keys: a positive float's bits, then an index counted downwards so that of equals the earlier
wins. All atomics are on integers, so their order does not change the result.
"""

import torch
import triton
import triton.language as tl

from ...core.backends.triton import maths
from ...core.backends.triton.launcher import kernel
from .. import types
from ..types import Assigner, Assignment, Head, Labels
from .geometry import anchor_points, decode, label_corners, load_four
from .layout import ANCHOR_BLOCK, WARPS, anchor_grid, bin_constants, device_index, in_place

METRIC_EPS = tl.constexpr(types.METRIC_EPS)
LAST_INDEX = tl.constexpr(2**31 - 1)
LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)
SEARCH_BLOCK = 512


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
def is_finite(box: tl.tuple) -> tl.tensor:
    return tl.abs(box[0]) + tl.abs(box[1]) + tl.abs(box[2]) + tl.abs(box[3]) <= LARGEST_FLOAT


@triton.jit
def power(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """The usual exponents get forms that lose less than exp and log do."""
    if EXPONENT == 0.5:
        result = tl.sqrt(x)
    elif EXPONENT % 1 == 0:
        result = tl.full(x.shape, 1, x.dtype)
        for _ in tl.static_range(EXPONENT):
            result *= x
    else:
        result = tl.exp(EXPONENT * tl.log(x))
    return result


@triton.jit
def alignment(pred: tl.tuple, target: tl.tuple, logit: tl.tensor, ALPHA: tl.constexpr, BETA: tl.constexpr) -> tl.tuple:
    """CIoU, at least 0, and the metric that ranks an object's anchors."""
    w, W, low_x, high_x, shift_x = maths.measure(pred[0], pred[2], target[0], target[2], "xyxy")
    h, H, low_y, high_y, shift_y = maths.measure(pred[1], pred[3], target[1], target[3], "xyxy")
    overlap_x, hull_x = maths.intersect(W, low_x, high_x)
    overlap_y, hull_y = maths.intersect(H, low_y, high_y)
    intersection = overlap_x * overlap_y
    iou = intersection / (w * h + W * H - intersection)
    far = maths.distance(shift_x, shift_y, hull_x, hull_y, iou, False)[0]
    shape = maths.angle_shape((w, h, W, H), tl.maximum(1 - iou, 0.0), w < 0)[0]
    ciou = iou - (far + shape)
    ciou = tl.where((ciou > 0) & (w > 0) & (h > 0), ciou, 0.0)
    return ciou, power(tl.sigmoid(logit.to(tl.float32)), ALPHA) * power(ciou, BETA)


@kernel(fuse_multiply_add=False)
def decode_kernel(
    box_logits: tl.tensor,
    predicted: tl.tensor,
    votes: tl.tensor,
    closest: tl.tensor,
    fault: tl.tensor,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    STRIDES: tl.constexpr,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each anchor's box in pixels, and clears what `pick_kernel` accumulates."""
    image, anchor = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    x, y, stride, _ = anchor_points(anchor, height, width, STRIDES)
    reach = decode(box_logits + image * image_stride + anchor, channel_stride, inside, BINS, PADDED)
    corners = x - reach[0], y - reach[1], x + reach[2], y + reach[3]
    for i in tl.static_range(4):
        tl.store(predicted + 4 * slot + i, corners[i] * stride, mask=inside)
    tl.store(votes + slot, 0, mask=inside)
    tl.store(closest + slot, 0, mask=inside)
    if (tl.program_id(0) == 0) & (image == 0):
        tl.store(fault, 0)


@triton.jit
def cells_between(
    low: tl.tensor, high: tl.tensor, cells: tl.tensor, STRIDE: tl.constexpr, SMALL: tl.constexpr
) -> tl.tuple:
    """The first cell along one axis whose anchor lies strictly inside the search area, and how many do."""
    if len(SMALL) > 0:
        centre, size = 0.5 * (low + high), high - low
        size = tl.where(size < SMALL[0], SMALL[1], size)
        low, high = centre - 0.5 * size, centre + 0.5 * size
    limit = cells.to(tl.float32)
    first = tl.minimum(tl.maximum(tl.floor(low * (1.0 / STRIDE) - 0.5) + 1, 0.0), limit)
    end = tl.minimum(tl.maximum(tl.ceil(high * (1.0 / STRIDE) - 0.5), first), limit)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def anchors_inside(
    place: tl.tensor, box: tl.tuple, height: tl.tensor, width: tl.tensor, STRIDES: tl.constexpr, SMALL: tl.constexpr
) -> tl.tuple:
    """The anchors at these places in the list of those inside the box, and that list's length."""
    anchor, listed, start = place, 0, 0
    for level in tl.static_range(len(STRIDES)):
        level_rows, level_columns = tl.cdiv(height, STRIDES[level]), tl.cdiv(width, STRIDES[level])
        column, columns = cells_between(box[0], box[2], level_columns, STRIDES[level], SMALL)
        row, rows = cells_between(box[1], box[3], level_rows, STRIDES[level], SMALL)
        cell, wrap = place - listed, tl.maximum(columns, 1)
        anchor = tl.where(cell >= 0, start + (row + cell // wrap) * level_columns + column + cell % wrap, anchor)
        listed += rows * columns
        start += level_rows * level_columns
    return anchor, listed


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
    image_stride: tl.int64,
    channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    images: tl.int32,
    classes: tl.int32,
    STRIDES: tl.constexpr,
    SMALL: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each label votes for its best anchors, and offers its CIoU to all that it contains."""
    label = tl.program_id(0)
    tl.store(peaks + 2 * label + tl.arange(0, 2), 0)
    image_number, category = tl.load(label_images + label), tl.load(categories + label)
    box = label_corners(boxes, label, height, width)
    padding = (image_number < 0) | (box[0] + box[1] + box[2] + box[3] <= 0)
    sound = (image_number < images) & (category >= 0) & (category < classes) & is_finite(box)
    if ~padding & ~sound:
        tl.store(fault, 1)
    if ~padding & sound:
        image = image_number.to(tl.int64)
        logits = class_logits + image * image_stride + category.to(tl.int64) * channel_stride
        rank = tl.arange(0, PADDED_K)
        best = tl.where(rank < TOP_K, (-1 - rank).to(tl.int64), 2**63 - 1)
        done, listed = 0, 1
        while done < listed:
            place = done + tl.arange(0, BLOCK)
            anchor, listed = anchors_inside(place, box, height, width, STRIDES, SMALL)
            inside, slot = place < listed, image * anchors + anchor
            pred = load_four(predicted, slot, inside)
            tl.store(fault + tl.zeros_like(place), 1, mask=~is_finite(pred))
            overlap, metric = alignment(pred, box, tl.load(logits + anchor, mask=inside, other=0.0), ALPHA, BETA)
            tl.atomic_max(closest + slot, rank_key(overlap, label), mask=inside & (overlap > 0), sem="relaxed")
            best = merge_best(best, tl.where(inside & (metric > 0), rank_key(metric, anchor), 0))
            done += BLOCK
        # The high half counts the votes. After a single one, the low half is the voter.
        vote = tl.full((PADDED_K,), 2**32, tl.int64) + label
        tl.atomic_add(votes + image * anchors + key_index(best), vote, mask=(rank < TOP_K) & (best > 0), sem="relaxed")


@kernel(fuse_multiply_add=False)
def claim_kernel(
    class_logits: tl.tensor,
    predicted: tl.tensor,
    categories: tl.tensor,
    boxes: tl.tensor,
    votes: tl.tensor,
    closest: tl.tensor,
    peaks: tl.tensor,
    anchor_labels: tl.tensor,
    weights: tl.tensor,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    ONE_TO_ONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Settles each anchor's label, and gathers each label's best metric and best CIoU in `peaks`."""
    image, anchor = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    vote = tl.load(votes + slot, mask=inside, other=0)
    claimed, contested = vote > 0, vote >> 32 > 1
    winner = key_index(tl.load(closest + slot, mask=contested, other=0))
    label = tl.where(contested, winner, tl.where(claimed, (vote & LAST_INDEX).to(tl.int32), -1))
    category = tl.load(categories + label, mask=claimed, other=0.0).to(tl.int64)
    logit = tl.load(class_logits + image * image_stride + category * channel_stride + anchor, mask=claimed, other=0.0)
    pred, box = load_four(predicted, slot, claimed), label_corners(boxes, label, height, width)
    overlap, metric = alignment(pred, box, logit, ALPHA, BETA)
    tl.atomic_max(peaks + 2 * label, rank_key(metric, anchor), mask=claimed, sem="relaxed")
    if ONE_TO_ONE:  # the one anchor that will be left has the best CIoU among those left
        metric *= overlap
    else:
        tl.atomic_max(peaks + 2 * label + 1, rank_key(overlap, anchor), mask=claimed, sem="relaxed")
    tl.store(anchor_labels + slot, label, mask=inside)
    tl.store(weights + slot, metric, mask=inside)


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
    """Scales an object's metrics so that the best equals its best CIoU."""
    anchor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, slot = anchor < anchors, tl.program_id(1).to(tl.int64) * anchors + anchor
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


def assign(head: Head, labels: Labels, assigner: Assigner) -> Assignment:
    images, classes, anchors = head.class_logits.shape
    box_logits, box_strides = in_place(head.box_logits)
    class_logits, class_strides = in_place(head.class_logits)
    index, grid, sizes = device_index(head), anchor_grid(head), (anchors, *head.image_size)
    exponents = tuple(int(value) if value % 1 == 0 else value for value in (assigner.alpha, assigner.beta))

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return class_logits.new_empty(shape, dtype=dtype)

    predicted, fault = empty(torch.float32, images, anchors, 4), empty(torch.int32)
    votes, closest = empty(torch.int64, images, anchors), empty(torch.int64, images, anchors)
    peaks = empty(torch.int64, len(labels.box), 2)
    claims, metrics = empty(torch.int32, images, anchors), empty(torch.float32, images, anchors)
    result = Assignment(torch.empty_like(claims), torch.empty_like(metrics))

    pointers = (box_logits, predicted, votes, closest, fault)
    constants = (head.strides, *bin_constants(head), ANCHOR_BLOCK)
    decode_kernel(index, grid, WARPS, pointers, (*box_strides, *sizes), constants)
    if len(labels.box):
        small_sides = tuple(float(side) for side in assigner.small_sides or ())
        top_k = (assigner.top_k, 1 << (assigner.top_k - 1).bit_length())
        pick_kernel(
            index,
            (len(labels.box), 1, 1),
            8,
            (class_logits, predicted, *labels, votes, closest, peaks, fault),
            (*class_strides, *sizes, images, classes),
            (head.strides, small_sides, *exponents, *top_k, SEARCH_BLOCK),
        )
    claim_kernel(
        index,
        grid,
        WARPS,
        (class_logits, predicted, labels.category, labels.box, votes, closest, peaks, claims, metrics),
        (*class_strides, *sizes),
        (*exponents, assigner.one_to_one, ANCHOR_BLOCK),
    )
    weigh_kernel(
        index, grid, WARPS, (peaks, fault, claims, metrics, *result), (anchors,), (assigner.one_to_one, ANCHOR_BLOCK)
    )
    return result
