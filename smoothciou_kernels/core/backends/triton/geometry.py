"""From two boxes to the pair that a formula takes, and from its gradients back, named as in csrc/geometry.h.

A bare Python float in a local or in both arms of `tl.where` would be float32, so a constant that float32
cannot hold only ever stands beside a tensor.
"""

import triton
import triton.language as tl

from .. import reference
from .oriented import from_placement, gradients_of_placement, oriented_pair, place

MIN_SCALE = tl.constexpr(reference.MIN_SCALE)
MIN_SIDE_RATIO = tl.constexpr(reference.MIN_SIDE_RATIO)
MIN_SCORED_RATIO = tl.constexpr(reference.MIN_SCORED_RATIO)


@triton.jit
def load_box(rows: tl.tensor, row: tl.tensor, live: tl.tensor, ORIENTED: tl.constexpr = False) -> tl.tuple:
    NUMBERS: tl.constexpr = 5 if ORIENTED else 4
    box = ()
    for column in tl.static_range(NUMBERS):
        box = box + (tl.load(rows + NUMBERS * row.to(tl.int64) + column, live, 0.0),)  # type: ignore[assignment]  # noqa: RUF005
    return box


@triton.jit
def step(x: tl.tensor) -> tl.tensor:
    """The gradient of max(x, 0): a tie gets half."""
    return tl.where(x > 0, 1.0, tl.where(x == 0, 0.5, 0.0)).to(x.dtype)


@triton.jit
def measure(p0: tl.tensor, p1: tl.tensor, t0: tl.tensor, t1: tl.tensor, BOX_FORMAT: tl.constexpr) -> tl.tuple:
    """One axis: both sides, then prediction minus target for the low edge, the high edge and the centre."""
    first, second = p0 - t0, p1 - t1
    if BOX_FORMAT == "xyxy":
        axis = p1 - p0, t1 - t0, first, second, 0.5 * (first + second)
    elif BOX_FORMAT == "cxcywh":
        axis = p1, t1, first - 0.5 * second, first + 0.5 * second, first
    else:
        axis = p1, t1, first, first + second, first + 0.5 * second
    return axis


@triton.jit
def widen(axis: tl.tuple, min_side: tl.tensor) -> tl.tuple:
    side, target_side, low, high, shift = axis
    widened = tl.minimum(side, target_side) < min_side
    side, target_side = tl.maximum(side, min_side), tl.maximum(target_side, min_side)
    half = 0.5 * (side - target_side)
    return side, target_side, tl.where(widened, shift - half, low), tl.where(widened, shift + half, high), shift


