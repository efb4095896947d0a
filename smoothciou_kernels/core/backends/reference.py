"""The losses in plain PyTorch, differentiated by autograd: the oracle for the kernels. See docs/losses.md."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...codegen.tracer import is_rowwise
from ...kinds.oriented import Placement, oriented_pair
from ...kinds.pair import MAX_SETTING, Pair, Scalar
from ..compat import is_observed, is_transformed, run_while_compiling
from ..options import GEOMETRIES, OVERLAP, Options
from .interface import LOSS, Inputs, Kernel, Launch, Outputs, Wanted, compute_dtype, counts_rows

MIN_SCALE = 1e-8
MIN_SIDE_RATIO = 1e-4
MIN_SCORED_RATIO = 1e-8  # a score needs no gradient, so it leaves thinner boxes as they are
MAX_COORDINATE = 1e9
run_while_compiling(is_rowwise)  # Dynamo cannot follow the tracer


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


def _quarter_turns(angle: Tensor, radians: float) -> tuple[Tensor, Tensor]:
    """The nearest number of quarter turns, and the radians that are left."""
    quarter = math.pi / 2 / radians
    whole = (angle.detach() * (1 / quarter) + 0.5).floor()
    return whole, (angle - whole * quarter) * radians


def place(pred: Tensor, target: Tensor, box_format: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of oriented boxes, along the target's axes: both boxes' sides, the centres' difference, and the turn's sine.

    It works in float64, since float32 would misplace a 1:1000 box by 1e-5 of its width.
    """
    wide, radians = torch.float32 if pred.is_mps else torch.float64, GEOMETRIES[box_format].radians
    x, y, _, _, turn = (pred.to(wide) - target.to(wide)).unbind(-1)
    target_turns, angle = _quarter_turns(target[..., 4].to(wide), radians)
    turns, turn = _quarter_turns(turn, radians)
    side, target_side = [
        torch.where(whole[..., None] % 2 == 1, boxes[..., 2:4].flip(-1), boxes[..., 2:4])
        for boxes, whole in ((pred, turns + target_turns), (target, target_turns))
    ]
    shift = torch.stack((angle.cos() * x + angle.sin() * y, angle.cos() * y - angle.sin() * x), -1)
    return side, target_side, shift.to(pred.dtype), turn.sin().to(pred.dtype)


def _are_identical(pred: Tensor, target: Tensor, box_format: str) -> Tensor:
    if not GEOMETRIES[box_format].is_oriented:
        return (pred - target == 0).all(-1)
    side, target_side, shift, sin = place(pred, target, box_format)
    return ((side - target_side == 0) & (shift == 0)).all(-1) & (sin == 0)


def _upright_pair(side: Tensor, target_side: Tensor, low: Tensor, high: Tensor, shift: Tensor, widened: Tensor) -> Pair:
    zero, own_area = shift.new_zeros(()), area(side)
    intersection = area(torch.relu(target_side + torch.minimum(high, zero) - torch.maximum(low, zero)))
    hull = target_side + torch.maximum(high, zero) - torch.minimum(low, zero)
    union = own_area + area(target_side) - intersection
    iou = intersection / union
    iou = iou - (iou.detach() - 1).clamp(min=0)  # rounding can leave it just over 1
    lengths = [length for both in (shift, side, target_side, hull, low, high) for length in both.unbind(-1)]
    no_turn = torch.zeros_like(iou)
    fields: list[Any] = [iou, union, *lengths, iou, widened, own_area, no_turn, *lengths[2:4], no_turn, False]
    return Pair(*fields)


