"""The mask loss in four launches, and its gradients in three more. Every value has one writer, so nothing is atomic.

`crop_kernel` walks over each object's crop, with all its positives in one product. On the way it sums their
coefficients' gradients in parts, which `spread_kernel` adds up in backward. `tile_kernel` gives the prototypes'.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.backends import gpu
from ....core.backends.triton.launcher import kernel
from ..triton.geometry import load_floats
from ..triton.layout import allocator, launch
from ..triton.means import applier, backward_arguments, cross_entropy, means_of, save
from ..types import Head, Labels
from . import Masks
from .crops import TILE_ROWS, area_of, crop_arguments, load_truth, mixes_at, pixels_of, product, tile_at
from .groups import FIELDS, four_of, group_kernel, list_kernel, object_of, positives_of

POSITIVES_AT_ONCE = tl.constexpr(16)


@triton.jit
def next_anchors(positives: tl.tensor, done: tl.tensor, count: tl.tensor) -> tl.tensor:
    turn = done + tl.arange(0, POSITIVES_AT_ONCE)
    return tl.load(positives + turn, mask=turn < count, other=-1)


@triton.jit
def source_of(pixel: tl.tensor, pixels: tl.tensor, source_pixels: tl.tensor) -> tl.tensor:
    """Where a column or row of the true masks lies among the prototypes', as in bilinear resizing."""
    scale = tl.div_rn(source_pixels.to(tl.float32), pixels.to(tl.float32))
    return tl.minimum(tl.maximum(scale * (pixel + 0.5) - 0.5, 0.0), source_pixels - 1.0)


@triton.jit
def load_tile(
    prototypes: tl.tensor,
    image: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    live: tl.tensor,
    sizes: tl.tuple,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RESIZES: tl.constexpr,
) -> tl.tensor:
    """The prototypes at these pixels of the true masks."""
    mask_height, mask_width, height, width = sizes
    if RESIZES:
        across, down = source_of(x, mask_width, width), source_of(y, mask_height, height)
        tile = tl.zeros((CHANNELS, x.shape[0]), tl.float32)
        for corner in range(4):
            column, row = across.to(tl.int32) + corner % 2, down.to(tl.int32) + corner // 2
            weight = (1 - tl.abs(across - column)) * (1 - tl.abs(down - row))
            used, pixel = live & (weight > 0), row * width + column
            at = tile_at(prototypes, image, height * width, pixel, used, PROTOTYPES, CHANNELS, CHANNELS_LAST)
            tile += load_floats(*at) * weight[None, :]
    else:
        at = tile_at(prototypes, image, height * width, y * width + x, live, PROTOTYPES, CHANNELS, CHANNELS_LAST)
        tile = load_floats(*at)
    return tile