@triton.jit
def intersect(target_side: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    overlap = tl.maximum(target_side + tl.minimum(high, 0.0) - tl.maximum(low, 0.0), 0.0)
    hull = target_side + tl.maximum(high, 0.0) - tl.minimum(low, 0.0)
    return overlap, hull


@triton.jit
def fold_edges(low: tl.tensor, high: tl.tensor, d_overlap: tl.tensor, d_hull: tl.tensor, d_edges: tl.tuple) -> tl.tuple:
    """Moves the gradients in overlap, hull and the two edges onto the centre and the two sides."""
    excess = d_hull - d_overlap
    d_high, d_low = d_overlap + excess * step(high) + d_edges[1], excess * step(low) - d_hull + d_edges[0]
    d_growth = 0.5 * (d_high - d_low)
    return d_high + d_low, d_growth, d_overlap + d_hull - d_growth


@triton.jit
def recovery(
    raw: tl.tuple, d_side: tl.tensor, d_target_side: tl.tensor, scale: tl.tensor, min_side: tl.tensor
) -> tl.tuple:
    """Pushes a collapsed or inverted side back out: 1 + shortfall / scale, and the sides' whole gradients."""
    side, target_side = raw[0], raw[1]
    shortfall = tl.maximum(tl.minimum(min_side, tl.maximum(target_side, 0.0)) - side, 0.0)
    gradient = tl.where(shortfall > 0, 1 / (scale + shortfall), 0.0)
    d_side = tl.where(side < min_side, -gradient, d_side)
    d_target_side = tl.where(target_side < min_side, gradient * step(target_side), d_target_side)
    return 1 + shortfall / scale, d_side, d_target_side


@triton.jit
def to_format(d_x: tl.tensor, d_y: tl.tensor, d_w: tl.tensor, d_h: tl.tensor, BOX_FORMAT: tl.constexpr) -> tl.tuple:
    if BOX_FORMAT == "xyxy":
        box = 0.5 * d_x - d_w, 0.5 * d_y - d_h, 0.5 * d_x + d_w, 0.5 * d_y + d_h
    elif BOX_FORMAT == "cxcywh":
        box = d_x, d_y, d_w, d_h
    else:
        box = d_x, d_y, d_w + 0.5 * d_x, d_h + 0.5 * d_y
    return box


@triton.jit
def least_side(target_w: tl.tensor, target_h: tl.tensor, SCORES: tl.constexpr) -> tl.tuple:
    """The target's scale, and the side to which a shorter one is widened."""
    scale = tl.maximum(tl.maximum(tl.abs(target_w), tl.abs(target_h)), tl.zeros_like(target_w) + MIN_SCALE)
    return scale, scale * MIN_SCORED_RATIO if SCORES else scale * MIN_SIDE_RATIO


@triton.jit
def upright_loss(
    pred: tl.tuple,
    target: tl.tuple,
    settings: tl.tuple,
    upstream: tl.tensor,
    FORMULA: tl.constexpr,
    BOX_FORMAT: tl.constexpr,
    SCORES: tl.constexpr,
) -> tl.tuple:
    raw_x = measure(pred[0], pred[2], target[0], target[2], BOX_FORMAT)
    raw_y = measure(pred[1], pred[3], target[1], target[3], BOX_FORMAT)
    scale, min_side = least_side(raw_x[1], raw_y[1], SCORES)
    widened = tl.minimum(raw_x[0], raw_y[0]) < min_side
    apart = (tl.abs(raw_x[2]) + tl.abs(raw_x[3])) + (tl.abs(raw_y[2]) + tl.abs(raw_y[3]))

    w, W, low_x, high_x, shift_x = widen(raw_x, min_side)
    h, H, low_y, high_y, shift_y = widen(raw_y, min_side)
    overlap_x, hull_x = intersect(W, low_x, high_x)
    overlap_y, hull_y = intersect(H, low_y, high_y)
    intersection = overlap_x * overlap_y
    union = w * h + W * H - intersection
    per_union = 1 / union
    iou = tl.minimum(intersection * per_union, 1.0)
    is_empty = tl.minimum(tl.minimum(raw_x[0], raw_y[0]), tl.minimum(raw_x[1], raw_y[1])) <= 0
    if SCORES:
        iou = tl.where(is_empty, 0.0, iou)

    pair = iou, union, shift_x, shift_y, w, h, W, H, hull_x, hull_y, low_x, low_y, high_x, high_y, iou, widened
    outcome = FORMULA(pair, apart, settings)
    loss, gate, d_iou, d_union, d_x, d_y, d_w, d_h, d_W, d_H, d_hull_x, d_hull_y, d_x1, d_y1, d_x2, d_y2, d_plain = (
        outcome
    )

    d_ratio = (d_iou + d_plain) * per_union
    d_area = d_union - d_ratio * iou
    d_intersection = tl.where(tl.minimum(overlap_x, overlap_y) > 0, d_ratio - d_area, 0.0)
    edges_x, edges_w, edges_W = fold_edges(low_x, high_x, d_intersection * overlap_y, d_hull_x, (d_x1, d_x2))
    edges_y, edges_h, edges_H = fold_edges(low_y, high_y, d_intersection * overlap_x, d_hull_y, (d_y1, d_y2))
    short_x, d_w, d_W = recovery(raw_x, d_w + d_area * h + edges_w, d_W + d_area * H + edges_W, scale, min_side)
    short_y, d_h, d_H = recovery(raw_y, d_h + d_area * w + edges_h, d_H + d_area * W + edges_H, scale, min_side)

    gate += 0 * apart  # NaN where an input is not finite
    gain = gate * upstream
    d_x, d_y = gain * (d_x + edges_x), gain * (d_y + edges_y)
    d_pred = to_format(d_x, d_y, gain * d_w, gain * d_h, BOX_FORMAT)
    d_target = to_format(-d_x, -d_y, gain * d_W, gain * d_H, BOX_FORMAT)
    if SCORES:
        value = tl.where(apart == 0, tl.where(is_empty, 0.0, 1.0), 1 - gate * loss)
    else:
        value = gate * (loss + tl.log(short_x * short_y))
    return value, d_pred, d_target


@triton.jit
def oriented_loss(
    pred: tl.tuple,
    target: tl.tuple,
    settings: tl.tuple,
    upstream: tl.tensor,
    FORMULA: tl.constexpr,
    BOX_FORMAT: tl.constexpr,
    SCORES: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    raw, axes = place(pred, target, BOX_FORMAT, WIDE)
    dx, dy, w, h, sin, W, H = raw
    scale, min_side = least_side(W, H, SCORES)
    apart = (tl.abs(dx) + tl.abs(dy)) + (tl.abs(w - W) + tl.abs(h - H)) + tl.abs(sin)
    min_side += tl.zeros_like(apart)  # one target may serve a whole block
    placement = (
        dx, dy, tl.maximum(w, min_side), tl.maximum(h, min_side), sin, tl.maximum(W, min_side), tl.maximum(H, min_side),
        tl.minimum(w, h) < min_side,
    )  # fmt: skip
    is_empty = tl.minimum(tl.minimum(w, h), tl.minimum(W, H)) <= 0
    pair = oriented_pair(placement, apart)
    if SCORES:
        iou = tl.where(is_empty, 0.0, pair[0])
        pair = (iou,) + pair[1:14] + (iou,) + pair[15:]  # noqa: RUF005
    outcome = FORMULA(pair, apart, settings)
    d_x, d_y, d_w, d_h, d_sin, d_W, d_H = gradients_of_placement(placement, apart, outcome)
    short_x, d_w, d_W = recovery((w, W), d_w, d_W, scale, min_side)
    short_y, d_h, d_H = recovery((h, H), d_h, d_H, scale, min_side)

    gate = outcome[1] + 0 * apart  # NaN where an input is not finite
    d_pred, d_target = from_placement(raw, axes, (d_x, d_y, d_w, d_h, d_sin, d_W, d_H), gate * upstream, BOX_FORMAT)
    if SCORES:
        value = tl.where(apart == 0, tl.where(is_empty, 0.0, 1.0), 1 - gate * outcome[0])
    else:
        value = gate * (outcome[0] + tl.log(short_x * short_y))
    return value, d_pred, d_target


@triton.jit
def pair_loss(
    pred: tl.tuple,
    target: tl.tuple,
    settings: tl.tuple,
    upstream: tl.tensor,
    FORMULA: tl.constexpr,
    BOX_FORMAT: tl.constexpr,
    SCORES: tl.constexpr = False,
    WIDE: tl.constexpr = tl.float64,
) -> tl.tuple:
    """The loss, and its gradients for both boxes times `upstream`. The compiler drops those left unread.

    If it `SCORES`, the first result is the score of `box_overlap` instead, and the gradients mean nothing.

    A user's formula may give anything on rows that were not loaded, NaN too: select the others, do not multiply.
    """
    if len(pred) == 5:
        result = oriented_loss(pred, target, settings, upstream, FORMULA, BOX_FORMAT, SCORES, WIDE)
    else:
        result = upright_loss(pred, target, settings, upstream, FORMULA, BOX_FORMAT, SCORES)
    return result