def pair_of(pred: Tensor, target: Tensor, box_format: str, scores: bool = False) -> tuple[Pair, Tensor]:
    """The pair, and the term that pushes a collapsed or inverted prediction back out. Lengths hold x and y.

    If it `scores`, the second result says instead where a box has no area. The IoU is 0 there.
    """
    is_oriented = GEOMETRIES[box_format].is_oriented
    if is_oriented:
        raw_side, raw_target_side, shift, sin = place(pred, target, box_format)
    else:
        raw_side, raw_target_side, low, high, shift = measure(pred, target, box_format)

    scale = raw_target_side.detach().abs().amax(-1, keepdim=True).clamp(min=MIN_SCALE)
    min_side = (MIN_SCORED_RATIO if scores else MIN_SIDE_RATIO) * scale
    narrow, target_narrow = raw_side < min_side, raw_target_side < min_side
    side = torch.where(narrow, min_side, raw_side)
    target_side = torch.where(target_narrow, min_side, raw_target_side)
    if is_oriented:
        lengths = [*shift.unbind(-1), *side.unbind(-1), sin, *target_side.unbind(-1)]
        pair = oriented_pair(Placement(*lengths), narrow.any(-1))
    else:
        widened, half = narrow | target_narrow, (side - target_side) / 2
        low, high = torch.where(widened, shift - half, low), torch.where(widened, shift + half, high)
        pair = _upright_pair(side, target_side, low, high, shift, narrow.any(-1))

    if scores:
        is_empty = (torch.minimum(raw_side, raw_target_side) <= 0).any(-1)
        iou = pair.iou.masked_fill(is_empty, 0)
        fields: list[Any] = [iou if field is pair.iou else field for field in pair]  # and plain_iou
        return Pair(*fields), is_empty
    wanted = torch.where(target_narrow, torch.maximum(raw_target_side, shift.new_zeros(())), min_side)
    return pair, torch.log1p(torch.relu(wanted - raw_side) / scale).sum(-1)


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(like.device, like.dtype)
    # torch.compile would specialise on the value given to `new_full`.
    return like.new_ones(()) * value if is_dynamo_compiling() else like.new_full((), value)


def pair_loss(pred: Tensor, target: Tensor, options: Options, settings: Sequence[Scalar]) -> Tensor:
    """Each pair's loss or, under OVERLAP, its score."""
    formula, scores = options.formula, options.reduction == OVERLAP
    # 1, or NaN where an input is not finite or a setting is out of range: the row's loss and gradient are then NaN.
    sound = 1 + (0 * (pred - target).detach()).sum(-1, keepdim=True)
    numbers = [_as_tensor(value, pred) for value in settings]
    if any(isinstance(value, Tensor) for value in settings):
        named = formula.named(numbers)
        for name, allowed in formula.kind.ranges.items():
            sound = torch.where(allowed.holds(named[name], named), sound, math.nan)
    pair, extra = pair_of(pred * sound, target * sound, options.box_format, scores)
    value = formula.evaluate(pair, numbers)
    if not formula.kind.built_in:
        if not isinstance(value, Tensor) or value.shape != extra.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"kind {formula.kind.name} must return one loss for each pair, as pair.iou has, not {found}"
            )
        value = value * sound[..., 0]
    identical = _are_identical(pred.detach(), target.detach(), options.box_format)
    if scores:
        return torch.where(identical, ~extra, 1 - value)
    return torch.where(identical, 0, value + extra) if formula.kind.built_in else value + extra


def _kept_losses(pred: Tensor, target: Tensor, kept: Tensor, options: Options, settings: Sequence[Scalar]) -> Tensor:
    """A dropped row gets identical boxes, on which our kinds are 0, or for a user's kind an ordinary pair."""
    built_in = options.formula.kind.built_in
    filler = 0 if built_in else torch.arange(2, 2 + pred.shape[-1], dtype=pred.dtype, device=pred.device) ** 2
    pred, target = torch.where(kept[..., None], pred, filler), torch.where(kept[..., None], target, 1.25 * filler)
    rows = pair_loss(pred, target, options, settings)
    return rows if built_in else torch.where(kept, rows, 0)


def _losses_alone(pred: Tensor, target: Tensor, kept: Tensor, options: Options, settings: Sequence[Scalar]) -> Tensor:
    """For a function that may take a statistic of the batch. Selecting its rows waits for the device."""
    index = kept.flatten().nonzero()[:, 0]
    if not is_observed() and not len(index):  # no rows have no mean and no maximum
        return _kept_losses(pred, target, kept, options, settings)
    pred, target = (boxes.reshape(-1, boxes.shape[-1]).index_select(0, index) for boxes in (pred, target))
    rows = pair_loss(pred, target, options, settings)
    return rows.new_zeros(kept.numel()).index_copy(0, index, rows).view(kept.shape)


