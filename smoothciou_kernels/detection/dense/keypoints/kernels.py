"""The keypoint losses in two launches, and their gradients in one, as in reference.py."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.backends import gpu
from ....core.backends.layout import readable
from ....core.backends.triton.launcher import kernel
from .. import keypoints as pose
from ..triton.geometry import anchor_points, anchors_of_program, label_corners, load_floats
from ..triton.layout import ANCHOR_BLOCK, launch
from ..triton.means import applier, backward_arguments, cross_entropy, means_of, save
from ..types import Head, Labels
from . import Flow, Keypoints

KEYPOINT_EPS, LARGEST_ERROR = tl.constexpr(pose.KEYPOINT_EPS), tl.constexpr(pose.LARGEST_ERROR)
LARGEST_FLOAT, LOG_2 = tl.constexpr(torch.finfo(torch.float32).max), tl.constexpr(math.log(2))

# About half of the flow's rows are spare, and YOLO26's flow keeps 12 kB for each. Above this many, it is worth one wait
# for the GPU to leave the spare ones out.
MOST_PADDED_ROWS = 2**15


def keypoint_layout(keypoints: Keypoints) -> dict[str, Any]:
    columns, true_columns = keypoints.columns
    return {
        "keypoint_count": keypoints.sigmas.shape[0],
        "keypoint_scale": keypoints.scale,
        "keypoint_shift": keypoints.shift,
        "COLUMNS": columns,
        "TRUE_COLUMNS": true_columns,
    }


@triton.jit
def visibility_of(true_point: tl.tensor, live: tl.tensor, TRUE_COLUMNS: tl.constexpr) -> tl.tensor:
    return load_floats(true_point + 2, live) if TRUE_COLUMNS == 3 else live.to(tl.float32)


@triton.jit
def offset_of(
    output: tl.tensor, true_point: tl.tensor, live: tl.tensor, origin: tl.tensor, scale: tl.tensor, cells: tl.tensor
) -> tl.tensor:
    """From the true keypoint to the predicted one along one axis, in cells. The image has `cells` along it."""
    return (load_floats(output, live) * scale + origin) - load_floats(true_point, live) * cells


@triton.jit
def similarity(dx: tl.tensor, dy: tl.tensor, sigma: tl.tensor, area: tl.tensor) -> tl.tuple:
    """From 0 to 1, and the variance that it was computed with."""
    variance = (2 * sigma) * (2 * sigma) * (area + KEYPOINT_EPS)
    return tl.exp((dx * dx + dy * dy) / (-2 * variance)), variance


@triton.jit
def flow_error(offset: tl.tensor, spread_logit: tl.tensor, least_spread: tl.tensor) -> tl.tuple:
    """Along one axis: the error in spreads, the same within its limits, and the spread."""
    spread = tl.maximum(tl.sigmoid(spread_logit), least_spread, propagate_nan=tl.PropagateNan.ALL)
    error = offset / (spread + KEYPOINT_EPS)
    return error, tl.minimum(tl.maximum(error, -LARGEST_ERROR), LARGEST_ERROR), spread


@triton.jit
def flow_gradients(axis: tl.tuple, from_flow: tl.tensor, scale: tl.tensor, least_spread: tl.tensor) -> tl.tuple:
    """Along one axis, those of the offset and of the spread's logit."""
    error, limited, spread = axis
    grad_error = from_flow + tl.where(error > 0, scale, tl.where(error < 0, -scale, 0.0))
    grad_offset = tl.where(error == limited, grad_error / (spread + KEYPOINT_EPS), 0.0)
    return grad_offset, tl.where(spread > least_spread, (2 * scale - grad_offset * error * spread) * (1 - spread), 0.0)


