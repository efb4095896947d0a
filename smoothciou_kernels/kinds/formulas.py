"""Every loss, once. After an edit, `python -m smoothciou_kernels.kinds` writes csrc/kinds.h again."""

import math
from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor

from . import gaussians
from .oriented import Placement, shared_area
from .pair import AboveLow, NonNegative, Pair, Positive, Scalar

ALPHA_EPS = 1e-7
MIN_DIAGONAL_RATIO = 1e-12
MIN_SQUARE = 1e-32  # a squared distance under this counts as 0, since float32 could not divide by it

KINDS: dict[str, Callable[..., Tensor]] = {}
WITHOUT_IOU = {"nwd", "probiou", "gwd", "kld", "kfiou"}  # inner_ and focaler_ would have nothing to change
Function = TypeVar("Function", bound=Callable[..., Tensor])


def kind(function: Function) -> Function:
    """Registers a built-in kind. Identical boxes must score 0, and the kernels make that exact."""
    KINDS[function.__name__] = function
    return function


def ranks(function: Function) -> Function:
    """Declares that 1 - loss is a score, by which `box_overlap`, an assigner and a matcher may rank boxes.

    The loss must be 0 for a perfect box, and must not fall as a box gets worse.
    """
    function.ranks = True  # type: ignore[attr-defined]
    return function


# Terms that several kinds share.


def saturate(x: Tensor) -> Tensor:
    """1 - exp(-x): about x for a small x, and never above 1."""
    return 1 - torch.exp(-x)


def held_if_widened(pair: Pair, shape: Tensor) -> Tensor:
    """Stops a shape term's gradient for a collapsed box, whose other side it would pull down to match."""
    return torch.where(pair.widened, shape.detach(), shape)


def distance(pair: Pair) -> Tensor:
    """The squared distance between the centres, over the hull's squared diagonal."""
    rho2 = pair.dx**2 + pair.dy**2
    c2 = pair.hull_w**2 + pair.hull_h**2
    return rho2 / c2


def _distance_over_larger_sides(pair: Pair) -> Tensor:
    rho2 = pair.dx**2 + pair.dy**2
    c2 = torch.maximum(pair.w, pair.target_w) ** 2 + torch.maximum(pair.h, pair.target_h) ** 2
    min_c2 = MIN_DIAGONAL_RATIO * rho2.detach()  # against overflow
    return rho2 / torch.where(c2 < min_c2, min_c2, c2)


def _log_aspect(pair: Pair) -> Tensor:
    return torch.log(pair.w / pair.h * (pair.target_h / pair.target_w))  # dividing by an area would overflow


def _smooth_shape(pair: Pair, r2: Tensor, eps_shape: Scalar) -> Tensor:
    k = 1 - pair.plain_iou
    v = r2 / (1 + eps_shape * r2)
    alpha = v / (k + v + ALPHA_EPS)
    return held_if_widened(pair, alpha * v)


def _angled_distance(pair: Pair, steepness: Scalar) -> Tensor:
    rho2 = pair.dx**2 + pair.dy**2
    gamma = 2 - 2 * (pair.dx * pair.dy).abs() / torch.where(rho2 > MIN_SQUARE, rho2, 1.0)
    rate = steepness * gamma
    return (saturate(rate * (pair.dx / pair.hull_w) ** 2) + saturate(rate * (pair.dy / pair.hull_h) ** 2)) / 2


def _side_gaps(pair: Pair, w_factor: Scalar, h_factor: Scalar) -> Tensor:
    gap_w = (pair.w - pair.target_w).abs() / torch.maximum(pair.w, pair.target_w)
    gap_h = (pair.h - pair.target_h).abs() / torch.maximum(pair.h, pair.target_h)
    return held_if_widened(pair, (saturate(w_factor * gap_w) ** 4 + saturate(h_factor * gap_h) ** 4) / 2)


def _edge_gaps(pair: Pair) -> Tensor:
    return ((pair.dx1.abs() + pair.dx2.abs()) / pair.target_w + (pair.dy1.abs() + pair.dy2.abs()) / pair.target_h) / 4


def _corner_distances(pair: Pair) -> Tensor:
    return (pair.dx1**2 + pair.dy1**2) + (pair.dx2**2 + pair.dy2**2)