def loss(options: Options, inputs: Inputs) -> Tensor:
    pred, target, weight, mask, settings, divisor = inputs
    dtype = compute_dtype(pred, target)
    pred, target, formula = pred.to(dtype), target.to(dtype), options.formula
    kept = counted = mask
    if weight is not None:
        weight = weight.to(dtype).reshape(pred.shape[:-1])
        weight = weight if mask is None else torch.where(mask, weight, 0)
        kept = counted = weight != 0
        if weight.requires_grad or is_transformed():
            # A row of weight 0 then stays if it can do no harm, since its loss is that weight's gradient.
            kept = kept | (torch.maximum(pred.abs(), target.abs()) <= MAX_COORDINATE).all(-1)
            kept = kept if mask is None else kept & mask
    if kept is None or counted is None:
        rows = pair_loss(pred, target, options, settings)
    elif formula.kind.built_in or is_rowwise(formula.kind.function, formula.choices):
        rows = _kept_losses(pred, target, kept, options, settings)
    else:
        rows = _losses_alone(pred, target, counted, options, settings)
        if kept is not counted:
            rows = torch.where(counted, rows, _losses_alone(pred, target, kept, options, settings))
    rows = rows if weight is None else rows * weight
    if options.reduction != "mean":
        return rows.sum() if options.reduction == "sum" else rows
    if isinstance(divisor, Tensor):
        divisor = torch.where((divisor >= 0) & (divisor.to(dtype) <= MAX_SETTING), divisor.to(dtype), math.nan)
    else:
        divisor = _as_tensor(divisor if divisor is not None else rows.numel() if mask is None else mask.sum(), rows)
    return rows.sum() / torch.where(divisor == 0, math.inf, divisor)


def gradients(
    loss_of: Callable[..., Tensor], values: Sequence[Any], upstream: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """A backward pass for the values that need one, itself differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the values apart where one was computed from another.
        values = [value.view_as(value) if need else value for value, need in zip(values, needs, strict=True)]
        sources = [value for value, need in zip(values, needs, strict=True) if need]
        found = iter(
            torch.autograd.grad(loss_of(*values), sources, upstream, create_graph=create_graph, materialize_grads=True)
        )
    return [next(found) if need else None for need in needs]


def run(options: Options, inputs: Inputs, upstream: Tensor | None, wanted: Wanted) -> Outputs:
    """As `Launch.run`."""
    given = inputs.detached()
    if wanted == LOSS:
        value = loss(options, given).contiguous()
        if given.mask is not None and counts_rows(options, given.mask, given.avg_factor, wanted):
            return value, given.mask.sum().to(value.dtype), None, None
        return value, None, None, None
    # torch.func differentiates even inside a registered op, where autograd is switched off.
    pred, target, weight, mask, settings, avg_factor = given
    rest = weight, mask, settings, avg_factor
    value, pull_back = torch.func.vjp(lambda p, t: loss(options, Inputs(p, t, *rest)), pred, target)[:2]
    grads = pull_back(torch.ones_like(value) if upstream is None else upstream)
    wants = wanted.loss, wanted.pred, wanted.target
    kept = [result.contiguous() if want else None for result, want in zip((value, *grads), wants, strict=True)]
    return kept[0], None, kept[1], kept[2]


class ReferenceLaunch(Launch):
    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        return run(self.options, Inputs(*inputs), upstream, wanted)


class ReferenceKernel(Kernel):
    """It is never planned, since autograd has to see its operations."""

    name = "reference"
    detail = "plain PyTorch"

    def prepare(self, options: Options, settings: Sequence[Scalar]) -> Launch:
        return ReferenceLaunch(self, options)


KERNEL = ReferenceKernel()
