"""The losses in two launches, and their gradients in one."""

import torch
import triton
import triton.language as tl

from ....core.backends.triton.geometry import pair_loss
from ....core.backends.triton.launcher import kernel, scalars
from .. import types
from ..triton import oriented
from ..triton.geometry import anchor_points, anchors_of_program, decode, decode_side, label_box, predicted_box
from ..triton.means import column_sums, softplus

DFL_MARGIN = tl.constexpr(types.DFL_MARGIN)
CLASS_BLOCK = tl.constexpr(8)
SMALLEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def class_loss(logit: tl.tensor, wanted: tl.tensor, settings: tl.tuple, NAME: tl.constexpr) -> tl.tuple:
    """The loss and its gradient, as in class_term.py."""
    gamma, background_factor, object_factor = settings
    p = tl.sigmoid(logit)
    loss, gradient = softplus(logit) - tl.where(wanted != 0, wanted * logit, 0.0), p - wanted
    if NAME != "bce":
        q = tl.sigmoid(-logit)
        miss = tl.maximum(p * (1 - wanted) + q * wanted, SMALLEST_FLOAT)
        focus, growth = tl.exp(gamma * tl.log(miss)), gamma * (1 - 2 * wanted) * (p * q / miss)
        if NAME == "focal":
            factor = focus * (background_factor + (object_factor - background_factor) * wanted)
        else:
            factor, growth = tl.where(wanted > 0, wanted, focus * background_factor), tl.where(wanted > 0, 0.0, growth)
        loss, gradient = factor * loss, factor * (gradient + growth * loss)
    return loss, gradient


@triton.jit
def box_loss(
    pred: tl.tuple,
    target: tl.tuple,
    live: tl.tensor,
    scale: tl.tensor,
    settings: tl.tuple,
    FORMULA: tl.constexpr,
    floor: tl.tensor = 0.0,
    FLOORS: tl.constexpr = False,
) -> tl.tuple:
    """The loss, then `scale` times its gradient in five numbers of `pred`. An upright box's fifth is 0.

    If it `FLOORS`, `floor` is first added to each squared side of the oriented boxes.
    """
    given = pred
    if FLOORS:
        pred, target = oriented.with_floor(pred, floor), oriented.with_floor(target, floor)
    BOX_FORMAT: tl.constexpr = "cxcywh_rad" if len(pred) == 5 else "xyxy"
    loss, gradients, _ = pair_loss(pred, target, scalars(settings, tl.float32), scale, FORMULA, BOX_FORMAT)
    third, fourth, fifth = gradients[2], gradients[3], tl.zeros_like(loss)
    if FLOORS:
        third, fourth = third * (given[2] / pred[2]), fourth * (given[3] / pred[3])
    if len(pred) == 5:
        fifth = tl.where(live, gradients[4], 0.0)
    return (
        tl.where(live, loss, 0.0),
        tl.where(live, gradients[0], 0.0),
        tl.where(live, gradients[1], 0.0),
        tl.where(live, third, 0.0),
        tl.where(live, fourth, 0.0),
        fifth,
    )


@triton.jit
def of_side(four: tl.tuple, side: tl.tensor) -> tl.tensor:
    return tl.where(side < 2, tl.where(side == 0, four[0], four[1]), tl.where(side == 2, four[2], four[3]))


@triton.jit
def dfl_or_l1(
    distance: tl.tensor,
    log_p: tl.tensor,
    reach: tl.tensor,
    cell_size: tl.tensor,
    scale: tl.tensor,
    d_distance: tl.tensor,
    BINS: tl.constexpr,
) -> tl.tuple:
    """One side's DFL or L1, and its logits' gradient: `scale` times that loss's, plus `d_distance` passed back."""
    if BINS == 1:
        error = distance - reach
        loss = tl.abs(error) * cell_size
        grad = (d_distance + scale * tl.where(error > 0, cell_size, tl.where(error < 0, -cell_size, 0.0)))[None, :]
    else:
        bins = tl.arange(0, log_p.shape[0])[:, None].to(tl.float32)
        clamped = tl.minimum(tl.maximum(reach, 0.0), BINS - 1 - DFL_MARGIN)
        wanted, p = tl.maximum(1 - tl.abs(bins - clamped[None, :]), 0.0), tl.exp(log_p)
        loss = -tl.sum(tl.where(wanted > 0, wanted * log_p, 0.0), 0)  # an unused bin may hold -inf
        grad = scale[None, :] * (p - wanted) + d_distance[None, :] * p * (bins - distance[None, :])
    return loss, grad