def _root(square: Tensor) -> Tensor:
    return torch.where(square > MIN_SQUARE, square, MIN_SQUARE).sqrt()  # at 0 it has no gradient


def _wasserstein(pair: Pair) -> Tensor:
    square = _corner_distances(pair) / 2  # rho ** 2 + ((w - W) ** 2 + (h - H) ** 2) / 4
    return _root(square + gaussians.turn_in_wasserstein(pair) if pair.is_oriented else square)


def _bounded_log(x: Tensor) -> Tensor:
    return 1 - 1 / (1 + torch.log1p(x))


def _smooth_l1(x: Tensor, beta: float) -> Tensor:
    return torch.where(x.abs() < beta, x**2 / (2 * beta), x.abs() - beta / 2)


def _scaled_overlap(shift: Tensor, growth: Tensor, target_side: Tensor, ratio: Scalar) -> Tensor:
    half = 0.5 * ratio * growth
    low, high, zero = shift - half, shift + half, torch.zeros_like(shift)
    return torch.relu(ratio * target_side + torch.minimum(high, zero) - torch.maximum(low, zero))


def _power(x: Tensor, exponent: Scalar) -> Tensor:
    """Of x >= 0. At 0 the gradient is 0, where an exponent below 1 would make it infinite."""
    is_positive = x > MIN_SQUARE
    return torch.where(is_positive, torch.exp(exponent * torch.log(torch.where(is_positive, x, 1.0))), 0.0)


def _aspect_term(pair: Pair) -> Tensor:
    w, h, W, H = pair.w, pair.h, pair.target_w, pair.target_h
    angle = torch.atan((w * H - h * W) / (w * W + h * H))  # atan(w / h) - atan(W / H)
    v = 4 / math.pi**2 * angle**2
    alpha = (v / (1 - pair.plain_iou + v + ALPHA_EPS)).detach()
    return held_if_widened(pair, alpha * v)


# The prefixes. Two give an IoU that takes the place of pair.iou, and two a factor that is constant in the gradient.


def inner_iou(pair: Pair, ratio: Positive = 0.7) -> Tensor:
    if pair.is_oriented:  # shrinking both boxes gives the same IoU as moving them apart
        sides = pair.own_w, pair.own_h, pair.sin, pair.target_w, pair.target_h
        shared = shared_area(Placement(pair.dx / ratio, pair.dy / ratio, *sides))
        return shared / (pair.area + pair.target_w * pair.target_h - shared)
    overlap_w = _scaled_overlap(pair.dx, pair.dx2 - pair.dx1, pair.target_w, ratio)
    overlap_h = _scaled_overlap(pair.dy, pair.dy2 - pair.dy1, pair.target_h, ratio)
    shared = overlap_w * overlap_h
    return shared / (ratio * ratio * (pair.w * pair.h + pair.target_w * pair.target_h) - shared)


def focaler_iou(pair: Pair, low: NonNegative = 0.0, high: AboveLow = 0.95) -> Tensor:
    stretched = (pair.iou - low) / (high - low)
    return torch.where(pair.iou < low, 0.0, torch.where(pair.iou > high, 1.0, stretched))


def wise_factor(pair: Pair, running_mean: Positive, alpha: Positive = 1.9, delta: Positive = 3.0) -> Tensor:
    beta = (1 - pair.plain_iou).detach() / running_mean
    return beta / delta * alpha ** (delta - beta)


def focal_factor(pair: Pair, gamma: Positive = 0.5) -> Tensor:
    return _power(pair.plain_iou.detach(), gamma)


PREFIX_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "inner": inner_iou,
    "focaler": focaler_iou,
    "wise": wise_factor,
    "focal": focal_factor,
}


# The kinds.


@kind
@ranks
def smooth_ciou(
    pair: Pair,
    lambda_dist: NonNegative = 3.0,
    eps_shape: NonNegative = 0.1,
    diagonal: Literal["max", "enclosing"] = "max",
) -> Tensor:
    """Smooth CIoU: 1 - IoU, an exponential term for the centres' distance, and a log-ratio term for the shape.

    `lambda_dist` makes the distance term steeper, and `eps_shape` limits the shape term. `diagonal` scales the distance
    by the two larger sides ("max"), or by the box that encloses both ("enclosing").
    """
    far = distance(pair) if diagonal == "enclosing" else _distance_over_larger_sides(pair)
    r = _log_aspect(pair)
    return iou(pair) + saturate(lambda_dist * far) + _smooth_shape(pair, r**2, eps_shape)