@kernel(aligned=("prototypes",), registers=255)
def crop_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    positives: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    parts: tl.tensor,
    anchors: tl.int32,
    splits: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    source_height: tl.int32,
    source_width: tl.int32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RESIZES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A crop's programs take its tiles in turn."""
    row, split = table + FIELDS * (tl.program_id(0) // splits), tl.program_id(0) % splits
    start, count, sharing, first_part = positives_of(row)
    loss = 0.0
    if split < sharing:
        crop, sizes = four_of(row), (mask_height, mask_width, source_height, source_width)
        image, plane, mark, pixel_weight = object_of(row)
        losses, done = tl.zeros((POSITIVES_AT_ONCE, PIXELS), tl.float32), 0
        while done < count:
            anchor = next_anchors(positives + image * anchors + start, done, count)
            mixes = load_floats(*mixes_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS))
            gradient, first = tl.zeros_like(mixes), split * PIXELS
            while first < area_of(crop):
                x, y, inside = pixels_of(crop, first, PIXELS)
                tile = load_tile(prototypes, image, x, y, inside, sizes, PROTOTYPES, CHANNELS, CHANNELS_LAST, RESIZES)
                wanted = load_truth(truth + plane * mask_height * mask_width + (y * mask_width + x), inside, mark)
                logit, counted = product(mixes, tile), (anchor[:, None] >= 0) & inside[None, :]
                losses += tl.where(counted, cross_entropy(logit, wanted[None, :]), 0.0)
                gradient += product(tl.sigmoid(logit) - wanted[None, :], tl.trans(tile))
                first += sharing * PIXELS
            part = image * anchors + first_part + (done + tl.arange(0, POSITIVES_AT_ONCE)) * sharing + split
            at = part[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
            tl.store(parts + at, gradient, mask=anchor[:, None] >= 0)
            done += POSITIVES_AT_ONCE
        loss = tl.sum(losses) * pixel_weight
    tl.store(partials + 2 * tl.program_id(0), loss)
    tl.store(partials + 2 * tl.program_id(0) + 1, tl.where(split == 0, count, 0))


@kernel()
def spread_kernel(
    positives: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_coefficients: tl.tensor,
    anchors: tl.int32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program for each label adds up its positives' parts."""
    row, done = table + FIELDS * tl.program_id(0), 0
    start, count, sharing, first_part = positives_of(row)
    image, _, _, pixel_weight = object_of(row)
    while done < count:
        anchor = next_anchors(positives + image * anchors + start, done, count)
        part = image * anchors + first_part + (done + tl.arange(0, POSITIVES_AT_ONCE)) * sharing
        at, real = mixes_at(grad_coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS)
        gradient, split = tl.zeros(real.shape, tl.float32), 0
        while split < sharing:
            gradient += load_floats(parts + (part[:, None] + split) * CHANNELS + tl.arange(0, CHANNELS)[None, :], real)
            split += 1
        tl.store(at, gradient * (tl.load(upstream) * tl.load(factors) * pixel_weight), mask=real)
        done += POSITIVES_AT_ONCE


@triton.jit
def reached_by(first: tl.tensor, end: tl.tensor, pixels: tl.tensor, source_pixels: tl.tensor) -> tl.tuple:
    """At least the columns or rows of the true masks that are resized from these of the prototypes."""
    scale = pixels.to(tl.float32) / source_pixels.to(tl.float32)
    return ((first - 0.5) * scale).to(tl.int32) - 1, ((end + 0.5) * scale).to(tl.int32) + 1


@kernel(aligned=("prototypes", "grad_prototypes"), registers=255)
def tile_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    positives: tl.tensor,
    table: tl.tensor,
    summary: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_prototypes: tl.tensor,
    anchors: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    source_height: tl.int32,
    source_width: tl.int32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RESIZES: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of the prototypes' gradient: the sum over the objects that touch it, in the labels' order."""
    across, down = tl.cdiv(source_width, COLUMNS), tl.cdiv(source_height, TILE_ROWS)
    image, sizes = tl.program_id(0) // (across * down), (mask_height, mask_width, source_height, source_width)
    left, top = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across % down * TILE_ROWS
    own_x = left + tl.arange(0, TILE_ROWS * COLUMNS) % COLUMNS
    own_y = top + tl.arange(0, TILE_ROWS * COLUMNS) // COLUMNS
    right, bottom = left + COLUMNS, top + TILE_ROWS
    if RESIZES:
        left, right = reached_by(left, right, mask_width, source_width)
        top, bottom = reached_by(top, bottom, mask_height, source_height)
    gradient, index = tl.zeros((CHANNELS, TILE_ROWS * COLUMNS), tl.float32), tl.load(summary + 3 * image + 3)
    end = index + tl.load(summary + 3 * image + 4)
    while index < end:
        near = tl.minimum(index + tl.arange(0, 32), end - 1)
        x1, y1, x2, y2 = four_of(table + FIELDS * near)
        touches = (x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top)
        turn = tl.min(tl.where(touches, near, end))
        while turn < end:
            row, done = table + FIELDS * turn, 0
            crop = four_of(row)
            owner, plane, mark, pixel_weight = object_of(row)
            start, count, _, _ = positives_of(row)
            crop = (
                tl.maximum(crop[0], left),
                tl.maximum(crop[1], top),
                tl.minimum(crop[2], right),
                tl.minimum(crop[3], bottom),
            )
            while done < count:
                anchor, first = next_anchors(positives + owner * anchors + start, done, count), 0
                mixes = load_floats(*mixes_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS))
                misses = tl.zeros((POSITIVES_AT_ONCE, TILE_ROWS * COLUMNS), tl.float32)
                while first < (area_of(crop) if RESIZES else 1):
                    if RESIZES:
                        x, y, inside = pixels_of(crop, first, PIXELS)
                    else:
                        x, y = own_x, own_y
                        inside = (x >= crop[0]) & (x < crop[2]) & (y >= crop[1]) & (y < crop[3])
                    tile = load_tile(
                        prototypes, image, x, y, inside, sizes, PROTOTYPES, CHANNELS, CHANNELS_LAST, RESIZES
                    )
                    wanted = load_truth(truth + plane * mask_height * mask_width + (y * mask_width + x), inside, mark)
                    miss = (tl.sigmoid(product(mixes, tile)) - wanted[None, :]) * pixel_weight
                    miss = tl.where((anchor[:, None] >= 0) & inside[None, :], miss, 0.0)
                    if RESIZES:  # each pixel's miss goes back to the four that it was resized from
                        dx = source_of(x, mask_width, source_width)[:, None] - own_x[None, :]
                        dy = source_of(y, mask_height, source_height)[:, None] - own_y[None, :]
                        misses += product(miss, tl.maximum(1 - tl.abs(dx), 0.0) * tl.maximum(1 - tl.abs(dy), 0.0))
                    else:
                        misses = miss
                    first += PIXELS
                gradient += product(tl.trans(mixes), misses)
                done += POSITIVES_AT_ONCE
            turn = tl.min(tl.where(touches & (near > turn), near, end))
        index += 32
    there, pixels = (own_x < source_width) & (own_y < source_height), source_height * source_width
    at, real = tile_at(
        grad_prototypes, image, pixels, own_y * source_width + own_x, there, PROTOTYPES, CHANNELS, CHANNELS_LAST
    )
    tl.store(at, gradient * (tl.load(upstream) * tl.load(factors)), mask=real)


class _MaskLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        coefficients, prototypes, masks, labels, anchor_labels, (height, width), gain = inputs
        empty, (images, anchors), objects = allocator(masks.truth), anchor_labels.shape, labels.box.shape[0]
        numbers = crop_arguments(masks, objects)
        numbers |= {
            "gpu": gpu.index_of(prototypes.device) or 0,
            "programs": objects * numbers["splits"],
            "terms": 1,
            "images": images,
            "anchors": anchors,
        }
        tensors = {
            "coefficients": coefficients,
            "prototypes": prototypes,
            "truth": masks.truth,
            "positives": empty((images * anchors,), (1,), torch.int32),
            "parts": empty((images * anchors * numbers["CHANNELS"],), (1,), torch.float32),
            "table": empty((objects * FIELDS.value,), (1,), torch.int32),
            "summary": empty((3 * images + 3,), (1,), torch.int32),
        }
        arguments = {
            "label_images": labels.image,
            "boxes": labels.box,
            "anchor_labels": anchor_labels,
            **tensors,
            **numbers,
        }
        arguments |= {"listed": empty((2 * images * anchors,), (1,), torch.int32), "height": height, "width": width}
        launch(list_kernel, arguments, images + 1)
        if objects:
            launch(group_kernel, arguments, objects, warps=1)
        loss = means_of(crop_kernel, tensors, numbers, prototypes, gain)
        save(ctx, tensors, numbers)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments, grad_prototypes = backward_arguments(ctx, upstream), None
        arguments["grad_coefficients"] = torch.zeros_like(arguments["coefficients"])
        if arguments["objects"]:
            launch(spread_kernel, arguments, arguments["objects"])
        if ctx.needs_input_grad[1]:
            if arguments["CHANNELS_LAST"]:  # a hook on saved tensors, as in offloading, may have changed the layout
                arguments["prototypes"] = arguments["prototypes"].contiguous(memory_format=torch.channels_last)
            arguments["grad_prototypes"] = grad_prototypes = torch.empty_like(arguments["prototypes"])
            images, _, height, width = grad_prototypes.shape
            tiles = -(-height // TILE_ROWS.value) * -(-width // arguments["COLUMNS"])
            launch(tile_kernel, arguments, images * tiles, arguments["warps"])
        return arguments["grad_coefficients"], grad_prototypes, *[None] * 5


_apply = applier(_MaskLoss)


def mask_loss(head: Head, labels: Labels, anchor_labels: Tensor, masks: Masks, gain: float) -> Tensor:
    return _apply(masks.coefficients, masks.prototypes, masks, labels, anchor_labels, head.image_size, gain)
