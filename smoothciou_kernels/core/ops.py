"""The kernels as registered ops. An output that was not asked for is an empty vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kinds.pair import Scalar
from ..kinds.registry import formula_named
from . import backends
from .arguments import normalize, read_scalars
from .backends import reference
from .backends.interface import LOSS, Inputs, Outputs, Wanted, compute_dtype, counts_rows
from .compat import is_batched, is_transformed
from .options import Options

# `settings` holds the kind's numbers in the order of its signature. `formula` is its name, then its choices.
_ARGUMENTS = (
    "Tensor pred, Tensor target, Tensor? weight, Tensor? mask, Tensor? settings, Tensor? avg_factor, "
    "str formula, str box_format, str reduction, str backend"
)
RUN_ARGUMENTS, RUN_RESULTS = "Tensor? upstream, bool[3] wanted", "(Tensor, Tensor, Tensor, Tensor)"

LIBRARY = torch.library.Library("smoothciou", "DEF")
LIBRARY.define(f"box_loss.v2({_ARGUMENTS}) -> (Tensor, Tensor)")
LIBRARY.define(f"run.v2({_ARGUMENTS}, {RUN_ARGUMENTS}) -> {RUN_RESULTS}")
box_loss = torch.ops.smoothciou.box_loss.v2
run = torch.ops.smoothciou.run.v2


def _as_tensor(value: Scalar, pred: Tensor) -> Tensor:
    # Of the ways to wrap a number, only this one does not make torch.compile specialise on its value.
    return torch.ones((), dtype=torch.float64, device=pred.device) * value


def flatten(options: Options, inputs: Inputs) -> tuple[Any, ...]:
    pred, target, weight, mask, numbers, avg_factor = inputs
    settings = torch.stack([_as_tensor(value, pred) for value in numbers]) if numbers else None
    if avg_factor is not None and not isinstance(avg_factor, Tensor):
        avg_factor = _as_tensor(avg_factor, pred)
    (kind, chosen), *choices = options  # torch 2.6 compiles neither a slice nor a property of a named tuple
    return (pred, target, weight, mask, settings, avg_factor, kind.name_with(chosen), *choices)


def _unflatten(*arguments: Any) -> tuple[Options, Inputs]:
    """Checks everything again: a traced graph can be given tensors that were never seen in Python."""
    pred, target, weight, mask, settings, avg_factor, formula, *choices = arguments
    options = Options(formula_named(formula), *choices).checked()
    numbers = () if settings is None else settings.unbind()
    if len(numbers) != len(options.formula.kind.numbers):
        raise ValueError(f"{formula} takes the settings {options.formula.kind.numbers}, not {len(numbers)} numbers")
    inputs = normalize(options, pred, target, weight, mask, numbers, avg_factor)
    if pred.shape != target.shape or not (pred.is_floating_point() and target.is_floating_point()):
        raise ValueError("this graph was traced with floating-point pred and target of one shape, and needs them so")
    return options, inputs


def _filled(outputs: Outputs, inputs: Inputs) -> tuple[Tensor, ...]:
    dtype = compute_dtype(inputs.pred, inputs.target)
    return tuple(inputs.pred.new_empty(0, dtype=dtype) if output is None else output for output in outputs)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    *call, upstream, wanted = arguments
    options, inputs = _unflatten(*call)
    if upstream is not None:
        shape = inputs.pred.shape[:-1] if options.reduction == "none" else ()
        if upstream.shape != shape or upstream.device != inputs.pred.device:
            raise ValueError(f"upstream must have shape {tuple(shape)} and be on {inputs.pred.device}, as the loss is")
    launch = backends.prepare(options, inputs.settings, inputs.pred.device)
    return _filled(launch.run(read_scalars(options, inputs, launch.kernel), upstream, Wanted(*wanted)), inputs)


def _fake_run(*arguments: Any) -> tuple[Tensor, ...]:
    (options, inputs), wanted = _unflatten(*arguments[:-2]), Wanted(*arguments[-1])
    pred, target, _, mask, _, avg_factor = inputs
    loss = pred.new_empty(pred.shape[:-1] if options.reduction == "none" else (), dtype=compute_dtype(pred, target))
    outputs = (loss, torch.empty_like(loss), pred.new_empty(pred.shape), target.new_empty(target.shape))
    kept = (wanted.loss, counts_rows(options, mask, avg_factor, wanted), wanted.pred, wanted.target)
    return _filled([output if keep else None for output, keep in zip(outputs, kept, strict=True)], inputs)


def _is_rare(upstream: Tensor) -> bool:
    """Whether this backward is itself differentiated, or batched."""
    return torch.is_grad_enabled() or is_transformed() or (not is_dynamo_compiling() and is_batched(upstream))


def box_gradients(options: Options, inputs: Inputs, upstream: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of pred and target, for a backward that something watches or transforms."""
    if _is_rare(upstream) or not options.formula.kind.built_in:
        return reference.gradients(
            lambda p, t: reference.loss(options, inputs._replace(pred=p, target=t)), inputs[:2], upstream, needs
        )
    grads = run(*flatten(options, inputs), upstream, [False, *needs])[2:]
    return [grad if need else None for grad, need in zip(grads, needs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    count = output[1]
    ctx.mark_non_differentiable(count)
    ctx.save_for_backward(*inputs[:5], count if count.dim() == 0 else inputs[5])
    ctx.choices = inputs[6:]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    tensors, choices, needs = ctx.saved_tensors, ctx.choices, ctx.needs_input_grad[:6]
    if _is_rare(upstream) or any(needs[2:]):
        grads = reference.gradients(
            lambda *given: reference.loss(*_unflatten(*given, *choices)), tensors, upstream, needs
        )
    else:
        found = run(*tensors, *choices, upstream, [False, *needs[:2]])[2:]
        grads = [grad if need else None for grad, need in zip((*found, *[None] * 4), needs, strict=True)]
    return (*grads, *[None] * len(choices))


LIBRARY.impl("run.v2", _run, "CompositeExplicitAutograd")
LIBRARY.impl("box_loss.v2", lambda *call: _run(*call, None, LOSS)[:2], "CompositeExplicitAutograd")
torch.library.register_fake(run, _fake_run, lib=LIBRARY)
torch.library.register_fake(box_loss, lambda *call: _fake_run(*call, None, LOSS)[:2], lib=LIBRARY)
torch.library.register_autograd(box_loss, _backward, setup_context=_save, lib=LIBRARY)