@kind
@ranks
def iou(pair: Pair) -> Tensor:
    """1 - IoU. It has no gradient where the boxes do not overlap. https://arxiv.org/abs/1608.01471"""
    return 1 - pair.iou


@kind
@ranks
def giou(pair: Pair) -> Tensor:
    """Generalized IoU: adds the empty share of the enclosing box. https://arxiv.org/abs/1902.09630"""
    filled = pair.union / (pair.hull_w * pair.hull_h)
    return iou(pair) + (1 - filled)


@kind
@ranks
def diou(pair: Pair) -> Tensor:
    """Distance-IoU: adds the squared distance between the centres. https://arxiv.org/abs/1911.08287"""
    return iou(pair) + distance(pair)


@kind
@ranks
def ciou(pair: Pair) -> Tensor:
    """Complete IoU, YOLO's own loss: DIoU and a term for the aspect ratio. https://arxiv.org/abs/1911.08287"""
    return diou(pair) + _aspect_term(pair)


@kind
@ranks
def eiou(pair: Pair) -> Tensor:
    """Efficient IoU: DIoU and a term for each side. https://arxiv.org/abs/2101.08158"""
    sides = ((pair.w - pair.target_w) / pair.hull_w) ** 2 + ((pair.h - pair.target_h) / pair.hull_h) ** 2
    return diou(pair) + held_if_widened(pair, sides)


@kind
@ranks
def siou(pair: Pair) -> Tensor:
    """SIoU: its distance term prefers moving along the nearer axis. https://arxiv.org/abs/2205.12740"""
    return iou(pair) + _angled_distance(pair, 1.0) + _side_gaps(pair, 1.0, 1.0)


@kind
@ranks
def smooth_eiou(pair: Pair, lambda_dist: NonNegative = 3.0, eps_shape: NonNegative = 0.1) -> Tensor:
    """EIoU with Smooth CIoU's saturating terms and settings. This formula is our own."""
    r2 = torch.log(pair.w / pair.target_w) ** 2 + torch.log(pair.h / pair.target_h) ** 2
    return iou(pair) + saturate(lambda_dist * distance(pair)) + _smooth_shape(pair, r2, eps_shape)


@kind
@ranks
def smooth_siou(pair: Pair, lambda_dist: NonNegative = 3.0, eps_shape: NonNegative = 0.1) -> Tensor:
    """SIoU's distance term with Smooth CIoU's shape term and settings. This formula is our own."""
    r = _log_aspect(pair)
    return iou(pair) + _angled_distance(pair, lambda_dist) + _smooth_shape(pair, r**2, eps_shape)


@kind
def wiou(pair: Pair) -> Tensor:
    """Wise-IoU v1: 1 - IoU, times a factor that grows with the distance. https://arxiv.org/abs/2301.10051"""
    rho2 = pair.dx**2 + pair.dy**2
    c2 = pair.hull_w**2 + pair.hull_h**2
    return iou(pair) * torch.exp(rho2 / c2.detach())


@kind
def wiou_v3(pair: Pair, running_mean: Positive, alpha: Positive = 1.9, delta: Positive = 3.0) -> Tensor:
    """Wise-IoU v3: v1 with less weight on very good and very poor boxes. https://arxiv.org/abs/2301.10051

    `running_mean` is the recent mean of 1 - IoU. `alpha` and `delta` shape the weight.
    """
    return wiou(pair) * wise_factor(pair, running_mean, alpha, delta)


@kind
@ranks
def inner_ciou(pair: Pair, ratio: Positive = 0.7) -> Tensor:
    """CIoU with the IoU of both boxes scaled by `ratio` about their centres. https://arxiv.org/abs/2311.02877"""
    return ciou(pair) + (pair.iou - inner_iou(pair, ratio))


