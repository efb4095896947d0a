"""From two oriented boxes to their `Placement` and back, as in csrc/oriented.h. The rest is generated."""

import math

import triton
import triton.language as tl

from ....codegen import printing
from ...options import GEOMETRIES
from .formulas import jitted

QUARTER_TURN = tl.constexpr(math.pi / 2)
RADIANS_IN_DEGREE = tl.constexpr(GEOMETRIES["cxcywhr"].radians)

_forward, _backward = printing.triton_oriented_bodies()
oriented_pair = jitted("oriented_pair", "pair, apart", _forward)
gradients_of_placement = jitted("gradients_of_placement", "pair, apart, outcome", _backward)


@triton.jit
def series(square: tl.tensor, ODD: tl.constexpr, REAL: tl.constexpr) -> tl.tensor:
    """cos(x), or if `ODD` sin(x) / x, of x ** 2 up to 45 degrees. Triton's own would bring a stack frame."""
    coefficient, total = tl.full((), 1, square.dtype), tl.full(square.shape, 1, square.dtype)
    for power in tl.static_range(16 + ODD if REAL == tl.float64 else 10 + ODD, 3, -2):  # noqa: SIM300
        coefficient *= power * (power - 1)
        total = coefficient - square * total
    return 1 - square * total * (1 / (coefficient * (2 + 4 * ODD)))


@triton.jit
def quarter_turns(angle: tl.tensor, BOX_FORMAT: tl.constexpr) -> tl.tuple:
    """The nearest number of quarter turns, and the radians that are left."""
    turns = angle * (-1 / 90) if BOX_FORMAT == "cxcywhr" else angle * (1 / QUARTER_TURN)
    whole = tl.floor(turns + 0.5)
    left = (angle + 90 * whole) * RADIANS_IN_DEGREE if BOX_FORMAT == "cxcywhr" else angle - whole * QUARTER_TURN
    return whole, left


@triton.jit
def is_odd(whole: tl.tensor) -> tl.tensor:
    return 2 * tl.floor(0.5 * whole) != whole


@triton.jit
def cos_and_sin(radians: tl.tensor) -> tl.tuple:
    whole, left = quarter_turns(radians.to(tl.float64), "cxcywh_rad")
    left, sign = left.to(radians.dtype), tl.where(is_odd(tl.floor(0.5 * whole)), -1.0, 1.0)
    cos, sin = sign * series(left * left, 0, left.dtype), sign * left * series(left * left, 1, left.dtype)
    return tl.where(is_odd(whole), -sin, cos), tl.where(is_odd(whole), cos, sin)


@triton.jit
def place(pred: tl.tuple, target: tl.tuple, BOX_FORMAT: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """The fields of a `Placement`, and what `from_placement` needs to go back. The step is taken in `WIDE`."""
    REAL: tl.constexpr = pred[0].dtype
    target_turns, angle = quarter_turns(target[4].to(WIDE), BOX_FORMAT)
    cos, sin = series(angle * angle, 0, REAL), angle * series(angle * angle, 1, REAL)
    turns, turn = quarter_turns(pred[4].to(WIDE) - target[4].to(WIDE), BOX_FORMAT)
    swaps, target_swaps, turn = is_odd(turns + target_turns), is_odd(target_turns), turn.to(REAL)
    x, y = pred[0].to(WIDE) - target[0].to(WIDE), pred[1].to(WIDE) - target[1].to(WIDE)
    placement = (
        (cos * x + sin * y).to(REAL),
        (cos * y - sin * x).to(REAL),
        tl.where(swaps, pred[3], pred[2]),
        tl.where(swaps, pred[2], pred[3]),
        turn * series(turn * turn, 1, REAL),
        tl.where(target_swaps, target[3], target[2]),
        tl.where(target_swaps, target[2], target[3]),
    )
    return placement, (cos.to(REAL), sin.to(REAL), swaps, target_swaps)


@triton.jit
def from_placement(
    placement: tl.tuple, axes: tl.tuple, gradients: tl.tuple, gain: tl.tensor, BOX_FORMAT: tl.constexpr
) -> tl.tuple:
    """Both boxes' gradients, times `gain`."""
    cos, sin, swaps, target_swaps = axes
    d_dx, d_dy, d_w, d_h, d_sin, d_W, d_H = gradients
    d_x, d_y = gain * (cos * d_dx - sin * d_dy), gain * (sin * d_dx + cos * d_dy)
    by_angle = gain * RADIANS_IN_DEGREE if BOX_FORMAT == "cxcywhr" else gain
    d_turn = d_sin * tl.sqrt(1 - placement[4] * placement[4])
    d_axes = d_dx * placement[1] - d_dy * placement[0] - d_turn
    d_pred = d_x, d_y, gain * tl.where(swaps, d_h, d_w), gain * tl.where(swaps, d_w, d_h), by_angle * d_turn
    d_W, d_H = gain * tl.where(target_swaps, d_H, d_W), gain * tl.where(target_swaps, d_W, d_H)
    return d_pred, (-d_x, -d_y, d_W, d_H, by_angle * d_axes)
