"""The mask loss in three launches, and its gradients in three more.

`group_kernel` lists each object's crop and positive anchors. `crop_kernel` walks over a crop once for each positive,
so a large object is spread over as many programs as it has positives. `tile_kernel` gives the prototypes' gradient.
Every value has one writer, so there are no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import interpolate

from ....core.backends import gpu
from ....core.backends.triton.launcher import kernel
from ..triton.geometry import label_corners
from ..triton.layout import allocator, launch
from ..triton.means import applier, backward_arguments, cross_entropy, means_of, save
from ..types import Head, Labels
from . import Masks
from .crops import (
    SCANNED_AT_ONCE,
    TILE_COLUMNS,
    channels_at,
    image_of,
    labels_before,
    load_floats,
    load_truth,
    next_tile,
    pixel_bound,
    tile_at,
    tile_layout,
)

# A row of `table` holds an object's crop, and then what `details` returns. The rows are sorted by image.
FIELDS = tl.constexpr(10)
PROGRAMS_PER_OBJECT = tl.constexpr(16)  # an object with more positives gives some programs a second one


@triton.jit
def bounds(row: tl.tensor) -> tl.tuple:
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def details(row: tl.tensor) -> tl.tuple:
    """Its image, its plane and mark in `truth`, its start and count in that image's `positives`, a pixel's weight."""
    image, plane, mark, start = bounds(row + 4)
    pixel_weight = tl.load(row + 9).to(tl.float32, bitcast=True)
    return image.to(tl.int64), plane.to(tl.int64), mark, start, tl.load(row + 8), pixel_weight


@triton.jit
def list_positives(anchor_labels: tl.tensor, positives: tl.tensor, anchors: tl.tensor, label: tl.tensor) -> tl.tuple:
    """Writes a label's anchors after those of the earlier labels. Returns where they start, and how many they are."""
    earlier, first = tl.zeros((SCANNED_AT_ONCE,), tl.int32), 0
    while first < anchors:
        anchor = first + tl.arange(0, SCANNED_AT_ONCE)
        its_label = tl.load(anchor_labels + anchor, mask=anchor < anchors, other=-1)
        earlier += ((its_label >= 0) & (its_label < label)).to(tl.int32)
        first += SCANNED_AT_ONCE
    start, count, first = tl.sum(earlier), 0, 0
    while first < anchors:
        anchor = first + tl.arange(0, SCANNED_AT_ONCE)
        own = (tl.load(anchor_labels + anchor, mask=anchor < anchors, other=-1) == label).to(tl.int32)
        tl.store(positives + start + count + tl.cumsum(own, 0) - 1, anchor, mask=own > 0)
        count += tl.sum(own)
        first += SCANNED_AT_ONCE
    return start, count


@kernel(fuse_multiply_add=False)
def group_kernel(
    label_images: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    positives: tl.tensor,
    table: tl.tensor,
    objects: tl.int32,
    images: tl.int32,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    overlap: tl.int32,
) -> None:
    """One program for each label."""
    label = tl.program_id(0)
    image = image_of(tl.load(label_images + label), images)
    earlier, place = labels_before(label_images, objects, images, image, label)
    first = image.to(tl.int64) * anchors
    start, count = list_positives(anchor_labels + first, positives + first, tl.where(image < 0, 0, anchors), label)
    # Edges often fall exactly on pixels, so this rounds at the same steps as Ultralytics.
    x1, y1, x2, y2 = label_corners(boxes, label, height, width)
    x1, x2 = tl.div_rn(x1, width.to(tl.float32)), tl.div_rn(x2, width.to(tl.float32))
    y1, y2 = tl.div_rn(y1, height.to(tl.float32)), tl.div_rn(y2, height.to(tl.float32))
    area = (x2 - x1) * (y2 - y1) * (mask_height * mask_width)
    fields = (
        pixel_bound(x1 * mask_width, mask_width),
        pixel_bound(y1 * mask_height, mask_height),
        pixel_bound(x2 * mask_width, mask_width),
        pixel_bound(y2 * mask_height, mask_height),
        image,
        tl.where(overlap != 0, image, label),
        tl.where(overlap != 0, place + 1, 0),
        start,
        count,
        tl.where(area > 0, 1 / area, 0.0).to(tl.int32, bitcast=True),
    )
    for field in tl.static_range(FIELDS):
        tl.store(table + FIELDS * (earlier + place) + field, fields[field])


