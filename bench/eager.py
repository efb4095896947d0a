"""The baselines: each formula as a user would write it, with small epsilons and none of our guards."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What users add to their divisors. At 0, each function here is its exact formula.
EPS = 1e-7
Setting = float | Tensor


class _Box(NamedTuple):
    x1: Tensor
    y1: Tensor
    x2: Tensor
    y2: Tensor
    w: Tensor
    h: Tensor
    centre: tuple[Tensor, Tensor] | None  # only where it was given
    angle: Tensor | None = None  # in "cxcywh_rad". Only the Gaussian kinds read it.


def _box(coordinates: Sequence[Tensor], box_format: str) -> _Box:
    a, b, c, d, *angle = coordinates
    if box_format == "xyxy":
        return _Box(a, b, c, d, c - a, d - b, None)
    half_w, half_h = c / 2, d / 2
    return _Box(a - half_w, b - half_h, a + half_w, b + half_h, c, d, (a, b), *angle)


def _iou_and_union(p: _Box, t: _Box) -> tuple[Tensor, Tensor]:
    overlap_w = (torch.min(p.x2, t.x2) - torch.max(p.x1, t.x1)).clamp(min=0)
    overlap_h = (torch.min(p.y2, t.y2) - torch.max(p.y1, t.y1)).clamp(min=0)
    intersection = overlap_w * overlap_h
    union = p.w * p.h + t.w * t.h - intersection
    return intersection / (union + EPS), union


def _hull(p: _Box, t: _Box) -> tuple[Tensor, Tensor]:
    return torch.max(p.x2, t.x2) - torch.min(p.x1, t.x1), torch.max(p.y2, t.y2) - torch.min(p.y1, t.y1)


def _hull_diagonal2(p: _Box, t: _Box) -> Tensor:
    hull_w, hull_h = _hull(p, t)
    return hull_w**2 + hull_h**2 + EPS


def _offsets(p: _Box, t: _Box) -> tuple[Tensor, Tensor]:
    if p.centre is None or t.centre is None:
        return (p.x1 + p.x2 - t.x1 - t.x2) / 2, (p.y1 + p.y2 - t.y1 - t.y2) / 2
    return p.centre[0] - t.centre[0], p.centre[1] - t.centre[1]


def _distance2(p: _Box, t: _Box) -> Tensor:
    if p.centre is None or t.centre is None:
        return ((p.x1 + p.x2 - t.x1 - t.x2) ** 2 + (p.y1 + p.y2 - t.y1 - t.y2) ** 2) / 4
    return (p.centre[0] - t.centre[0]) ** 2 + (p.centre[1] - t.centre[1]) ** 2


def _log_ratios(p: _Box, t: _Box) -> tuple[Tensor, Tensor]:
    return torch.log(p.w / (t.w + EPS)), torch.log(p.h / (t.h + EPS))


def _gaps(p: _Box, t: _Box) -> tuple[Tensor, Tensor]:
    return (p.w - t.w).abs() / torch.max(p.w, t.w), (p.h - t.h).abs() / torch.max(p.h, t.h)


def _gap_cost(gap_w: Tensor, gap_h: Tensor) -> Tensor:
    return ((1 - torch.exp(-gap_w)) ** 4 + (1 - torch.exp(-gap_h)) ** 4) / 2


def _smooth_shape(k: Tensor, r2: Tensor, eps_shape: Setting) -> Tensor:
    v = r2 / (1 + eps_shape * r2)
    return v / (k + v + 1e-7) * v  # this 1e-7, like CIoU's, is part of the definition


def _angle_and_offsets(p: _Box, t: _Box) -> tuple[Tensor, Tensor, Tensor]:
    """SIoU's angle term, and each squared offset over the hull's squared side."""
    (dx, dy), (hull_w, hull_h) = _offsets(p, t), _hull(p, t)
    gamma = 2 - 2 * (dx * dy).abs() / (dx**2 + dy**2 + EPS)
    return gamma, (dx / (hull_w + EPS)) ** 2, (dy / (hull_h + EPS)) ** 2


def _ciou_penalty(p: _Box, t: _Box, k: Tensor) -> Tensor:
    v = 4 / math.pi**2 * (torch.atan(t.w / t.h) - torch.atan(p.w / p.h)) ** 2
    with torch.no_grad():
        alpha = v / (k + v + 1e-7)
    return _distance2(p, t) / _hull_diagonal2(p, t) + alpha * v


def _edge_distance(p: _Box, t: _Box) -> Tensor:
    across = ((p.x1 - t.x1).abs() + (p.x2 - t.x2).abs()) / (t.w + EPS)
    down = ((p.y1 - t.y1).abs() + (p.y2 - t.y2).abs()) / (t.h + EPS)
    return (across + down) / 4


def _scaled(box: _Box, ratio: Setting) -> _Box:
    x, y = box.centre or ((box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2)
    return _box((x, y, box.w * ratio, box.h * ratio), "cxcywh")


def _iou(p: _Box, t: _Box) -> Tensor:
    return 1 - _iou_and_union(p, t)[0]


def _giou(p: _Box, t: _Box) -> Tensor:
    (iou, union), (hull_w, hull_h) = _iou_and_union(p, t), _hull(p, t)
    hull = hull_w * hull_h
    return 1 - iou + (hull - union) / (hull + EPS)


def _diou(p: _Box, t: _Box) -> Tensor:
    return _iou(p, t) + _distance2(p, t) / _hull_diagonal2(p, t)


def _ciou(p: _Box, t: _Box) -> Tensor:
    k = _iou(p, t)
    return k + _ciou_penalty(p, t, k)


def _smooth_ciou(
    p: _Box, t: _Box, lambda_dist: Setting = 3.0, eps_shape: Setting = 0.1, diagonal: str = "max"
) -> Tensor:
    k, (log_w, log_h) = _iou(p, t), _log_ratios(p, t)
    c2 = torch.max(p.w, t.w) ** 2 + torch.max(p.h, t.h) ** 2 + EPS if diagonal == "max" else _hull_diagonal2(p, t)
    distance = 1 - torch.exp(-lambda_dist * _distance2(p, t) / c2)
    return k + distance + _smooth_shape(k, (log_w - log_h) ** 2, eps_shape)


def _eiou(p: _Box, t: _Box) -> Tensor:
    hull_w, hull_h = _hull(p, t)
    w2, h2 = hull_w**2 + EPS, hull_h**2 + EPS
    return _iou(p, t) + _distance2(p, t) / (w2 + h2) + (p.w - t.w) ** 2 / w2 + (p.h - t.h) ** 2 / h2


def _siou(p: _Box, t: _Box) -> Tensor:
    gamma, across, down = _angle_and_offsets(p, t)
    distance = 1 - (torch.exp(-gamma * across) + torch.exp(-gamma * down)) / 2
    return _iou(p, t) + distance + _gap_cost(*_gaps(p, t))


def _smooth_eiou(p: _Box, t: _Box, lambda_dist: Setting = 3.0, eps_shape: Setting = 0.1) -> Tensor:
    k, (log_w, log_h) = _iou(p, t), _log_ratios(p, t)
    distance = 1 - torch.exp(-lambda_dist * _distance2(p, t) / _hull_diagonal2(p, t))
    return k + distance + _smooth_shape(k, log_w**2 + log_h**2, eps_shape)


def _smooth_siou(p: _Box, t: _Box, lambda_dist: Setting = 3.0, eps_shape: Setting = 0.1) -> Tensor:
    k, (log_w, log_h) = _iou(p, t), _log_ratios(p, t)
    gamma, across, down = _angle_and_offsets(p, t)
    rate = -lambda_dist * gamma
    distance = 1 - (torch.exp(rate * across) + torch.exp(rate * down)) / 2
    return k + distance + _smooth_shape(k, (log_w - log_h) ** 2, eps_shape)


def _wiou(p: _Box, t: _Box) -> Tensor:
    return _iou(p, t) * torch.exp(_distance2(p, t) / _hull_diagonal2(p, t).detach())


def _wiou_v3(p: _Box, t: _Box, running_mean: Setting, alpha: Setting = 1.9, delta: Setting = 3.0) -> Tensor:
    k = _iou(p, t)
    beta = k.detach() / running_mean
    return k * torch.exp(_distance2(p, t) / _hull_diagonal2(p, t).detach()) * (beta / (delta * alpha ** (beta - delta)))


def _inner_ciou(p: _Box, t: _Box, ratio: Setting = 0.7) -> Tensor:
    with torch.no_grad():
        k = _iou(p, t)  # it cancels everywhere but in CIoU's constant weight
    return _iou(_scaled(p, ratio), _scaled(t, ratio)) + _ciou_penalty(p, t, k)


def _focaler_ciou(p: _Box, t: _Box, low: Setting = 0.0, high: Setting = 0.95) -> Tensor:
    iou = _iou_and_union(p, t)[0]
    return 1 - ((iou - low) / (high - low)).clamp(0, 1) + _ciou_penalty(p, t, 1 - iou)


def _shape_iou(p: _Box, t: _Box, scale: Setting = 0.0) -> Tensor:
    (dx, dy), (gap_w, gap_h) = _offsets(p, t), _gaps(p, t)
    wide = t.w**scale
    a = 2 * wide / (wide + t.h**scale)
    b = 2 - a
    return _iou(p, t) + (b * dx**2 + a * dy**2) / _hull_diagonal2(p, t) + _gap_cost(b * gap_w, a * gap_h)


def _piou(p: _Box, t: _Box) -> Tensor:
    return _iou(p, t) + 1 - torch.exp(-(_edge_distance(p, t) ** 2))


def _piou_v2(p: _Box, t: _Box, focus: Setting = 1.3) -> Tensor:
    edges = _edge_distance(p, t)
    q = focus * torch.exp(-edges)
    return 3 * q * torch.exp(-(q**2)) * (_iou(p, t) + 1 - torch.exp(-(edges**2)))


def _mpdiou(p: _Box, t: _Box, image_diagonal: Setting) -> Tensor:
    corners = (p.x1 - t.x1) ** 2 + (p.y1 - t.y1) ** 2 + (p.x2 - t.x2) ** 2 + (p.y2 - t.y2) ** 2
    return _iou(p, t) + corners / image_diagonal**2


def _nwd(p: _Box, t: _Box, constant: Setting = 12.8) -> Tensor:
    wasserstein2 = _distance2(p, t) + ((p.w - t.w) ** 2 + (p.h - t.h) ** 2) / 4
    return 1 - torch.exp(-torch.sqrt(wasserstein2 + EPS) / constant)


def _alpha_iou(p: _Box, t: _Box, power: Setting = 3.0) -> Tensor:
    return 1 - _iou_and_union(p, t)[0] ** power


def _alpha_ciou(p: _Box, t: _Box, power: Setting = 3.0) -> Tensor:
    iou, v = _iou_and_union(p, t)[0], 4 / math.pi**2 * (torch.atan(t.w / t.h) - torch.atan(p.w / p.h)) ** 2
    with torch.no_grad():
        alpha = v / (1 - iou + v + 1e-7)
    return 1 - iou**power + (_distance2(p, t) / _hull_diagonal2(p, t)) ** power + (alpha * v) ** power


def _covariance(box: _Box, divisor: float) -> tuple[Tensor, Tensor, Tensor | float]:
    """xx, yy and xy, where a side's variance is its square over `divisor`."""
    a, b = box.w**2 / divisor, box.h**2 / divisor
    if box.angle is None:
        return a, b, 0.0
    cos, sin = box.angle.cos(), box.angle.sin()
    return a * cos**2 + b * sin**2, a * sin**2 + b * cos**2, (a - b) * cos * sin


