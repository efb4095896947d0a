"""The losses in plain PyTorch, differentiated by autograd: the oracle for the kernels. See docs/losses.md."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..options import Options, Scalar
from .interface import LOSS, Inputs, Kernel, Outputs, Wanted, compute_dtype

MIN_SCALE = 1e-8
MIN_SIDE_RATIO = 1e-4
MIN_DIAGONAL_RATIO = 1e-12
ALPHA_EPS = 1e-7
MAX_COORDINATE = 1e9


class Pair(NamedTuple):
    """Lengths hold x and y in their last dimension. `shift` is between the centres."""

    side: Tensor
    target_side: Tensor
    shift: Tensor
    hull: Tensor
    union: Tensor
    iou: Tensor
    k: Tensor
    narrow: Tensor  # where the predicted side was widened
    shortfall: Tensor  # by how much it was collapsed or inverted, in target sizes


def measure(pred: Tensor, target: Tensor, box_format: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Both boxes' sides, then prediction minus target for the low edges, the high edges and the centres."""
    (p0, p1), (t0, t1) = pred.chunk(2, -1), target.chunk(2, -1)
    first, second = p0 - t0, p1 - t1
    if box_format == "xyxy":
        return p1 - p0, t1 - t0, first, second, (first + second) / 2
    if box_format == "cxcywh":
        return p1, t1, first - second / 2, first + second / 2, first
    return p1, t1, first, first + second, first + second / 2


def area(sides: Tensor) -> Tensor:
    width, height = sides.unbind(-1)
    return width * height


def hull_gap(pair: Pair) -> Tensor:
    return 1 - pair.union / area(pair.hull)


def distance(pair: Pair, diagonal: str) -> Tensor:
    span = pair.hull if diagonal == "enclosing" else torch.maximum(pair.side, pair.target_side)
    rho2, c2 = pair.shift.square().sum(-1), span.square().sum(-1)
    return rho2 / torch.maximum(c2, MIN_DIAGONAL_RATIO * rho2.detach())


def log_shape(pair: Pair, eps_shape: Scalar) -> Tensor:
    (w, h), (W, H) = pair.side.unbind(-1), pair.target_side.unbind(-1)
    r = torch.log((w / h) / (W / H))
    v = r * r / (1 + eps_shape * r * r)
    alpha = v / (pair.k + v + ALPHA_EPS)
    return alpha * v


def angle_shape(pair: Pair) -> Tensor:
    (w, h), (W, H) = pair.side.unbind(-1), pair.target_side.unbind(-1)
    v = 4 / math.pi**2 * (torch.atan2(w, h) - torch.atan2(W, H)).square()
    alpha = v / (pair.k + v + ALPHA_EPS)
    return alpha.detach() * v


def pair_of(pred: Tensor, target: Tensor, box_format: str) -> Pair:
    raw_side, raw_target_side, low, high, shift = measure(pred, target, box_format)
    zero = shift.new_zeros(())

    scale = raw_target_side.detach().abs().amax(-1, keepdim=True).clamp(min=MIN_SCALE)
    min_side = MIN_SIDE_RATIO * scale
    narrow, target_narrow = raw_side < min_side, raw_target_side < min_side
    side = torch.where(narrow, min_side, raw_side)
    target_side = torch.where(target_narrow, min_side, raw_target_side)
    low = torch.where(narrow | target_narrow, shift - (side - target_side) / 2, low)
    high = torch.where(narrow | target_narrow, shift + (side - target_side) / 2, high)
    shortfall = torch.relu(torch.where(target_narrow, torch.maximum(raw_target_side, zero), min_side) - raw_side)

    intersection = area(torch.relu(target_side + torch.minimum(high, zero) - torch.maximum(low, zero)))
    hull = target_side + torch.maximum(high, zero) - torch.minimum(low, zero)
    union = area(side) + area(target_side) - intersection
    iou = intersection / union
    k = 1 - iou
    k = k - k.detach().clamp(max=0)  # rounding can leave it just under 0
    return Pair(side, target_side, shift, hull, union, iou, k, narrow, shortfall / scale)


