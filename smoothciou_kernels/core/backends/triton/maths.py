"""The loss of a pair of boxes and its gradient as Triton device functions, named as in csrc/maths.h.

A bare Python float in a local or in both arms of `tl.where` would be float32, so a constant that float32
cannot hold only ever stands beside a tensor.
"""

import math

import triton
import triton.language as tl

from .. import reference

MIN_SCALE = tl.constexpr(reference.MIN_SCALE)
MIN_SIDE_RATIO = tl.constexpr(reference.MIN_SIDE_RATIO)
MIN_DIAGONAL_RATIO = tl.constexpr(reference.MIN_DIAGONAL_RATIO)
ALPHA_EPS = tl.constexpr(reference.ALPHA_EPS)
PI = tl.constexpr(math.pi)


@triton.jit
def step(x: tl.tensor) -> tl.tensor:
    """The slope of max(x, 0): a tie gets half."""
    return tl.where(x > 0, 1.0, tl.where(x == 0, 0.5, 0.0)).to(x.dtype)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """For x > 0. Turning by a multiple of 45 degrees leaves a tangent under 0.42 for the series."""
    rise = tl.abs(y)
    steep, tilted = rise > 2.414213562373095 * x, rise > 0.414213562373095 * x
    t = tl.where(steep, -x, tl.where(tilted, rise - x, rise)) / tl.where(steep, rise, tl.where(tilted, rise + x, x))
    series = tl.zeros_like(t)
    for power in tl.static_range(19 if t.dtype == tl.float64 else 7, -1, -1):
        series = 1.0 / (2 * power + 1) - t * t * series
    angle = tl.where(steep, 2.0, tl.where(tilted, 1.0, 0.0)).to(t.dtype) * (PI / 4) + t * series
    return tl.where(y < 0, -angle, angle)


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
def hull_gap(union: tl.tensor, hull_x: tl.tensor, hull_y: tl.tensor) -> tl.tuple:
    """The value, and its slopes in the union and the hull's sides."""
    per_hull = 1 / (hull_x * hull_y)
    filled = union * per_hull
    return 1 - filled, -per_hull, filled * (per_hull * hull_y), filled * (per_hull * hull_x)


@triton.jit
def distance(
    shift_x: tl.tensor,
    shift_y: tl.tensor,
    span_x: tl.tensor,
    span_y: tl.tensor,
    lambda_dist: tl.tensor,
    SMOOTH: tl.constexpr,
) -> tl.tuple:
    """rho^2 / c^2, or 1 - exp(-lambda_dist * rho^2 / c^2), and its slopes in the shifts and the spans."""
    rho2, c2 = shift_x * shift_x + shift_y * shift_y, span_x * span_x + span_y * span_y
    min_c2 = MIN_DIAGONAL_RATIO * rho2
    per_c2 = 1 / tl.maximum(c2, min_c2)
    ratio = rho2 * per_c2
    value, slope = ratio, 2 * per_c2
    if SMOOTH:
        decay = tl.exp(-lambda_dist * ratio)
        value, slope = 1 - decay, slope * (lambda_dist * decay)
    shrink = tl.where(c2 < min_c2, 0.0, -ratio)
    return value, slope * shift_x, slope * shift_y, shrink * (slope * span_x), shrink * (slope * span_y)


@triton.jit
def log_shape(sides: tl.tuple, k: tl.tensor, eps_shape: tl.tensor, held: tl.tensor) -> tl.tuple:
    """The value, and its slopes in k and the four sides."""
    w, h, W, H = sides
    per_hW = 1 / (h * W)
    r = tl.log(w * H * per_hW)
    damping = 1 / (1 + eps_shape * r * r)
    v = r * r * damping
    alpha = v / (k + v + ALPHA_EPS)
    unheld_alpha = tl.where(held, 0.0, alpha)
    d_r = unheld_alpha * (2 - alpha) * (2 * r * damping * damping)
    return alpha * v, -unheld_alpha * alpha, d_r / w, -d_r * (W * per_hW), -d_r * (h * per_hW), d_r / H


@triton.jit
def angle_shape(sides: tl.tuple, k: tl.tensor, held: tl.tensor) -> tl.tuple:
    """The value, and its slopes in the four sides."""
    w, h, W, H = sides
    angle = atan2(w * H - h * W, w * W + h * H)  # atan(w / h) - atan(W / H)
    v = angle * angle * (4 / (PI * PI))
    alpha = v / (k + v + ALPHA_EPS)
    d_angle = tl.where(held, 0.0, alpha) * angle * (8 / (PI * PI))
    turn, target_turn = d_angle / (w * w + h * h), d_angle / (W * W + H * H)
    return alpha * v, turn * h, -turn * w, -target_turn * H, target_turn * W


@triton.jit
def fold_edges(low: tl.tensor, high: tl.tensor, d_overlap: tl.tensor, d_hull: tl.tensor) -> tl.tuple:
    """Moves the slopes in overlap and hull onto the centre and the two sides."""
    excess = d_hull - d_overlap
    d_high, d_low = d_overlap + excess * step(high), excess * step(low) - d_hull
    d_growth = 0.5 * (d_high - d_low)
    return d_high + d_low, d_growth, d_overlap + d_hull - d_growth


