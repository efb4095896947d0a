"""The pair of two oriented boxes, and their exact shared area, with no sort, no branch and no list of vertices.

It is written once. The reference runs it, and the Triton and C++ code is generated from it, as from a formula.

Everything lies along the target's axes, with the target's centre at 0. The prediction is turned against those by at
most 45 degrees, since a further quarter turn only swaps its sides. So the cosine of the turn is never small.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .pair import Pair

TINY = 1e-18  # stands in for a divisor of 0. Its inverse can be squared in float32.


class Placement(NamedTuple):
    """Where a prediction lies against its target. The names are those of `Pair`."""

    dx: Tensor
    dy: Tensor
    own_w: Tensor
    own_h: Tensor
    sin: Tensor
    target_w: Tensor
    target_h: Tensor


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x.abs() < TINY, TINY, x).reciprocal()


def _within(x: Tensor, limit: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(x, -limit), limit)


def _cos(at: Placement) -> Tensor:
    return (1 - at.sin**2).sqrt()


def _from_the_prediction(at: Placement) -> Placement:
    """The same two boxes with their roles swapped."""
    cos = _cos(at)
    x, y = -(cos * at.dx + at.sin * at.dy), at.sin * at.dx - cos * at.dy
    return Placement(x, y, at.target_w, at.target_h, -at.sin, at.own_w, at.own_h)


def _extent(at: Placement) -> tuple[Tensor, Tensor]:
    """The sides of the upright box round the prediction's corners."""
    cos, sin = _cos(at), at.sin.abs()
    return cos * at.own_w + sin * at.own_h, sin * at.own_w + cos * at.own_h


def _extent_meets_target(at: Placement) -> Tensor:
    extent_w, extent_h = _extent(at)
    return (2 * at.dx.abs() < extent_w + at.target_w) & (2 * at.dy.abs() < extent_h + at.target_h)


def _area(at: Placement) -> Tensor:
    """Green's theorem: the integral of clamp(x) dy round the prediction, over the heights that the target spans."""
    cos, sin, a, b = _cos(at), at.sin, at.own_w / 2, at.own_h / 2
    half_w, half_h = at.target_w / 2, at.target_h / 2
    # Two edges share each corner exactly. Otherwise a slender target would magnify the rounding.
    ends = (at.dx + a * cos, at.dy + a * sin), (at.dx - a * cos, at.dy - a * sin)
    sides = (ends[0], -b), (ends[0], b), (ends[1], b), (ends[1], -b)
    corners = [(x - across * sin, y + across * cos) for (x, y), across in sides]
    x_per_y = -sin * cos.reciprocal(), cos * _inverse(sin)
    parts = []
    for edge in range(4):
        (x0, start), (x1, end) = corners[edge], corners[(edge + 1) % 4]
        y0, y1 = _within(start, half_h), _within(end, half_h)
        x0, x1 = x0 + (y0 - start) * x_per_y[edge % 2], x1 + (y1 - end) * x_per_y[edge % 2]
        clamped0, clamped1 = _within(x0, half_w), _within(x1, half_w)
        inside = (clamped1 - clamped0) * _inverse(x1 - x0)
        parts.append((y1 - y0) * (clamped0 + clamped1 + inside * ((x1 - clamped1) + (x0 - clamped0))))
    return torch.relu(((parts[0] + parts[2]) + (parts[1] + parts[3])) / 2)


def _area_gradients(at: Placement) -> list[Tensor]:
    """In dx, dy, own_w, own_h and sin: the length of each edge inside the target, times the edge's outward speed.

    An edge that lies on the target's edge counts half.
    """
    cos, sin, is_parallel = _cos(at), at.sin, at.sin.abs() < TINY
    x, y, a, b, half_w, half_h = at.dx, at.dy, at.own_w / 2, at.own_h / 2, at.target_w / 2, at.target_h / 2
    per_cos, per_sin, lengths, moments = cos.reciprocal(), _inverse(sin), [], []
    for _ in range(4):
        # The edge runs from its middle in the direction (-sin, cos). The part from `low` to `high` is inside.
        middle_x, middle_y = x + a * cos, y + a * sin
        low, high = torch.maximum(-(half_h + middle_y) * per_cos, -b), torch.minimum((half_h - middle_y) * per_cos, b)
        one, two = (middle_x - half_w) * per_sin, (middle_x + half_w) * per_sin
        if_on_border = torch.where(middle_x.abs() == half_w, (high - low) / 2, 0.0)
        if_parallel = torch.where(middle_x.abs() < half_w, high - low, if_on_border)
        first, last = torch.maximum(low, torch.minimum(one, two)), torch.minimum(high, torch.maximum(one, two))
        lengths.append(torch.relu(torch.where(is_parallel, if_parallel, last - first)))
        moments.append(lengths[-1] * torch.where(is_parallel, low + high, first + last))
        x, y, a, b, half_w, half_h = y, -x, b, a, half_h, half_w  # a quarter turn brings up the next edge
    along, across = lengths[0] - lengths[2], lengths[1] - lengths[3]
    turn = ((moments[0] + moments[2]) + (moments[1] + moments[3])) / -2
    sides = (lengths[0] + lengths[2]) / 2, (lengths[1] + lengths[3]) / 2
    return [cos * along - sin * across, sin * along + cos * across, *sides, turn * per_cos]


def _with_gradient(value: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """The same value, which also has this gradient in x. As in the trapezoid rule, the second derivative is right."""
    if not isinstance(value, Tensor):
        return value.with_gradient(x, gradient)  # it is being traced
    return value + (gradient + gradient.detach()) / 2 * (x - x.detach())


def shared_area(at: Placement) -> Tensor:
    """Exactly 0, and without a gradient, for boxes that are apart or only touch.

    The gradient is attached by hand, since differentiating `_area` goes wrong on parallel edges.
    """
    swapped = _from_the_prediction(at)
    area = _area(Placement(*[field.detach() for field in at]))
    for field, gradient in zip(at, _area_gradients(at) + _area_gradients(swapped)[2:4], strict=True):
        area = _with_gradient(area, field, gradient)
    return torch.where(_extent_meets_target(at) & _extent_meets_target(swapped), area, 0.0)


def _hull(shift: Tensor, extent: Tensor, target_side: Tensor) -> Tensor:
    half, zero = (extent - target_side) / 2, torch.zeros_like(shift)
    return target_side + torch.maximum(shift + half, zero) - torch.minimum(shift - half, zero)


def oriented_pair(at: Placement, widened: Tensor) -> Pair:
    """Without a turn, it is the pair of two upright boxes."""
    dx, dy, a, b, sin, W, H = at
    shared, area, cos = shared_area(at), a * b, _cos(at)
    union = area + W * H - shared
    iou = shared / union
    iou = iou - torch.relu(iou.detach() - 1)  # rounding can leave it just over 1
    # w = sqrt((cos a) ** 2 + (sin b) ** 2), and h alike, written so that w - W keeps its precision.
    leaning = sin * (a + b)
    moved, skew = leaning * (sin * (a - b)), leaning * (cos * (a - b))
    more_w, more_h = -moved / (a + (a**2 - moved).sqrt()), moved / (b + (b**2 + moved).sqrt())
    half_x, half_y = (a - W + more_w) / 2, (b - H + more_h) / 2
    extent_w, extent_h = _extent(at)
    return Pair(
        iou, union, dx, dy, a + more_w, b + more_h, W, H, _hull(dx, extent_w, W), _hull(dy, extent_h, H),
        dx - half_x, dy - half_y, dx + half_x, dy + half_y, iou, widened, area, skew, a, b, sin, True,
    )  # fmt: skip
