"""The kernels as registered ops. An output that was not asked for is an empty vector."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .arguments import settle
from .backends.interface import LOSS, Inputs, Outputs, allocate, compute_dtype
from .options import Options, Scalar

_ARGUMENTS = (
    "Tensor pred, Tensor target, Tensor? weight, Tensor? mask, Tensor? lambda_dist, Tensor? eps_shape, "
    "Tensor? avg_factor, str kind, str box_format, str diagonal, str reduction, str backend"
)

LIBRARY = torch.library.Library("smoothciou", "DEF")
LIBRARY.define(f"box_loss({_ARGUMENTS}) -> (Tensor, Tensor)")
LIBRARY.define(f"run({_ARGUMENTS}, Tensor? upstream, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)")
box_loss = torch.ops.smoothciou.box_loss.default
run = torch.ops.smoothciou.run.default


def flatten(options: Options, inputs: Inputs) -> tuple[Any, ...]:
    def as_tensor(value: Scalar | None) -> Tensor | None:
        if value is None or isinstance(value, Tensor):
            return value
        # Of the ways to wrap a number, only this one does not make torch.compile specialise on its value.
        return torch.ones((), dtype=torch.float64, device=inputs.pred.device) * value

    smooth = options.kind == "smooth_ciou"
    settings = (inputs.lambda_dist, inputs.eps_shape) if smooth else (None, None)
    return (*inputs[:4], as_tensor(settings[0]), as_tensor(settings[1]), as_tensor(inputs.avg_factor), *options)


def unflatten(*arguments: Any) -> tuple[Options, Inputs]:
    """Checks everything again: a traced graph can be given tensors that were never seen in Python."""
    pred, target, weight, mask, lambda_dist, eps_shape, avg_factor, *choices = arguments
    options = Options(*choices).checked()
    settings = (0.0 if value is None else value for value in (lambda_dist, eps_shape))
    inputs = settle(options, pred, target, weight, mask, next(settings), next(settings), avg_factor)
    if inputs.pred is not pred or inputs.target is not target:
        raise ValueError("this graph was traced with floating-point pred and target of one shape, and needs them so")
    return options, inputs


def _filled(outputs: Outputs, inputs: Inputs) -> tuple[Tensor, ...]:
    dtype = compute_dtype(inputs.pred, inputs.target)
    return tuple(inputs.pred.new_empty(0, dtype=dtype) if output is None else output for output in outputs)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    *call, upstream, wanted = arguments
    options, inputs = unflatten(*call)
    if upstream is not None:
        shape = inputs.pred.shape[:-1] if options.reduction == "none" else ()
        if upstream.shape != shape or upstream.device != inputs.pred.device:
            raise ValueError(f"upstream must have shape {tuple(shape)} and be on {inputs.pred.device}, as the loss is")
    kernel = backends.choose(options.backend, inputs.pred.device)
    return _filled(kernel.run(options, inputs, upstream, tuple(wanted)), inputs)


def _fake_run(*arguments: Any) -> tuple[Tensor, ...]:
    options, inputs = unflatten(*arguments[:-2])
    return _filled(allocate(options, inputs, tuple(arguments[-1])), inputs)


LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
LIBRARY.impl("box_loss", lambda *call: _run(*call, None, LOSS)[:2], "CompositeExplicitAutograd")
torch.library.register_fake(run, _fake_run, lib=LIBRARY)
torch.library.register_fake(box_loss, lambda *call: _fake_run(*call, None, LOSS)[:2], lib=LIBRARY)