def _determinant(xx: Tensor, yy: Tensor, xy: Tensor | float) -> Tensor:
    return xx * yy - xy**2


def _mahalanobis2(p: _Box, t: _Box, xx: Tensor, yy: Tensor, xy: Tensor | float) -> Tensor:
    dx, dy = _offsets(p, t)
    return (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (_determinant(xx, yy, xy) + EPS)


def _probiou(p: _Box, t: _Box) -> Tensor:
    first, second = _covariance(p, 12), _covariance(t, 12)
    both = first[0] + second[0], first[1] + second[1], first[2] + second[2]
    shapes = _determinant(*both) / (4 * (_determinant(*first) * _determinant(*second)).sqrt() + EPS)
    return (1 - torch.exp(-_mahalanobis2(p, t, *both) / 4 - shapes.log() / 2) + EPS).sqrt()


def _gwd(p: _Box, t: _Box) -> Tensor:
    (xx, yy, xy), (XX, YY, XY) = _covariance(p, 4), _covariance(t, 4)
    root = (_determinant(xx, yy, xy) * _determinant(XX, YY, XY)).sqrt()
    shapes = xx + yy + XX + YY - 2 * (xx * XX + yy * YY + 2 * xy * XY + 2 * root).sqrt()
    return 1 - 1 / (1 + torch.log1p((_distance2(p, t) + shapes).clamp(min=EPS).sqrt() / (2 * root**0.25)))


def _kld(p: _Box, t: _Box) -> Tensor:
    (xx, yy, xy), (XX, YY, XY) = _covariance(p, 4), _covariance(t, 4)
    own = _determinant(xx, yy, xy)
    shapes = (yy * XX - 2 * xy * XY + xx * YY) / own + torch.log(own / _determinant(XX, YY, XY)) - 2
    return 1 - 1 / (1 + torch.log1p(((_mahalanobis2(p, t, xx, yy, xy) + shapes) / 2).clamp(min=EPS).sqrt()))


def _kfiou(p: _Box, t: _Box) -> Tensor:
    (first, second), (dx, dy) = (_covariance(p, 4), _covariance(t, 4)), _offsets(p, t)
    both = _determinant(first[0] + second[0], first[1] + second[1], first[2] + second[2])
    shared = 4 * (_determinant(*first) * _determinant(*second) / both).sqrt()
    if t.angle is not None:
        dx, dy = t.angle.cos() * dx + t.angle.sin() * dy, t.angle.cos() * dy - t.angle.sin() * dx
    shifts = torch.stack((dx / t.w, dy / t.h))
    centres = torch.nn.functional.smooth_l1_loss(shifts, torch.zeros_like(shifts), reduction="none", beta=1 / 9).sum(0)
    return centres + 1 / 3 - shared / (p.w * p.h + t.w * t.h - shared + EPS)


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "smooth_ciou": _smooth_ciou,
    "iou": _iou,
    "giou": _giou,
    "diou": _diou,
    "ciou": _ciou,
    "eiou": _eiou,
    "siou": _siou,
    "smooth_eiou": _smooth_eiou,
    "smooth_siou": _smooth_siou,
    "wiou": _wiou,
    "wiou_v3": _wiou_v3,
    "inner_ciou": _inner_ciou,
    "focaler_ciou": _focaler_ciou,
    "shape_iou": _shape_iou,
    "piou": _piou,
    "piou_v2": _piou_v2,
    "mpdiou": _mpdiou,
    "nwd": _nwd,
    "alpha_iou": _alpha_iou,
    "alpha_ciou": _alpha_ciou,
    "probiou": _probiou,
    "gwd": _gwd,
    "kld": _kld,
    "kfiou": _kfiou,
}
# The format that each loss is usually written for.
_CENTRED = ("smooth_ciou", "inner_ciou", "nwd", "probiou", "gwd", "kld", "kfiou")
BOX_FORMATS = {kind: "cxcywh" if kind in _CENTRED else "xyxy" for kind in _LOSSES}


def row_losses(pred: Sequence[Tensor], target: Sequence[Tensor], kind: str, box_format: str, **settings: Any) -> Tensor:
    """Takes each box as its separate numbers."""
    return _LOSSES[kind](_box(pred, box_format), _box(target, box_format), **settings)