@kind
@ranks
def focaler_ciou(pair: Pair, low: NonNegative = 0.0, high: AboveLow = 0.95) -> Tensor:
    """CIoU with the IoU stretched from [`low`, `high`] to [0, 1]. https://arxiv.org/abs/2401.10525"""
    return ciou(pair) + (pair.iou - focaler_iou(pair, low, high))


@kind
@ranks
def shape_iou(pair: Pair, scale: NonNegative = 0.0) -> Tensor:
    """Shape-IoU: weighs each axis by the target's sides to the power `scale`. https://arxiv.org/abs/2312.17663"""
    a = 2 * torch.sigmoid(scale * torch.log(pair.target_w / pair.target_h))  # 2 W**scale / (W**scale + H**scale)
    b = 2 - a
    c2 = pair.hull_w**2 + pair.hull_h**2
    return iou(pair) + (b * pair.dx**2 + a * pair.dy**2) / c2 + _side_gaps(pair, b, a)


@kind
@ranks
def piou(pair: Pair) -> Tensor:
    """Powerful-IoU: adds the edges' distances, relative to the target. https://doi.org/10.1016/j.neunet.2023.11.041"""
    p = _edge_gaps(pair)
    return iou(pair) + saturate(p**2)


@kind
def piou_v2(pair: Pair, focus: Positive = 1.3) -> Tensor:
    """PIoU with most weight on middling boxes, set by `focus`. https://doi.org/10.1016/j.neunet.2023.11.041"""
    q = focus * torch.exp(-_edge_gaps(pair))
    return 3 * q * torch.exp(-(q**2)) * piou(pair)


@kind
@ranks
def mpdiou(pair: Pair, image_diagonal: Positive) -> Tensor:
    """MPDIoU: adds two corners' squared distances, over `image_diagonal` squared. https://arxiv.org/abs/2307.07662"""
    return iou(pair) + _corner_distances(pair) / (image_diagonal * image_diagonal)


@kind
@ranks
def nwd(pair: Pair, constant: Positive = 12.8) -> Tensor:
    """Normalized Wasserstein Distance. `constant` is in the boxes' unit. https://arxiv.org/abs/2110.13389"""
    return saturate(_wasserstein(pair) / constant)


@kind
@ranks
def alpha_iou(pair: Pair, power: Positive = 3.0) -> Tensor:
    """Alpha-IoU: 1 - IoU ** `power`, which puts more weight on good boxes. https://arxiv.org/abs/2110.13675"""
    return 1 - _power(pair.iou, power)


@kind
@ranks
def alpha_ciou(pair: Pair, power: Positive = 3.0) -> Tensor:
    """Alpha-CIoU: each of CIoU's three terms to the `power`. https://arxiv.org/abs/2110.13675"""
    return alpha_iou(pair, power) + _power(distance(pair), power) + _power(_aspect_term(pair), power)


@kind
@ranks
def probiou(pair: Pair) -> Tensor:
    """1 - ProbIoU, YOLO-OBB's own loss: the Hellinger distance of two Gaussians. https://arxiv.org/abs/2106.06072"""
    return _root(gaussians.squared_hellinger(pair))


@kind
@ranks
def gwd(pair: Pair) -> Tensor:
    """Gaussian Wasserstein Distance, relative to the boxes' size, as in MMRotate. https://arxiv.org/abs/2101.11952"""
    size = (pair.area.sqrt() * (pair.target_w * pair.target_h).sqrt()).sqrt()
    return _bounded_log(_wasserstein(pair) / size)


@kind
@ranks
def kld(pair: Pair) -> Tensor:
    """Kullback-Leibler Divergence of two Gaussians, as in MMRotate. https://arxiv.org/abs/2106.01883"""
    return _bounded_log(_root(gaussians.kullback_leibler(pair)))


@kind
def kfiou(pair: Pair) -> Tensor:
    """KFIoU: the Gaussians' overlap, at most 1/3, and Smooth L1 on the centres. https://arxiv.org/abs/2201.12558"""
    target_area = pair.target_w * pair.target_h
    shared = pair.area * (target_area / gaussians.joint_area(pair))
    centres = _smooth_l1(pair.dx / pair.target_w, 1 / 9) + _smooth_l1(pair.dy / pair.target_h, 1 / 9)
    return centres + (1 / 3 - shared / (pair.area + target_area - shared))
