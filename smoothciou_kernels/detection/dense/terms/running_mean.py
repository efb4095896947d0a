"""Moves Wise-IoU's running mean in two launches, as `BoxTerm.for_batch` does."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .... import kinds
from ....core import box_term
from ....core.backends.triton import formulas
from ....core.backends.triton.launcher import kernel
from ..triton.geometry import anchor_points, anchors_of_program, decode, label_box, predicted_box
from ..triton.layout import launch
from ..triton.means import column_sums
from .box_rule import BoxRule
from .losses import box_loss

MOMENTUM = tl.constexpr(box_term.MOMENTUM)
LEAST_MEAN = tl.constexpr(box_term.LEAST_MEAN)
_IOU, _ = kinds.resolve("iou").bind({})


@kernel(fuse_multiply_add=False, registers=168)
def misses_kernel(
    box_logits: tl.tensor,
    angles: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    weights: tl.tensor,
    contrast: tl.tensor,
    partials: tl.tensor,
    box_image_stride: tl.int64,
    box_channel_stride: tl.int64,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    contrast_below: tl.float32,
    LOW_CONTRAST: tl.constexpr,
    FORMULA: tl.constexpr,
    STRIDES: tl.constexpr,
    ORIENTED: tl.constexpr,
    BINS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block's sum of 1 - IoU, and its count. With `contrast`, only the images on one side of the limit count."""
    image, anchor = anchors_of_program(anchors, BLOCK)
    slot = image * anchors + anchor
    weight = tl.load(weights + slot, mask=anchor < anchors, other=0.0)
    counted = weight > 0
    if contrast is not None:
        low = tl.load(contrast + image + tl.zeros_like(anchor)) < contrast_below
        counted &= low if LOW_CONTRAST else ~low
    x, y, stride, _ = anchor_points(anchor, height, width, STRIDES)
    reach = decode(box_logits + image * box_image_stride + anchor, box_channel_stride, counted, BINS, PADDED)
    target = label_box(boxes, tl.load(anchor_labels + slot, mask=counted, other=-1), height, width, ORIENTED)
    miss = box_loss(predicted_box(x, y, stride, reach, angles, slot, counted), target, counted, weight, (), FORMULA)[0]
    sums = partials + 2 * tl.program_id(0).to(tl.int64)
    tl.store(sums, tl.sum(miss))
    tl.store(sums + 1, tl.sum(counted.to(tl.float32)))


@kernel()
def mean_kernel(partials: tl.tensor, mean: tl.tensor, copy: tl.tensor, blocks: tl.int32, SUMMED: tl.constexpr) -> None:
    before = tl.load(mean)
    total, count = tl.split(column_sums(partials, blocks, 2, SUMMED))
    batch = tl.minimum(tl.maximum(total / count, LEAST_MEAN), 1.0)
    after = tl.where((count > 0) & (total < float("inf")), before + MOMENTUM * (batch - before), before)
    tl.debug_barrier()  # every warp has read the mean
    tl.store(mean, after)
    tl.store(copy, after)


def move(mean: Tensor, rule: BoxRule, layout: dict[str, Any]) -> Tensor:
    """In place. It returns a copy, since another batch may move the mean before this one's backward."""
    first, last = rule.terms[0].kind.has_mean, rule.terms[-1].kind.has_mean
    arguments: dict[str, Any] = layout | {
        "contrast": None if first and last else rule.contrast,
        "contrast_below": rule.contrast_below,
        "partials": mean.new_empty(layout["blocks"], 2),
        "mean": mean,
        "copy": torch.empty_like(mean),
        "LOW_CONTRAST": first,
        "FORMULA": formulas.built_in(_IOU, layout["ORIENTED"]),
    }
    launch(misses_kernel, arguments)
    launch(mean_kernel, arguments, 1, warps=8)
    return arguments["copy"]
