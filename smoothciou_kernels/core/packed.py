"""A short cut for the commonest call, whose time at real sizes is nearly all Python.

That call reduces contiguous float32 boxes, with no weight or mask, and wants the gradient of `pred` alone.
Forward computes the gradient with the loss, and backward only scales it: in float32 that moves the same bytes
as running the kernel again. The host time above autograd's own is a third of the general route's.
"""

from typing import Any

import torch
from torch import Tensor, float32
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import autograd, backends
from .backends.interface import Inputs
from .options import MAX_SETTING, Options

_CPU = torch.device("cpu")


def loss(options: Options, pred: Tensor, target: Tensor, lambda_dist: object, eps_shape: object) -> Tensor | None:
    """None unless the call is that one, and valid."""
    if not (
        type(pred) is type(target) is Tensor
        and type(lambda_dist) is float
        and type(eps_shape) is float
        and 0.0 <= lambda_dist <= MAX_SETTING
        and 0.0 <= eps_shape <= MAX_SETTING
        and options.reduction != "none"
        and pred.dtype is target.dtype is float32
        and pred.requires_grad
        and not target.requires_grad
        and is_grad_enabled()
        and not (_len_torch_dispatch_stack() or _is_torch_function_mode_enabled() or _is_tracing())
        and not _are_functorch_transforms_active()
        and forward_ad._current_level < 0
    ):
        return None
    try:
        shape = pred.shape
        if shape != target.shape or shape[-1] != 4 or not (pred.is_contiguous() and target.is_contiguous()):
            return None
    except (IndexError, RuntimeError):  # a 0-d, nested or sparse tensor, which the general route names
        return None
    if pred.is_cpu and target.is_cpu:  # quicker than making device objects
        device = _CPU
    elif (device := pred.device) != target.device:
        return None
    run = backends.choose(options.backend, device).run_packed
    return None if run is None else _apply(pred, (run, options, target, pred.numel() // 4, lambda_dist, eps_shape))


class PackedBoxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        pred, (run, options, target, rows, lambda_dist, eps_shape) = arguments
        value, grad = run(options, pred, target, rows, lambda_dist, eps_shape)
        ctx.state = grad, options, lambda_dist, eps_shape
        ctx.save_for_backward(pred, target)
        return value

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, None]:
        upstream, (grad, options, lambda_dist, eps_shape) = upstreams[0], ctx.state
        if (
            is_dynamo_compiling()
            or is_grad_enabled()
            or type(upstream) is not Tensor
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or is_legacy_batchedtensor(upstream)
        ):
            pred, target = ctx.saved_tensors
            inputs = Inputs(pred, target, None, None, lambda_dist, eps_shape, None)
            return autograd.gradients(options, inputs, upstream, (True, *[False] * 6), None)[0], None
        if grad is None:  # an earlier backward gave it away
            pred, target = ctx.saved_tensors
            grad = autograd.loss_and_grad(options, Inputs(pred, target, None, None, lambda_dist, eps_shape, None))[1]
        ctx.state = None, options, lambda_dist, eps_shape
        if not grad.is_cpu:
            return grad * upstream, None  # not in place: a graph may replay this twice for one forward
        return grad if upstream.item() == 1.0 else grad.mul_(upstream), None


# Function.apply only adds torch.func's handling, which `loss` has ruled out.
_apply = super(torch.autograd.Function, PackedBoxLoss).apply  # type: ignore[misc]