def pair_loss(pred: Tensor, target: Tensor, options: Options, lambda_dist: Scalar, eps_shape: Scalar) -> Tensor:
    # 1, or NaN where an input is not finite: the row's loss and all of its gradient are then NaN.
    sound = 1 + (0 * (pred - target).detach()).sum(-1, keepdim=True)
    pair = pair_of(pred * sound, target * sound, options.box_format)

    def held_if_narrow(shape: Tensor) -> Tensor:
        return torch.where(pair.narrow.any(-1), shape.detach(), shape)

    value = pair.k + torch.log1p(pair.shortfall).sum(-1)
    if options.kind == "smooth_ciou":
        value = value + (1 - torch.exp(-lambda_dist * distance(pair, options.diagonal)))
        value = value + held_if_narrow(log_shape(pair, eps_shape))
    if options.kind == "giou":
        value = value + hull_gap(pair)
    if options.kind in ("diou", "ciou"):
        value = value + distance(pair, "enclosing")
    if options.kind == "ciou":
        value = value + held_if_narrow(angle_shape(pair))
    return torch.where((pred - target == 0).all(-1), 0, value)


def loss(options: Options, inputs: Inputs) -> Tensor:
    pred, target, weight, mask, lambda_dist, eps_shape, divisor = inputs
    dtype = compute_dtype(pred, target)
    pred, target = pred.to(dtype), target.to(dtype)
    lambda_dist, eps_shape = (x.to(dtype) if isinstance(x, Tensor) else x for x in (lambda_dist, eps_shape))
    kept = mask
    if weight is not None:
        weight = weight.to(dtype).reshape(pred.shape[:-1])
        weight = weight if mask is None else torch.where(mask, weight, 0)
        # A row of weight 0 stays if it can do no harm, since its loss is that weight's gradient.
        harmless = (torch.maximum(pred.abs(), target.abs()) <= MAX_COORDINATE).all(-1) | (weight != 0)
        kept = harmless if mask is None else harmless & mask
    if kept is not None:
        pred, target = torch.where(kept[..., None], pred, 0), torch.where(kept[..., None], target, 0)
    rows = pair_loss(pred, target, options, lambda_dist, eps_shape)
    rows = rows if weight is None else rows * weight
    if options.reduction != "mean":
        return rows if options.reduction == "none" else rows.sum()
    if divisor is None:
        divisor = rows.numel() if mask is None else mask.sum()
    divisor = divisor.to(dtype) if isinstance(divisor, Tensor) else rows.new_ones(()) * divisor
    return rows.sum() / torch.where(divisor == 0, math.inf, divisor)


def gradients(options: Options, inputs: Inputs, upstream: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """A backward pass for the inputs that need one, itself differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the inputs apart where one was computed from another.
        values: list[Any] = list(inputs)
        values = [value.view_as(value) if need else value for value, need in zip(values, needs, strict=True)]
        sources = [value for value, need in zip(values, needs, strict=True) if need]
        value = loss(options, Inputs(*values))
        if not value.requires_grad:  # only settings that this kind ignores were asked about
            return tuple(torch.zeros_like(x) if need else None for x, need in zip(values, needs, strict=True))
        found = iter(torch.autograd.grad(value, sources, upstream, create_graph=create_graph, materialize_grads=True))
    return tuple(next(found) if need else None for need in needs)


class ReferenceKernel(Kernel):
    name = "reference"
    detail = "plain PyTorch"

    def run(self, options: Options, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        given = Inputs(*inputs).detached()
        if wanted == LOSS:
            value = loss(options, given).contiguous()
            if given.mask is not None and given.avg_factor is None and options.reduction == "mean":
                return value, given.mask.sum().to(value.dtype), None, None
            return value, None, None, None
        # torch.func differentiates even inside a registered op, where autograd is switched off.
        value, pull_back = torch.func.vjp(lambda p, t: loss(options, Inputs(p, t, *given[2:])), *given[:2])[:2]
        grads = pull_back(torch.ones_like(value) if upstream is None else upstream)
        kept = [result.contiguous() if want else None for result, want in zip((value, *grads), wanted, strict=True)]
        return kept[0], None, kept[1], kept[2]


KERNEL = ReferenceKernel()
