"""Device functions from the head's outputs and the labels to boxes, as in ../geometry.py."""

import triton
import triton.language as tl

from ....core.backends.triton.geometry import load_box
from . import oriented


@triton.jit
def anchors_of_program(anchors: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's image, and its block of that image's anchors."""
    blocks = tl.cdiv(anchors, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def level_of(height: tl.tensor, width: tl.tensor, STRIDES: tl.constexpr, LEVEL: tl.constexpr) -> tl.tuple:
    """Its rows and columns, its stride, and the stride's inverse."""
    STRIDE: tl.constexpr = list(STRIDES)[LEVEL]  # Triton 3.3 cannot index a constant tuple
    return tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE), 1.0 * STRIDE, 1.0 / STRIDE


@triton.jit
def anchor_points(anchor: tl.tensor, height: tl.tensor, width: tl.tensor, STRIDES: tl.constexpr) -> tl.tuple:
    """Each anchor's x and y in cells, its stride, and the stride's inverse."""
    cell, columns = anchor, tl.full(anchor.shape, 1, tl.int32)
    stride, per_stride = tl.zeros(anchor.shape, tl.float32), tl.zeros(anchor.shape, tl.float32)
    start = 0
    for level in tl.static_range(len(STRIDES)):
        level_rows, level_columns, level_stride, level_inverse = level_of(height, width, STRIDES, level)
        reached = anchor >= start
        cell, columns = tl.where(reached, anchor - start, cell), tl.where(reached, level_columns, columns)
        stride, per_stride = tl.where(reached, level_stride, stride), tl.where(reached, level_inverse, per_stride)
        start += level_rows * level_columns
    return (cell % columns).to(tl.float32) + 0.5, (cell // columns).to(tl.float32) + 0.5, stride, per_stride


@triton.jit
def load_floats(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=live, other=0).to(tl.float32)


@triton.jit
def label_corners(boxes: tl.tensor, label: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """xyxy in pixels. Compile without fused multiply-adds, to round as Ultralytics does."""
    x, y, w, h = load_box(boxes, label, label >= 0)
    x, y, w, h = x * width, y * height, w * width, h * height
    return x - 0.5 * w, y - 0.5 * h, x + 0.5 * w, y + 0.5 * h


@triton.jit
def label_box(
    boxes: tl.tensor, label: tl.tensor, height: tl.tensor, width: tl.tensor, ORIENTED: tl.constexpr
) -> tl.tuple:
    """In pixels: xyxy, or cxcywh_rad."""
    if ORIENTED:
        x, y, w, h, angle = load_box(boxes, label, label >= 0, True)
        box = x * width, y * height, w * width, h * height, angle
    else:
        box = label_corners(boxes, label, height, width)
    return box


@triton.jit
def decode_side(
    logits: tl.tensor,
    channel_stride: tl.tensor,
    live: tl.tensor,
    side: tl.tensor,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """The expected bin and the (bins, anchors) log-probabilities. `logits` points at each anchor's first channel."""
    if BINS == 1:
        distance = tl.load(logits + side * channel_stride, mask=live, other=0.0).to(tl.float32)
        log_p = distance[None, :]
    else:
        bins = tl.arange(0, PADDED)[:, None]
        tile = tl.load(logits[None, :] + (side * BINS + bins) * channel_stride, live[None, :] & (bins < BINS), 0.0)
        tile = tl.where(bins < BINS, tile.to(tl.float32), float("-inf"))
        tile -= tl.max(tile, 0)[None, :]
        mass = tl.exp(tile)
        total = tl.sum(mass, 0)
        distance, log_p = tl.sum(mass * bins, 0) / total, tile - tl.log(total)[None, :]
    return distance, log_p


@triton.jit
def decode(
    logits: tl.tensor, channel_stride: tl.tensor, live: tl.tensor, BINS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tuple:
    """The distances to the left, top, right and bottom, in cells."""
    return (
        decode_side(logits, channel_stride, live, 0, BINS, PADDED)[0],
        decode_side(logits, channel_stride, live, 1, BINS, PADDED)[0],
        decode_side(logits, channel_stride, live, 2, BINS, PADDED)[0],
        decode_side(logits, channel_stride, live, 3, BINS, PADDED)[0],
    )


@triton.jit
def predicted_box(
    x: tl.tensor, y: tl.tensor, stride: tl.tensor, reach: tl.tuple, angles: tl.tensor, slot: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """In pixels: xyxy, or if there are `angles` cxcywh_rad."""
    if angles is not None:
        box = oriented.boxes_around(x, y, stride, reach, load_floats(angles + slot, live))
    else:
        box = (x - reach[0]) * stride, (y - reach[1]) * stride, (x + reach[2]) * stride, (y + reach[3]) * stride
    return box
