"""Device functions for a head with angles, as in ../oriented.py. Boxes are cxcywh_rad."""

import triton
import triton.language as tl

from ....core.backends.triton.oriented import cos_and_sin
from .. import oriented, types

ANGLE_SPREAD = tl.constexpr(types.ANGLE_SPREAD)
MIN_ORIENTED_SIDE = tl.constexpr(types.MIN_ORIENTED_SIDE)
SEARCH_MARGIN = tl.constexpr(oriented.SEARCH_MARGIN)


@triton.jit
def boxes_around(x: tl.tensor, y: tl.tensor, stride: tl.tensor, reach: tl.tuple, angle: tl.tensor) -> tl.tuple:
    cos, sin = cos_and_sin(angle)
    along, across = 0.5 * (reach[2] - reach[0]), 0.5 * (reach[3] - reach[1])
    x, y = x + (cos * along - sin * across), y + (sin * along + cos * across)
    return x * stride, y * stride, (reach[0] + reach[2]) * stride, (reach[1] + reach[3]) * stride, angle


@triton.jit
def gradients_of_reach(gradients: tl.tuple, reach: tl.tuple, angle: tl.tensor, per_stride: tl.tensor) -> tl.tuple:
    """From the gradients of `boxes_around` times the stride, those of its four distances and then of its angle."""
    d_x, d_y, d_w, d_h, d_angle = gradients
    cos, sin = cos_and_sin(angle)
    d_along, d_across = 0.5 * (cos * d_x + sin * d_y), 0.5 * (cos * d_y - sin * d_x)
    d_angle = d_angle * per_stride + ((reach[2] - reach[0]) * d_across - (reach[3] - reach[1]) * d_along)
    return d_w - d_along, d_h - d_across, d_w + d_along, d_h + d_across, d_angle


@triton.jit
def reach_to_sides(x: tl.tensor, y: tl.tensor, per_stride: tl.tensor, box: tl.tuple, TURNS: tl.constexpr) -> tl.tuple:
    along, across = box[0] * per_stride - x, box[1] * per_stride - y
    if TURNS:
        cos, sin = cos_and_sin(box[4])
        along, across = cos * along + sin * across, cos * across - sin * along
    half_w, half_h = 0.5 * box[2] * per_stride, 0.5 * box[3] * per_stride
    return half_w - along, half_h - across, half_w + along, half_h + across


@triton.jit
def with_floor(box: tl.tuple, floor: tl.tensor) -> tl.tuple:
    """With `floor` added to each squared side."""
    return box[0], box[1], tl.sqrt(box[2] * box[2] + floor), tl.sqrt(box[3] * box[3] + floor), box[4]


@triton.jit
def is_too_thin(box: tl.tuple) -> tl.tensor:
    return tl.minimum(box[2], box[3], tl.PropagateNan.ALL) < MIN_ORIENTED_SIDE


@triton.jit
def search_area(box: tl.tuple, SMALL: tl.constexpr) -> tl.tuple:
    """The area in which a box finds anchors: an upright xyxy box round it, and then a corner and its two edges.

    The tuple is flat, since Triton 3.3 cannot return a nested one.
    """
    x, y, w, h, angle = box
    if len(SMALL) > 0:
        w = tl.where(w < list(SMALL)[0], list(SMALL)[1], w)  # noqa: RUF015  (Triton 3.3 cannot index a constant tuple)
        h = tl.where(h < list(SMALL)[0], list(SMALL)[1], h)  # noqa: RUF015
    cos, sin = cos_and_sin(angle)
    along_x, along_y, across_x, across_y = 0.5 * w * cos, 0.5 * w * sin, -0.5 * h * sin, 0.5 * h * cos
    extent_x = tl.abs(along_x) + tl.abs(across_x) + SEARCH_MARGIN
    extent_y = tl.abs(along_y) + tl.abs(across_y) + SEARCH_MARGIN
    corner_x, corner_y = x + along_x + across_x, y + along_y + across_y
    return (
        x - extent_x, y - extent_y, x + extent_x, y + extent_y,
        corner_x, corner_y,
        x + along_x - across_x - corner_x, y + along_y - across_y - corner_y,
        x - along_x + across_x - corner_x, y - along_y + across_y - corner_y,
    )  # fmt: skip


@triton.jit
def is_beside(x: tl.tensor, y: tl.tensor, edge_x: tl.tensor, edge_y: tl.tensor) -> tl.tensor:
    place = x * edge_x + y * edge_y
    return (place >= 0) & (place <= edge_x * edge_x + edge_y * edge_y)


@triton.jit
def are_inside(x: tl.tensor, y: tl.tensor, area: tl.tuple) -> tl.tensor:
    x, y = x - area[4], y - area[5]
    return is_beside(x, y, area[6], area[7]) & is_beside(x, y, area[8], area[9])


@triton.jit
def angle_loss(angle: tl.tensor, target: tl.tuple, live: tl.tensor) -> tl.tuple:
    """The loss and its gradient."""
    aspect = tl.log(target[2] / target[3]) * (1 / ANGLE_SPREAD)
    squareness = tl.where(live, tl.exp(-aspect * aspect), 0.0)
    cos, sin = cos_and_sin(2 * (angle - target[4]))
    return squareness * sin * sin, 4 * squareness * sin * cos
