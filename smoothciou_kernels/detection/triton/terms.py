"""The three losses in two launches, and their gradients in one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.backends.triton import split_scalar, writable, write_back
from ...core.backends.triton.kernel import setting
from ...core.backends.triton.launcher import kernel
from ...core.backends.triton.maths import pair_loss
from .. import types
from ..types import Assignment, Head, Labels, Terms
from .geometry import anchor_points, decode, decode_side, label_corners
from .layout import ANCHOR_BLOCK, WARPS, anchor_grid, bin_constants, device_index, in_place

DFL_MARGIN = tl.constexpr(types.DFL_MARGIN)
CLASS_BLOCK = tl.constexpr(16)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The last part restores what `1 + small` rounded away, which for background is most of the loss.
    return tl.where(x > 0, x, 0.0) + tl.log(rounded) + (small - (rounded - 1))


@triton.jit
def side_loss(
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
        loss = -tl.sum(wanted * log_p, 0)
        grad = scale[None, :] * (p - wanted) + d_distance[None, :] * p * (bins - distance[None, :])
    return loss, grad


@kernel(fuse_multiply_add=False)
def terms_kernel(
    box_logits: tl.tensor,
    class_logits: tl.tensor,
    categories: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    weights: tl.tensor,
    class_weights: tl.tensor,
    lambda_tensor: tl.tensor,
    eps_tensor: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    grad_boxes: tl.tensor,
    grad_classes: tl.tensor,
    box_image_stride: tl.int64,
    box_channel_stride: tl.int64,
    class_image_stride: tl.int64,
    class_channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    classes: tl.int32,
    lambda_number: tl.float32,
    eps_number: tl.float32,
    upstream_stride: tl.int64,
    box_gain: tl.float32,
    class_gain: tl.float32,
    side_gain: tl.float32,
    KIND: tl.constexpr,
    DIAGONAL: tl.constexpr,
    STRIDES: tl.constexpr,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `upstream` it writes a block's sums of the three losses and of the weights; with it, the gradients."""
    image, anchor = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    label = tl.load(anchor_labels + slot, mask=inside, other=-1)
    positive, weight = label >= 0, tl.load(weights + slot, mask=inside, other=0.0)
    box_scale, class_scale, side_scale = weight, 1.0, weight
    if upstream is not None:
        share = 1 / tl.load(divisor)
        box_scale = tl.load(upstream) * box_gain * share * weight
        class_scale = tl.load(upstream + upstream_stride) * class_gain * share
        side_scale = tl.load(upstream + 2 * upstream_stride) * side_gain * share * 0.25 * weight

    x, y, stride, per_stride = anchor_points(anchor, height, width, STRIDES)
    side_logits = box_logits + image * box_image_stride + anchor
    distance = decode(side_logits, box_channel_stride, positive, BINS, PADDED)
    x1, y1, x2, y2 = label_corners(boxes, label, height, width)
    target = x1 * per_stride, y1 * per_stride, x2 * per_stride, y2 * per_stride
    pred = x - distance[0], y - distance[1], x + distance[2], y + distance[3]
    lambda_dist, eps_shape = (
        setting(lambda_tensor, lambda_number, tl.float32),
        setting(eps_tensor, eps_number, tl.float32),
    )
    box_loss, d_pred, _ = pair_loss(pred, target, lambda_dist, eps_shape, box_scale, KIND, "xyxy", DIAGONAL)

    reach = x - target[0], y - target[1], target[2] - x, target[3] - y
    d_distance = -d_pred[0], -d_pred[1], d_pred[2], d_pred[3]
    cell_size = stride / width, stride / height
    sides_loss, bins = tl.zeros_like(weight), tl.arange(0, PADDED)[:, None]
    for side in tl.static_range(4):
        # Read again, since holding all four sides would spill registers.
        log_p = decode_side(side_logits, box_channel_stride, positive, side, BINS, PADDED)[1]
        loss, grad = side_loss(
            distance[side], log_p, reach[side], cell_size[side % 2], side_scale, d_distance[side], BINS
        )
        sides_loss += 0.25 * loss
        if upstream is not None:
            channel = (image * 4 + side) * BINS + bins
            tl.store(grad_boxes + channel * anchors + anchor[None, :], grad, mask=inside[None, :] & (bins < BINS))

    category = tl.load(categories + label, mask=positive, other=-1.0).to(tl.int32)
    class_loss = tl.zeros((CLASS_BLOCK, BLOCK), tl.float32)
    first = 0
    while first < classes:
        row = first + tl.arange(0, CLASS_BLOCK)[:, None]
        live = (row < classes) & inside[None, :]
        at = image * class_image_stride + row.to(tl.int64) * class_channel_stride + anchor[None, :]
        logit = tl.load(class_logits + at, mask=live, other=0.0).to(tl.float32)
        wanted = tl.where(row == category[None, :], weight[None, :], 0.0)
        factor = 1.0 if class_weights is None else tl.load(class_weights + row, mask=row < classes, other=0.0)
        if upstream is None:
            class_loss += tl.where(live, (softplus(logit) - wanted * logit) * factor, 0.0)
        else:
            class_grad = (tl.sigmoid(logit) - wanted) * (factor * class_scale)
            tl.store(grad_classes + (image * classes + row) * anchors + anchor[None, :], class_grad, mask=live)
        first += CLASS_BLOCK

    if upstream is None:
        sums = partials + 4 * (image * tl.num_programs(0) + tl.program_id(0))
        tl.store(sums, tl.sum(box_loss * weight))
        tl.store(sums + 1, tl.sum(tl.sum(class_loss, 0)))
        tl.store(sums + 2, tl.sum(sides_loss * weight))
        tl.store(sums + 3, tl.sum(weight))