@kernel(fuse_multiply_add=False, registers=168)
def terms_kernel(
    box_logits: tl.tensor,
    class_logits: tl.tensor,
    angles: tl.tensor,
    categories: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    weights: tl.tensor,
    class_weights: tl.tensor,
    contrast: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    grad_boxes: tl.tensor,
    grad_classes: tl.tensor,
    grad_angles: tl.tensor,
    settings: tl.tuple,
    other_settings: tl.tuple,
    box_image_stride: tl.int64,
    box_channel_stride: tl.int64,
    class_image_stride: tl.int64,
    class_channel_stride: tl.int64,
    upstream_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    classes: tl.int32,
    contrast_below: tl.float32,
    gamma: tl.float32,
    background_factor: tl.float32,
    object_factor: tl.float32,
    box_gain: tl.float32,
    class_gain: tl.float32,
    dfl_gain: tl.float32,
    angle_gain: tl.float32,
    side_floor: tl.float32,
    FORMULA: tl.constexpr,
    OTHER_FORMULA: tl.constexpr,
    FLOORS: tl.constexpr,
    OTHER_FLOORS: tl.constexpr,
    ORIENTED: tl.constexpr,
    DFL_TURNS: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    STRIDES: tl.constexpr,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `upstream` it writes a block's sums of the losses and of the weights; with it, the gradients."""
    image, anchor = anchors_of_program(anchors, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    label = tl.load(anchor_labels + slot, mask=inside, other=-1)
    positive, weight = label >= 0, tl.load(weights + slot, mask=inside, other=0.0)
    box_scale, class_scale, dfl_scale = weight, 1.0, weight
    if upstream is not None:
        share = 1 / tl.load(divisor)
        box_scale = tl.load(upstream) * box_gain * share * weight
        class_scale = tl.load(upstream + upstream_stride) * class_gain * share
        dfl_scale = tl.load(upstream + 2 * upstream_stride) * dfl_gain * share * 0.25 * weight

    x, y, stride, per_stride = anchor_points(anchor, height, width, STRIDES)
    side_logits = box_logits + image * box_image_stride + anchor
    distance = decode(side_logits, box_channel_stride, positive, BINS, PADDED)
    pred = predicted_box(x, y, stride, distance, angles, slot, positive)
    target = label_box(boxes, label, height, width, ORIENTED)
    live, box_scale, floor = positive & (weight != 0), box_scale * stride, side_floor * stride * stride
    if contrast is None:  # noqa: SIM114  (decided at compile time, unlike the next)
        box, d_0, d_1, d_2, d_3, d_4 = box_loss(pred, target, live, box_scale, settings, FORMULA, floor, FLOORS)
    elif tl.load(contrast + image) < contrast_below:  # one way for the whole program
        box, d_0, d_1, d_2, d_3, d_4 = box_loss(pred, target, live, box_scale, settings, FORMULA, floor, FLOORS)
    else:
        box, d_0, d_1, d_2, d_3, d_4 = box_loss(
            pred, target, live, box_scale, other_settings, OTHER_FORMULA, floor, OTHER_FLOORS
        )

    if ORIENTED:
        reach = oriented.reach_to_sides(x, y, per_stride, target, DFL_TURNS)
        d_reach = oriented.gradients_of_reach((d_0, d_1, d_2, d_3, d_4), distance, pred[4], per_stride)
        turn, d_turn = oriented.angle_loss(pred[4], target, positive)
        if upstream is not None:
            angle_scale = tl.load(upstream + 3 * upstream_stride) * angle_gain * share * weight
            tl.store(grad_angles + slot, d_reach[4] + angle_scale * d_turn, mask=inside)
    else:
        left, top = x - target[0] * per_stride, y - target[1] * per_stride
        reach = left, top, target[2] * per_stride - x, target[3] * per_stride - y
        d_reach = -d_0, -d_1, d_2, d_3
    sides, bins = tl.zeros_like(weight), tl.arange(0, PADDED)[:, None]
    for side in range(4):  # a real loop that reads each side again, since holding all four would spill registers
        found, log_p = decode_side(side_logits, box_channel_stride, positive, side, BINS, PADDED)
        d_distance, cell_size = of_side(d_reach, side), stride / tl.where(side % 2 == 1, height, width)
        loss, grad = dfl_or_l1(found, log_p, of_side(reach, side), cell_size, dfl_scale, d_distance, BINS)
        sides += loss
        if upstream is not None:
            channel = (image * 4 + side) * BINS + bins
            tl.store(grad_boxes + channel * anchors + anchor[None, :], grad, mask=inside[None, :] & (bins < BINS))

    category = tl.load(categories + label, mask=positive, other=-1.0).to(tl.int32)
    class_sums = tl.zeros((CLASS_BLOCK, BLOCK), tl.float32)
    first = 0
    while first < classes:
        row = first + tl.arange(0, CLASS_BLOCK)[:, None]
        there = (row < classes) & inside[None, :]
        at = image * class_image_stride + row.to(tl.int64) * class_channel_stride + anchor[None, :]
        logit = tl.load(class_logits + at, mask=there, other=0.0).to(tl.float32)
        wanted = tl.where(row == category[None, :], weight[None, :], 0.0)
        factor = 1.0 if class_weights is None else tl.load(class_weights + row, mask=row < classes, other=0.0)
        value, gradient = class_loss(logit, wanted, (gamma, background_factor, object_factor), CLASS_LOSS)
        if upstream is None:
            class_sums += tl.where(there, value * factor, 0.0)
        else:
            at = (image * classes + row) * anchors + anchor[None, :]
            tl.store(grad_classes + at, gradient * (factor * class_scale), mask=there)
        first += CLASS_BLOCK

    if upstream is None:
        sums = partials + (8 if ORIENTED else 4) * tl.program_id(0).to(tl.int64)
        tl.store(sums, tl.sum(box * weight))
        tl.store(sums + 1, tl.sum(tl.sum(class_sums, 0)))
        tl.store(sums + 2, 0.25 * tl.sum(sides * weight))
        tl.store(sums + 3, tl.sum(weight))
        if ORIENTED:  # Triton's rows have a power of two as their length
            spare = tl.arange(0, 4)
            tl.store(sums + 4 + spare, tl.where(spare == 0, tl.sum(turn * weight), 0.0))


@kernel()
def total_kernel(
    partials: tl.tensor,
    losses: tl.tensor,
    divisor: tl.tensor,
    blocks: tl.int32,
    box_gain: tl.float32,
    class_gain: tl.float32,
    dfl_gain: tl.float32,
    angle_gain: tl.float32,
    SUMMED: tl.constexpr,
    ORIENTED: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = 8 if ORIENTED else 4
    term, totals = tl.arange(0, COLUMNS), column_sums(partials, blocks, COLUMNS, SUMMED)
    weight = tl.sum(tl.where(term == 3, totals, 0.0))
    weight = tl.where(weight < 1, 1.0, weight)  # keeps a NaN
    tl.store(divisor, weight)
    gains = tl.where(term == 0, box_gain, tl.where(term == 1, class_gain, dfl_gain))
    tl.store(losses + term, totals * gains / weight, mask=term < 3)
    if ORIENTED:
        tl.store(losses + 3, tl.sum(tl.where(term == 4, totals, 0.0)) * angle_gain / weight)
