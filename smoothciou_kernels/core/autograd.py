"""Connects the kernels to autograd, by whichever of three routes is right for a call.

- A plain `autograd.Function`, which costs the least host time.
- The registered ops, for compilers, tracers and tensor subclasses, which cannot see a raw pointer in use.
- The reference, for what the kernels do not compute: higher and forward derivatives, `torch.func`, and the
  gradients of weights and settings.

Backward runs the kernel again with the upstream gradient. That never moves more bytes than scaling a saved
gradient would, and a half-precision gradient is rounded only after loss scaling.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from . import backends, ops
from .backends import reference
from .backends.interface import LOSS, LOSS_AND_GRAD, Inputs, Kernel
from .options import Options

_PLAIN = frozenset((Tensor, torch.nn.Parameter, float, type(None)))


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed(values: Sequence[object]) -> bool:
    """Whether something needs to see, as an op, what is done with these values."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()  # as under make_fx(pre_dispatch=True)
        or torch._C._is_tracing()
        or not _PLAIN.issuperset(map(type, values))
    )


def _needs_reference(options: Options, pred: Tensor) -> bool:
    if options.backend == "reference":
        return True
    if options.backend == "auto" and not (pred.is_cuda or pred.is_cpu):
        return True
    if not is_transformed():
        return False
    if options.backend != "auto" and not torch.compiler.is_compiling():
        backends.choose(options.backend, pred.device)  # a named backend that cannot run still raises
    return True


def loss(options: Options, inputs: Inputs) -> Tensor:
    pred = inputs.pred
    if _needs_reference(options, pred):
        return reference.loss(options, inputs)
    if is_observed(inputs):
        return ops.box_loss(*ops.flatten(options, inputs))[0]
    kernel = backends.choose(options.backend, pred.device)
    if kernel is reference.KERNEL:
        return reference.loss(options, inputs)
    return BoxLoss.apply(*inputs, options, kernel)


def loss_and_grad(options: Options, inputs: Inputs) -> tuple[Tensor, Tensor]:
    if _needs_reference(options, inputs.pred):
        value, _, grad, _ = reference.KERNEL.run(options, inputs, None, LOSS_AND_GRAD)
    elif is_observed(inputs):
        value, _, grad, _ = ops.run(*ops.flatten(options, inputs.detached()), None, list(LOSS_AND_GRAD))
    else:
        value, _, grad, _ = backends.choose(options.backend, inputs.pred.device).run(
            options, inputs, None, LOSS_AND_GRAD
        )
    assert value is not None and grad is not None
    return value, grad


def _save(ctx: Any, options: Options, inputs: Sequence[Any], count: Tensor | None) -> None:
    pred, target, weight, mask, lambda_dist, eps_shape, avg_factor = inputs
    ctx.options = options
    if isinstance(lambda_dist, float) and isinstance(eps_shape, float) and not isinstance(avg_factor, Tensor):
        ctx.numbers = (lambda_dist, eps_shape, avg_factor)
        ctx.save_for_backward(pred, target, weight, mask, count)
    else:
        settings = (lambda_dist, eps_shape, avg_factor)
        ctx.numbers = tuple(None if isinstance(value, Tensor) else value for value in settings)
        tensors = (value if isinstance(value, Tensor) else None for value in settings)
        ctx.save_for_backward(pred, target, weight, mask, count, *tensors)


def gradients(
    options: Options, inputs: Inputs, upstream: Tensor, needs: Sequence[bool], kernel: Kernel | None
) -> tuple[Tensor | None, ...]:
    """The gradients of the seven inputs. Without a kernel, they come through the registered op."""
    if torch.is_grad_enabled() or True in needs[2:] or is_transformed() or _is_batched(upstream):
        return reference.gradients(options, inputs, upstream, needs)
    wanted = (False, needs[0], needs[1])
    if kernel is None or is_observed((upstream,)):
        _, _, grad_pred, grad_target = ops.run(*ops.flatten(options, inputs), upstream, list(wanted))
    else:
        _, _, grad_pred, grad_target = kernel.run(options, inputs, upstream, wanted)
    return grad_pred if needs[0] else None, grad_target if needs[1] else None, None, None, None, None, None


def _backward(ctx: Any, upstream: Tensor, kernel: Kernel | None) -> tuple[Tensor | None, ...]:
    settings = ctx.numbers
    pred, target, weight, mask, count, *tensors = ctx.saved_tensors
    if tensors:
        settings = [number if tensor is None else tensor for number, tensor in zip(settings, tensors, strict=True)]
    lambda_dist, eps_shape, avg_factor = settings
    inputs = Inputs(pred, target, weight, mask, lambda_dist, eps_shape, avg_factor if count is None else count)
    return gradients(ctx.options, inputs, upstream, ctx.needs_input_grad[:7], kernel)


def _is_batched(upstream: Tensor) -> bool:
    """True under `autograd.grad(is_grads_batched=True)`, which `jacobian(vectorize=True)` uses."""
    return not torch.compiler.is_compiling() and is_legacy_batchedtensor(upstream)


class BoxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, options, ctx.kernel = arguments[:7], arguments[7], arguments[8]
        value, count, _, _ = ctx.kernel.run(options, inputs, None, LOSS)
        _save(ctx, options, inputs, count)
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, upstream[0], ctx.kernel), None, None)


def _setup_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options, settled = ops.unflatten(*inputs)
    ctx.mark_non_differentiable(output[1])
    _save(ctx, options, settled, output[1] if output[1].dim() == 0 else None)


def _op_backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward(ctx, upstream, None), *[None] * len(Options._fields))


torch.library.register_autograd(ops.box_loss, _op_backward, setup_context=_setup_op, lib=ops.LIBRARY)