@kernel()
def total_kernel(
    partials: tl.tensor,
    losses: tl.tensor,
    divisor: tl.tensor,
    blocks: tl.int32,
    box_gain: tl.float32,
    class_gain: tl.float32,
    side_gain: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    term = tl.arange(0, 4)
    sums = tl.zeros((BLOCK, 4), tl.float32)
    first = 0
    while first < blocks:
        block = first + tl.arange(0, BLOCK)[:, None]
        sums += tl.load(partials + 4 * block + term[None, :], mask=block < blocks, other=0.0)
        first += BLOCK
    totals = tl.sum(sums, 0)
    weight = tl.sum(tl.where(term == 3, totals, 0.0))
    weight = tl.where(weight < 1, 1.0, weight)  # keeps a NaN
    tl.store(divisor, weight)
    gains = tl.where(term == 0, box_gain, tl.where(term == 1, class_gain, side_gain))
    tl.store(losses + term, totals * gains / weight, mask=term < 3)


def _launch(
    head: Head,
    labels: Labels,
    assignment: Assignment,
    terms: Terms,
    outputs: tuple[Tensor | None, ...],
    upstream_stride: int,
) -> None:
    box_logits, box_strides = in_place(head.box_logits)
    class_logits, class_strides = in_place(head.class_logits)
    _, classes, anchors = class_logits.shape
    tensors, numbers = zip(
        *(split_scalar(value, box_logits) for value in (terms.lambda_dist, terms.eps_shape)), strict=True
    )
    terms_kernel(
        device_index(head),
        anchor_grid(head),
        WARPS,
        (box_logits, class_logits, labels.category, labels.box, *assignment, terms.class_weights, *tensors, *outputs),
        (*box_strides, *class_strides, anchors, *head.image_size, classes, *numbers, upstream_stride, *terms.gains),
        (terms.kind, terms.diagonal, head.strides, *bin_constants(head), ANCHOR_BLOCK),
    )


def losses(head: Head, labels: Labels, assignment: Assignment, terms: Terms, backend: str) -> tuple[Tensor, Tensor]:
    """The three losses, and their divisor."""
    blocks_an_image, images, _ = anchor_grid(head)
    blocks = blocks_an_image * images
    partials, values, divisor = (assignment.weight.new_empty(shape) for shape in ((blocks, 4), (3,), ()))
    _launch(head, labels, assignment, terms, (partials, None, None, None, None), 0)
    total_kernel(device_index(head), (1, 1, 1), 8, (partials, values, divisor), (blocks, *terms.gains), (512,))
    return values, divisor


def gradients(
    head: Head, labels: Labels, assignment: Assignment, terms: Terms, backend: str, divisor: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    grad_boxes, grad_classes = (
        torch.empty_like(logits, memory_format=torch.contiguous_format)
        for logits in (head.box_logits, head.class_logits)
    )
    written = writable(grad_boxes), writable(grad_classes)
    _launch(head, labels, assignment, terms, (None, upstream, divisor, *written), upstream.stride(0))
    write_back(grad_boxes, written[0])
    write_back(grad_classes, written[1])
    return grad_boxes, grad_classes