@kernel(registers=168)
def crop_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    positives: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_coefficients: tl.tensor,
    anchors: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Without `upstream` it sums a positive's loss over its object's crop. With it, its coefficients' gradient."""
    row, turn = table + FIELDS * (tl.program_id(0) // PROGRAMS_PER_OBJECT), tl.program_id(0) % PROGRAMS_PER_OBJECT
    x1, y1, x2, y2 = bounds(row)
    image, plane, mark, start, count, pixel_weight = details(row)
    pixels = mask_height * mask_width
    losses, done = tl.zeros((1, ROWS * TILE_COLUMNS), tl.float32), 0
    while turn < count:
        anchor = tl.load(positives + image * anchors + start + turn)
        at, real = channels_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS)
        mix, gradients = load_floats(at, real), tl.zeros((CHANNELS, ROWS * TILE_COLUMNS), tl.float32)
        left, top = x1, y1
        while top < y2:
            x, y = tile_at(left, top, ROWS)
            inside, pixel = (x < x2) & (y < y2), y * mask_width + x
            tile = load_floats(channels_at(prototypes, image, pixels, pixel, PROTOTYPES, CHANNELS)[0], real & inside)
            wanted = load_truth(truth + plane * pixels + pixel, inside, mark)
            logit = tl.sum(mix * tile, 0)[None, :]
            if upstream is None:
                losses += tl.where(inside, cross_entropy(logit, wanted), 0.0)
            else:
                gradients += (tl.sigmoid(logit) - wanted) * tile
            left, top = next_tile(left, top, x1, x2, ROWS)
        if upstream is not None:
            scale = tl.load(upstream) * tl.load(factors) * pixel_weight
            at = channels_at(grad_coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS)[0]
            tl.store(at, tl.sum(gradients, 1)[:, None] * scale, mask=real)
        turn += PROGRAMS_PER_OBJECT
        done += 1
    if upstream is None:
        tl.store(partials + 2 * tl.program_id(0), tl.sum(losses) * pixel_weight)
        tl.store(partials + 2 * tl.program_id(0) + 1, done)


@kernel(registers=255)
def tile_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    label_images: tl.tensor,
    positives: tl.tensor,
    table: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_prototypes: tl.tensor,
    objects: tl.int32,
    images: tl.int32,
    anchors: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One tile of the prototypes' gradient: the sum over the objects that touch it, in the labels' order."""
    across, down = tl.cdiv(mask_width, TILE_COLUMNS), tl.cdiv(mask_height, ROWS)
    image = tl.program_id(0) // (across * down)
    left, top = tl.program_id(0) % across * TILE_COLUMNS, tl.program_id(0) // across % down * ROWS
    x, y = tile_at(left, top, ROWS)
    pixels, pixel = mask_height * mask_width, y * mask_width + x
    at, real = channels_at(prototypes, image, pixels, pixel, PROTOTYPES, CHANNELS)
    there = real & (x < mask_width) & (y < mask_height)
    tile, gradient = load_floats(at, there), tl.zeros(there.shape, tl.float32)
    index, own = labels_before(label_images, objects, images, image, objects)
    end = index + own
    while index < end:
        x1, y1, x2, y2 = bounds(table + FIELDS * index)
        if (x1 < left + TILE_COLUMNS) & (x2 > left) & (y1 < top + ROWS) & (y2 > top):
            owner, plane, mark, start, count, pixel_weight = details(table + FIELDS * index)
            inside = (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
            wanted = load_truth(truth + plane * pixels + pixel, inside, mark)
            turn = 0
            while turn < count:
                anchor = tl.load(positives + owner * anchors + start + turn)
                mix = load_floats(channels_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS)[0], real)
                miss = tl.sigmoid(tl.sum(mix * tile, 0)[None, :]) - wanted
                gradient += mix * tl.where(inside, miss * pixel_weight, 0.0)
                turn += 1
        index += 1
    at = channels_at(grad_prototypes, image, pixels, pixel, PROTOTYPES, CHANNELS)[0]
    tl.store(at, gradient * (tl.load(upstream) * tl.load(factors)), mask=there)


class _MaskLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        coefficients, prototypes, truth, labels, anchor_labels, image_size, overlap, gain = inputs
        empty, (images, anchors), objects = allocator(truth), anchor_labels.shape, labels.box.shape[0]
        tensors = {
            "coefficients": coefficients,
            "prototypes": prototypes,
            "truth": truth,
            "label_images": labels.image,
            "positives": empty((images, anchors), (anchors, 1), torch.int32),
            "table": empty((objects * FIELDS.value,), (1,), torch.int32),
        }
        numbers = {
            **tile_layout(prototypes),
            "gpu": gpu.index_of(truth.device) or 0,
            "programs": objects * PROGRAMS_PER_OBJECT.value,
            "terms": 1,
            "objects": objects,
            "images": images,
            "anchors": anchors,
            "height": image_size[0],
            "width": image_size[1],
            "overlap": int(overlap),
            "grad_coefficients": None,
        }
        if objects:
            launch(group_kernel, {**tensors, **numbers, "boxes": labels.box, "anchor_labels": anchor_labels}, objects)
        loss = means_of(crop_kernel, tensors, numbers, truth, gain)
        save(ctx, tensors, numbers)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments, grad_prototypes = backward_arguments(ctx, upstream), None
        arguments["grad_coefficients"] = torch.zeros_like(arguments["coefficients"])
        if arguments["programs"]:
            launch(crop_kernel, arguments, arguments["programs"])
        if ctx.needs_input_grad[1]:
            arguments["grad_prototypes"] = grad_prototypes = torch.empty_like(arguments["prototypes"])
            images, _, height, width = grad_prototypes.shape
            launch(tile_kernel, arguments, images * -(-height // arguments["ROWS"]) * -(-width // TILE_COLUMNS.value))
        return arguments["grad_coefficients"], grad_prototypes, *[None] * 6


_apply = applier(_MaskLoss)


def mask_loss(head: Head, labels: Labels, anchor_labels: Tensor, masks: Masks, gain: float) -> Tensor:
    coefficients, prototypes, truth, overlap = masks
    if prototypes.shape[2:] != truth.shape[1:]:
        prototypes = interpolate(prototypes.float(), truth.shape[1:], mode="bilinear").contiguous()
    return _apply(coefficients, prototypes, truth, labels, anchor_labels, head.image_size, overlap, gain)