@triton.jit
def recovery(
    raw: tl.tuple, d_side: tl.tensor, d_target_side: tl.tensor, scale: tl.tensor, min_side: tl.tensor
) -> tl.tuple:
    """Pushes a collapsed or inverted side back out: 1 + shortfall / scale, and the sides' whole slopes."""
    side, target_side = raw[0], raw[1]
    shortfall = tl.maximum(tl.minimum(min_side, tl.maximum(target_side, 0.0)) - side, 0.0)
    slope = tl.where(shortfall > 0, 1 / (scale + shortfall), 0.0)
    d_side = tl.where(side < min_side, -slope, d_side)
    d_target_side = tl.where(target_side < min_side, slope * step(target_side), d_target_side)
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
def pair_loss(
    pred: tl.tuple,
    target: tl.tuple,
    lambda_dist: tl.tensor,
    eps_shape: tl.tensor,
    upstream: tl.tensor,
    KIND: tl.constexpr,
    BOX_FORMAT: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """The loss, and its gradients for both boxes times `upstream`. The compiler drops those left unread."""
    raw_x = measure(pred[0], pred[2], target[0], target[2], BOX_FORMAT)
    raw_y = measure(pred[1], pred[3], target[1], target[3], BOX_FORMAT)
    zero = tl.zeros_like(raw_x[0])
    scale = tl.maximum(tl.maximum(tl.abs(raw_x[1]), tl.abs(raw_y[1])), zero + MIN_SCALE)
    min_side = MIN_SIDE_RATIO * scale
    held = tl.minimum(raw_x[0], raw_y[0]) < min_side

    # 1, except 0 for identical boxes, whatever the rounding, and NaN where an input is not finite.
    apart = tl.abs(raw_x[2]) + tl.abs(raw_x[3]) + tl.abs(raw_y[2]) + tl.abs(raw_y[3])
    gate = tl.where(apart > 0, 1.0, zero) + 0 * apart

    w, W, low_x, high_x, shift_x = widen(raw_x, min_side)
    h, H, low_y, high_y, shift_y = widen(raw_y, min_side)
    overlap_x, hull_x = intersect(W, low_x, high_x)
    overlap_y, hull_y = intersect(H, low_y, high_y)
    intersection = overlap_x * overlap_y
    union = w * h + W * H - intersection
    per_union = 1 / union
    iou = intersection * per_union
    k = tl.maximum(1 - iou, 0.0)

    loss, d_k, d_union = k, zero + 1, zero
    d_x, d_y, d_hull_x, d_hull_y = zero, zero, zero, zero
    d_w, d_h, d_W, d_H = zero, zero, zero, zero
    if KIND == "smooth_ciou":
        shape, via_k, d_w, d_h, d_W, d_H = log_shape((w, h, W, H), k, eps_shape, held)
        if DIAGONAL == "enclosing":
            far, d_x, d_y, d_hull_x, d_hull_y = distance(shift_x, shift_y, hull_x, hull_y, lambda_dist, True)
        else:
            far, d_x, d_y, d_span_x, d_span_y = distance(
                shift_x, shift_y, tl.maximum(w, W), tl.maximum(h, H), lambda_dist, True
            )
            wider, taller = step(w - W), step(h - H)
            d_w, d_W = d_w + d_span_x * wider, d_W + d_span_x * (1 - wider)
            d_h, d_H = d_h + d_span_y * taller, d_H + d_span_y * (1 - taller)
        loss, d_k = k + far + shape, d_k + via_k
    elif KIND == "giou":
        gap, d_union, d_hull_x, d_hull_y = hull_gap(union, hull_x, hull_y)
        loss = k + gap
    elif KIND != "iou":
        far, d_x, d_y, d_hull_x, d_hull_y = distance(shift_x, shift_y, hull_x, hull_y, zero, False)
        loss = k + far
        if KIND == "ciou":
            shape, d_w, d_h, d_W, d_H = angle_shape((w, h, W, H), k, held)
            loss += shape

    d_area = d_union + d_k * iou * per_union
    d_intersection = tl.where(tl.minimum(overlap_x, overlap_y) > 0, -(d_area + d_k * per_union), 0.0)
    edges_x, edges_w, edges_W = fold_edges(low_x, high_x, d_intersection * overlap_y, d_hull_x)
    edges_y, edges_h, edges_H = fold_edges(low_y, high_y, d_intersection * overlap_x, d_hull_y)
    short_x, d_w, d_W = recovery(raw_x, d_w + d_area * h + edges_w, d_W + d_area * H + edges_W, scale, min_side)
    short_y, d_h, d_H = recovery(raw_y, d_h + d_area * w + edges_h, d_H + d_area * W + edges_H, scale, min_side)
    loss += tl.log(short_x * short_y)

    gain = gate * upstream
    d_x, d_y = gain * (d_x + edges_x), gain * (d_y + edges_y)
    d_pred = to_format(d_x, d_y, gain * d_w, gain * d_h, BOX_FORMAT)
    d_target = to_format(-d_x, -d_y, gain * d_W, gain * d_H, BOX_FORMAT)
    return gate * loss, d_pred, d_target
