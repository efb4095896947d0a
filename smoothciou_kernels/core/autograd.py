"""Sends a call down whichever of three routes is right for it.

- One `autograd.Function` over a plan, for every eager call on plain tensors.
- The registered ops, for compilers, tracers and tensor subclasses, which cannot see a raw pointer in use.
- The reference, for what the kernels do not compute: higher and forward derivatives, `torch.func`, and the
  gradients of weights and settings.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..kinds.registry import resolve
from . import backends, ops
from .arguments import made_exact, normalize, read_scalars
from .backends import reference
from .backends.interface import GRADIENTS, LOSS, LOSS_AND_GRAD, LOSS_AND_WIDE_GRAD, Inputs, Launch, compute_dtype
from .compat import is_batched, is_observed, is_transformed, quick_apply
from .options import OVERLAP, Options
from .plan import Plan, can_be_planned, key_of, plans

PLAIN = (Tensor, torch.nn.Parameter)


def loss(
    choices: tuple[Any, str, str, str],
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    avg_factor: Any,
    settings: dict[str, Any],
    with_grad: bool,
) -> Any:
    """`choices` are the kind, the box format, the reduction and the backend. `with_grad` adds pred's gradient."""
    key = inputs = None
    is_eager = not (is_observed() or is_transformed())
    if is_eager:
        try:
            key = key_of(choices, pred, target, weight, mask, avg_factor, settings)
            plan = plans[key]
            launch, inputs = plan.launch, plan.inputs(pred, target, weight, mask, avg_factor, settings)
        except (LookupError, AttributeError, TypeError, RuntimeError):
            pass  # a new key, or a bad argument, which is named below
    if inputs is None:
        floats = [made_exact(boxes, is_eager and type(boxes) is Tensor) for boxes in (pred, target)]
        if floats[0] is not pred or floats[1] is not target:
            found = loss(choices, floats[0], floats[1], weight, mask, avg_factor, settings, with_grad)
            dtype = compute_dtype(pred, target)
            return (found[0].to(dtype), found[1]) if with_grad else found.to(dtype)
        formula, numbers = resolve(choices[0]).bind(settings)
        options = Options(formula, *choices[1:]).checked()
        normalized = normalize(options, pred, target, weight, mask, numbers, avg_factor)
        if not (is_eager and all(type(tensor) in PLAIN for tensor in normalized.tensors())):
            return _intercepted(options, normalized, with_grad)
        launch = backends.prepare(options, normalized.settings, normalized.pred.device)
        inputs = read_scalars(options, normalized, launch.kernel)
        if not with_grad and (launch.kernel is reference.KERNEL or normalized.learns_more_than_boxes()):
            return reference.loss(options, normalized)
        if key and can_be_planned(launch, weight, avg_factor, *numbers):
            plans[key] = Plan(launch, settings)
        pred, target = inputs.pred, inputs.target
    if with_grad:
        return launch.run(inputs, None, LOSS_AND_GRAD)[::2]
    if is_grad_enabled() and (pred.requires_grad or target.requires_grad):
        return _apply(pred, target, launch, inputs)
    return launch.run(inputs, None, LOSS)[0]


def _op_serves(options: Options, pred: Tensor) -> bool:
    """A graph could not hold a user's function, so a tracer records that function's own operations."""
    if options.backend == "reference" or (options.backend == "auto" and not (pred.is_cuda or pred.is_cpu)):
        return False
    if options.formula.kind.built_in and options.reduction != OVERLAP and not is_transformed():
        return True
    if options.backend != "auto" and not is_dynamo_compiling():
        backends.choose(options.backend, pred.device)  # a named backend that cannot run still raises
    return False


def _intercepted(options: Options, inputs: Inputs, with_grad: bool) -> Any:
    if not _op_serves(options, inputs.pred):
        return (
            reference.run(options, inputs, None, LOSS_AND_GRAD)[::2] if with_grad else reference.loss(options, inputs)
        )
    if with_grad:
        return ops.run(*ops.flatten(options, inputs.detached()), None, [True, True, False])[::2]
    return ops.box_loss(*ops.flatten(options, inputs))[0]


class FusedLoss(torch.autograd.Function):
    """Backward launches again, with the upstream gradient: on a GPU that moves no more bytes than scaling a saved one.

    A CPU is bound by arithmetic, so there forward keeps the gradient. Either way it is rounded after scaling.
    """

    @staticmethod
    def forward(ctx: Any, pred: Tensor, target: Tensor, launch: Launch, inputs: tuple[Any, ...]) -> Any:  # type: ignore[override]
        _, _, weight, mask, settings, divisor = inputs
        if launch.replay and not target.requires_grad and (replayed := launch.replay(inputs)):
            value, count, saved, gradient = replayed
            ctx.state = launch, settings, divisor if count is None else count, None, None, gradient
            ctx.save_for_backward(*saved)
            return value
        keeps = launch.keeps_gradient and mask is None and not target.requires_grad
        value, count, grad, _ = launch.run(inputs, None, LOSS_AND_WIDE_GRAD if keeps else LOSS)
        ctx.state = launch, settings, divisor if count is None else count, grad, pred.dtype, None
        if launch.kernel.is_on_gpu:  # so that autograd notices if one is changed before backward
            scalars = [value for value in (*settings, divisor) if type(value) is not float]
            ctx.save_for_backward(pred, target, weight, mask, *scalars)
        else:
            ctx.save_for_backward(pred, target, weight, mask)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        launch, settings, divisor, grad, dtype, replayed = ctx.state
        if (
            is_observed()
            or is_grad_enabled()
            or is_transformed()
            or type(upstream) is not Tensor
            or is_batched(upstream)
        ):
            pred, target, weight, mask = ctx.saved_tensors[:4]
            saved = Inputs(pred, target, weight, mask, settings, divisor)
            return (*ops.box_gradients(launch.options, saved, upstream, ctx.needs_input_grad[:2]), None, None)
        if grad is not None:
            ctx.state = launch, settings, divisor, None, dtype, None  # it is given away; another backward computes anew
            return launch.scaled(grad, upstream, dtype), None, None, None
        tensors = ctx.saved_tensors
        if replayed and (grad := replayed(tensors, upstream)) is not None:
            return grad, None, None, None
        inputs = (*tensors[:4], settings, divisor)
        return (*launch.run(inputs, upstream, GRADIENTS[ctx.needs_input_grad[:2]])[2:], None, None)


_apply = quick_apply(FusedLoss)