@kernel(fuse_multiply_add=False)
def keypoint_kernel(
    keypoints: tl.tensor,
    true_keypoints: tl.tensor,
    sigmas: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    spreads: tl.tensor,
    keypoint_weights: tl.tensor,
    ranks: tl.tensor,
    errors: tl.tensor,
    error_weights: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_errors: tl.tensor,
    grad_keypoints: tl.tensor,
    grad_spreads: tl.tensor,
    objects: tl.int32,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    keypoint_count: tl.int32,
    most_positives: tl.int32,
    keypoint_scale: tl.float32,
    keypoint_shift: tl.float32,
    least_spread: tl.float32,
    COLUMNS: tl.constexpr,
    TRUE_COLUMNS: tl.constexpr,
    STRIDES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `upstream` it writes a block's sums, and the rows that a flow takes. With it, the gradients.

    A positive's rows in `errors` follow from `ranks`, which counts the positives up to each anchor.
    """
    image, anchor = anchors_of_program(anchors, BLOCK)
    inside, slot = anchor < anchors, image * anchors + anchor
    label = tl.load(anchor_labels + slot, mask=inside, other=-1)
    positive = (label >= 0) & (label < objects)
    x, y, _, per_stride = anchor_points(anchor, height, width, STRIDES)
    x1, y1, x2, y2 = label_corners(boxes, tl.where(positive, label, -1), height, width)
    area = ((x2 - x1) * per_stride) * ((y2 - y1) * per_stride)
    true_points = true_keypoints + label.to(tl.int64) * keypoint_count * TRUE_COLUMNS
    misses = tl.zeros((BLOCK,), tl.float32)
    visible_count, seen, residuals, counted_rows, point = misses, misses, misses, misses, 0
    while point < keypoint_count:
        visible_count += (visibility_of(true_points + point * TRUE_COLUMNS, positive, TRUE_COLUMNS) != 0).to(tl.float32)
        point += 1

    point = 0
    while point < keypoint_count:
        at = (image * keypoint_count + point) * COLUMNS * anchors + anchor
        true_point = true_points + point * TRUE_COLUMNS
        visible = (visibility_of(true_point, positive, TRUE_COLUMNS) != 0).to(tl.float32)
        output, across, down = keypoints + at, width * per_stride, height * per_stride
        dx = offset_of(output, true_point, positive, x + keypoint_shift, keypoint_scale, across)
        dy = offset_of(output + anchors, true_point + 1, positive, y + keypoint_shift, keypoint_scale, down)
        closeness, variance = similarity(dx, dy, tl.load(sigmas + point), area)
        share = visible / (visible_count + KEYPOINT_EPS)
        if upstream is None:
            misses += tl.where(positive, (1 - closeness) * share, 0.0)
        else:
            pull = tl.load(upstream) * tl.load(factors) * share * closeness / variance
            grad_x, grad_y = pull * dx, pull * dy
        if COLUMNS == 3:
            logit = load_floats(output + 2 * anchors, positive)
            if upstream is None:
                seen += tl.where(positive, cross_entropy(logit, visible), 0.0)
            else:
                grad_logit = tl.load(upstream + 1) * tl.load(factors + 1) * (tl.sigmoid(logit) - visible)
                tl.store(grad_keypoints + at + 2 * anchors, tl.where(positive, grad_logit, 0.0), mask=inside)
        if spreads is not None:
            spread_at = (image * keypoint_count + point) * 2 * anchors + anchor
            rank = tl.load(ranks + slot, positive, 0)
            along_x = flow_error(dx, load_floats(spreads + spread_at, positive), least_spread)
            along_y = flow_error(dy, load_floats(spreads + spread_at + anchors, positive), least_spread)
            finite = (tl.abs(along_x[0]) <= LARGEST_FLOAT) & (tl.abs(along_y[0]) <= LARGEST_FLOAT)
            counted, row = (visible > 0) & finite & (rank <= most_positives), (rank - 1) * keypoint_count + point
            weight = tl.load(keypoint_weights + point)
            if upstream is None:
                tl.store(errors + 2 * row, along_x[1], mask=counted)
                tl.store(errors + 2 * row + 1, along_y[1], mask=counted)
                tl.store(error_weights + row, weight, mask=counted)
                logs = 2 * (tl.log(along_x[2]) + tl.log(along_y[2]) + LOG_2)
                residuals += tl.where(counted, weight * (logs + (tl.abs(along_x[1]) + tl.abs(along_y[1]))), 0.0)
                residuals = tl.where(positive & (rank > most_positives), float("nan"), residuals)
                counted_rows += counted.to(tl.float32)
            else:
                scale = tl.load(upstream + 2) * tl.load(factors + 2) * weight
                in_x = flow_gradients(along_x, load_floats(grad_errors + 2 * row, counted), scale, least_spread)
                in_y = flow_gradients(along_y, load_floats(grad_errors + 2 * row + 1, counted), scale, least_spread)
                grad_x, grad_y = grad_x + tl.where(counted, in_x[0], 0.0), grad_y + tl.where(counted, in_y[0], 0.0)
                tl.store(grad_spreads + spread_at, tl.where(counted, in_x[1], 0.0), mask=inside)
                tl.store(grad_spreads + spread_at + anchors, tl.where(counted, in_y[1], 0.0), mask=inside)
        if upstream is not None:
            tl.store(grad_keypoints + at, tl.where(positive, grad_x * keypoint_scale, 0.0), mask=inside)
            tl.store(grad_keypoints + at + anchors, tl.where(positive, grad_y * keypoint_scale, 0.0), mask=inside)
        point += 1

    if upstream is None:
        ones = positive.to(tl.float32)
        sums = (misses, seen, residuals, ones, ones, ones * keypoint_count, counted_rows, ones)  # the fourth is spare
        for column in tl.static_range(8):
            tl.store(partials + 8 * tl.program_id(0).to(tl.int64) + column, tl.sum(sums[column]))


class _KeypointLosses(torch.autograd.Function):
    """With a flow it also returns the flow's rows, their weights, and 1 / their count. A spare row is all 0."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        predicted, spreads, keypoints, flow, head, boxes, anchor_labels, gains = inputs
        (images, anchors), objects, count = anchor_labels.shape, boxes.shape[0], keypoints.sigmas.shape[0]
        most_positives = min(objects * flow.positives_per_object, images * anchors) if flow else 0
        tensors = {
            "keypoints": predicted,
            "true_keypoints": keypoints.truth,
            "sigmas": keypoints.sigmas,
            "boxes": boxes,
            "anchor_labels": anchor_labels,
            "spreads": spreads,
            "keypoint_weights": flow and flow.weights,
            "ranks": flow and (anchor_labels >= 0).flatten().cumsum(0),
        }
        numbers = {
            **keypoint_layout(keypoints),
            **dict.fromkeys(("errors", "error_weights", "grad_errors", "grad_keypoints", "grad_spreads")),
            "gpu": gpu.index_of(boxes.device) or 0,
            "programs": images * -(-anchors // ANCHOR_BLOCK),
            "terms": 3 if flow else 2,
            "objects": objects,
            "anchors": anchors,
            "height": head.image_size[0],
            "width": head.image_size[1],
            "most_positives": most_positives,
            "least_spread": torch.finfo(spreads.dtype if flow and spreads.element_size() == 2 else torch.float32).tiny,
            "STRIDES": head.strides,
            "BLOCK": ANCHOR_BLOCK,
        }
        rows = {}
        if flow:
            rows["errors"] = boxes.new_zeros(most_positives * count, 2)
            rows["error_weights"] = boxes.new_zeros(most_positives * count)
        losses = means_of(keypoint_kernel, tensors, numbers | rows, boxes, *gains[:2])
        save(ctx, tensors, numbers)
        if not flow:
            return losses
        ctx.mark_non_differentiable(rows["error_weights"], per_row := tensors["factors"][2])
        ctx.set_materialize_grads(False)
        return losses, *rows.values(), per_row

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, grad_errors: Any = None, *_: None) -> tuple[Tensor | None, ...]:
        arguments = backward_arguments(ctx, upstream)
        arguments["grad_keypoints"] = torch.empty_like(arguments["keypoints"])
        if arguments["spreads"] is not None:
            arguments["grad_spreads"] = torch.empty_like(arguments["spreads"])
            if grad_errors is None:  # the flow does not depend on its rows
                grad_errors = upstream.new_zeros(arguments["most_positives"] * arguments["keypoint_count"], 2)
            arguments["grad_errors"] = readable(grad_errors)
        launch(keypoint_kernel, arguments, arguments["programs"])
        return arguments["grad_keypoints"], arguments["grad_spreads"], *[None] * 6


_apply = applier(_KeypointLosses)


def keypoint_losses(
    head: Head, labels: Labels, anchor_labels: Tensor, keypoints: Keypoints, flow: Flow | None, gains: tuple[float, ...]
) -> Tensor:
    if flow is None:
        return _apply(keypoints.predicted, None, keypoints, None, head, labels.box, anchor_labels, gains)
    losses, errors, error_weights, per_row = _apply(
        keypoints.predicted, flow.spreads, keypoints, flow, head, labels.box, anchor_labels, gains
    )
    if errors.shape[0] > MOST_PADDED_ROWS and not gpu.is_capturing(errors.device):
        used = error_weights.nonzero().squeeze(1)
        errors, error_weights = errors.index_select(0, used), error_weights.index_select(0, used)
    first_two, likelihood = losses.split((2, 1))
    log_density = torch.dot(flow.log_prob(errors).float(), error_weights)  # it counts in x and in y
    return torch.cat((first_two, likelihood.addcmul(log_density, per_row, value=-2).clamp(min=0) * gains[2]))
