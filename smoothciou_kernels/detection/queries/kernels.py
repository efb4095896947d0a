"""All three matching costs in one Triton kernel. It follows `matching_costs` in matcher.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.backends import reference
from ...core.backends.layout import readable
from ...core.backends.triton.geometry import pair_loss
from ...core.backends.triton.launcher import kernel, scalars
from ..dense.triton.kinds import device_function, kernel_numbers
from .families import Family
from .matcher import Costs
from .objects import Objects

__all__ = ["costs_of", "device_function"]
BLOCK, MAX_COORDINATE, INFINITY = tl.constexpr(64), tl.constexpr(reference.MAX_COORDINATE), tl.constexpr(float("inf"))


@triton.jit
def load_box(at: tl.tensor) -> tl.tuple:
    box = ()
    for place in tl.static_range(4):
        box = box + (tl.load(at + place).to(tl.float32),)  # type: ignore[assignment]  # noqa: RUF005
    return box


@triton.jit
def placed(box: tl.tuple, scales: tl.tensor, image: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """As `Overlap.placed`: corners in the box's own precision, or cxcywh in pixels."""
    found = ()
    for place in tl.static_range(4):
        if scales is None:
            value = (box[place % 2] + (place // 2 - 0.5) * box[2 + place % 2]).to(DTYPE).to(tl.float32)
        else:
            value = box[place] * tl.load(scales + 4 * image + place)
        found = found + (value + tl.zeros((BLOCK,), tl.float32),)  # type: ignore[assignment]  # noqa: RUF005
    return found


@kernel()
def cost_kernel(
    scores: tl.tensor,
    boxes: tl.tensor,
    classes: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    spans: tl.tensor,
    costs: tl.tensor,
    numbers: tl.tuple,
    settings: tl.tuple,
    layers: tl.int32,
    images: tl.int32,
    queries: tl.int32,
    columns: tl.int32,
    class_count: tl.int32,
    flags_boxes: tl.int32,
    flags_costs: tl.int32,
    FOCAL: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    """A program takes some queries of one image in one layer."""
    class_weight, l1_weight, box_weight, nan_cost, alpha, gamma = scalars(numbers, tl.float32)
    place, block = tl.program_id(0) // tl.cdiv(queries, BLOCK), tl.program_id(0) % tl.cdiv(queries, BLOCK)
    query, image = block * BLOCK + tl.arange(0, BLOCK), place % images
    row = place.to(tl.int64) * queries + tl.minimum(query, queries - 1)
    box = load_box(boxes + 4 * row)
    pred = placed(box, scales, image, boxes.dtype.element_ty)
    is_faulty = ((box[0] != box[0]) | (box[1] != box[1]) | (box[2] != box[2]) | (box[3] != box[3])) & (flags_boxes > 0)
    index = tl.load(spans + images + image)
    end = index + tl.load(spans + image)
    while index < end:
        category, target = tl.load(classes + index), load_box(targets + 4 * index)
        is_sound, l1 = (category >= 0) & (category < class_count) & (target[2] >= 0) & (target[3] >= 0), 0.0
        for side in tl.static_range(4):
            is_sound &= tl.abs(target[side]) <= MAX_COORDINATE
            l1 += tl.abs(box[side] - target[side])
        score = tl.load(scores + row * columns + tl.minimum(tl.maximum(category, 0), columns - 1)).to(tl.float32)
        if FOCAL:  # rounded as the logits are
            score = tl.sigmoid(score).to(scores.dtype.element_ty).to(tl.float32)
            rest = (1 - score).to(scores.dtype.element_ty).to(tl.float32)
            log_score, log_rest = tl.log(score + 1e-8), tl.log(rest + 1e-8)
            score = alpha * tl.exp(gamma * log_rest) * log_score - (1 - alpha) * tl.exp(gamma * log_score) * log_rest
        pair = placed(target, scales, image, targets.dtype.element_ty)
        given = scalars(settings, tl.float32)
        overlap = pair_loss(pred, pair, given, 1.0, FORMULA, "xyxy" if scales is None else "cxcywh", True)[0]
        cost = l1_weight * l1 - box_weight * overlap - class_weight * score
        is_faulty |= ~is_sound | ((cost != cost) & (flags_costs > 0))
        at = costs + (index * layers + place // images) * queries + query
        tl.store(at, tl.where(tl.abs(cost) < INFINITY, cost, nan_cost), query < queries)
        index += 1
    tl.store(spans + 2 * images + tl.zeros_like(query), 1, is_faulty)


def costs_of(scores: Tensor, boxes: Tensor, objects: Objects, costs: Costs, function: Any, family: Family) -> Tensor:
    """`scores` are logits for the focal cost, and otherwise probabilities."""
    (layers, images, queries, columns), (term, scales, _) = scores.shape, costs.overlap
    table = boxes.new_empty(len(objects.boxes), layers, queries, dtype=torch.float32)
    tensors = *map(readable, (scores, boxes, objects.classes, objects.boxes, scales)), objects.spans, table
    tuples = [*map(float, (*costs[:3], family.nan_cost, *(costs.focal or (0, 0))))], kernel_numbers(term, boxes)
    flags = int(not family.allows_nan_boxes), int(not family.allows_nan_costs)
    sizes, constants = (layers, images, queries, columns, objects.class_count), (costs.focal is not None, function)
    blocks = layers * images * -(-queries // BLOCK.value)
    cost_kernel.launch(boxes.device.index or 0, blocks, 2, tensors, tuples, (*sizes, *flags), constants)
    return table
