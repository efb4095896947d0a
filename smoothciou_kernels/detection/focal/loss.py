"""Chooses between the Triton and PyTorch forms of the focal loss, and connects them to autograd."""

import importlib
import math
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._checks import checked_number
from ...core import backends
from ...core.backends import verify
from ...core.backends.layout import readable
from . import pytorch
from .pytorch import IGNORED, Focal

_MOST_IN_A_GROUP = 2**30  # the kernel counts a group's logits in 32 bits


def _compare(form: Any, device: torch.device, dtype: torch.dtype, has_targets: bool, focal: Focal) -> None:
    focal = focal._replace(gamma=1.5, negative=0.75, positive=0.25)
    for seed in range(2):
        noise = torch.rand(2, 220, 7, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        logits, labels = (8 * noise[..., 2:] - 5).to(dtype), (7 * noise[..., 0]).long() + IGNORED
        given = logits, labels, noise[..., 1].clone() if has_targets else None, noise[:, 0, 1] + 1
        *placed, upstream = (None if part is None else part.to(device) for part in given)
        exact = logits.float(), labels, given[2], focal
        verify.require_close("the loss", form.sums(*placed, focal), pytorch.sums(*exact))
        verify.require_close("a gradient", form.gradient(*placed, focal, upstream), pytorch.gradient(*exact, given[3]))


def _form(logits: Tensor, has_targets: bool, focal: Focal, backend: str) -> ModuleType:
    kernel = backends.choose(backend, logits.device)
    if kernel.name != "triton" or logits.dtype == torch.float64 or not 0 < logits.shape[1:].numel() <= _MOST_IN_A_GROUP:
        return pytorch
    form = importlib.import_module(".triton", __package__)
    variant = "the focal loss", logits.dtype, has_targets, focal.varifocal, focal.detached
    compare = partial(_compare, form, kernel.device, logits.dtype, has_targets, focal)
    return form if verify.verified(kernel, variant, compare, backend) else pytorch


class _FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal, form: Any) -> Tensor:
        ctx.save_for_backward(logits, labels, targets)
        ctx.focal, ctx.form, ctx.kept = focal, form, ()
        if form is pytorch and ctx.needs_input_grad[0] and pytorch.keeps_gradient(logits):
            ctx.kept = (torch.empty_like(logits),)
        return form.sums(logits, labels, targets, focal, *ctx.kept)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the fused focal loss has no second derivative: leave out create_graph")
        kept, ctx.kept = ctx.kept, ()  # it is given away, so another backward computes it anew
        return ctx.form.gradient(*ctx.saved_tensors, ctx.focal, upstream, *kept), None, None, None, None


@torch.compiler.disable
def focal_sums(logits: Tensor, labels: Tensor, focal: Focal, backend: str, targets: Tensor | None = None) -> Tensor:
    """The sum of the focal loss over each group of logits, such as a decoder layer or an image.

    Args:
        logits: (groups, rows, classes).
        labels: (groups, rows), int64. Each is a class, BACKGROUND or IGNORED. The caller checks their range.
        focal: which variant of the loss.
        backend: as in `box_loss`.
        targets: (groups, rows), the target of each row's class, if it is not 1. They get no gradient.

    Returns:
        (groups,), in float32, or float64 if the logits are.
    """
    form = _form(logits, targets is not None, focal, backend)
    targets = None if targets is None else readable(targets.detach() if form is pytorch else targets.detach().float())
    return _FocalLoss.apply(readable(logits), readable(labels), targets, focal, form)


@torch.compiler.disable
def focal_loss(
    logits: Tensor, classes: Tensor, alpha: float = 0.25, gamma: float = 2.0, *, backend: str = "auto"
) -> Tensor:
    """The sum of RetinaNet's sigmoid focal loss. It is one kernel each way, and builds no one-hot tensor.

    Args:
        logits: (..., classes).
        classes: (...,) integers. -1 is the background, and a row of -2 is ignored. Any other class that is out of range
            raises an error on a CPU. On a GPU, where an error would need a sync, it makes the loss and gradient NaN.
        alpha: the weight of the positives. The negatives get 1 - alpha. With -1, both get 1.
        gamma: the focusing exponent.
        backend: as in `box_loss`.

    Returns:
        A scalar in float32, or in float64 if the logits are.

    >>> round(focal_loss(torch.zeros(2, 3), torch.tensor([1, -1])).item(), 4)
    0.6931
    """
    if not (isinstance(logits, Tensor) and isinstance(classes, Tensor)):
        raise TypeError(f"logits and classes must be tensors, not {type(logits).__name__} and {type(classes).__name__}")
    focal = Focal.balanced(checked_number("alpha", alpha, -1, 1), checked_number("gamma", gamma))
    are_integers = not (classes.is_floating_point() or classes.is_complex() or classes.dtype == torch.bool)
    if not (logits.is_floating_point() and are_integers and logits.device == classes.device):
        found = f"{logits.dtype} on {logits.device} and {classes.dtype} on {classes.device}"
        raise ValueError(f"logits must be floats and classes integers, on one device, not {found}")
    if logits.shape[:-1] != classes.shape or logits.shape[-1:] in ((), (0,)):
        found = f"{tuple(logits.shape)} and {tuple(classes.shape)}"
        raise ValueError(f"logits must have shape (..., classes) and classes (...,), not {found}")
    count, given = logits.shape[-1], classes.long().reshape(1, classes.numel())
    labels = given.clamp(IGNORED, count - 1)
    is_wrong = (labels != given).any()
    if is_wrong.is_cpu and is_wrong:
        raise ValueError(f"a class must be from 0 to {count - 1}, or -1 or -2, not {given[labels != given][0]}")
    total = focal_sums(logits.reshape(1, classes.numel(), count), labels, focal, backend).view(())
    return total if is_wrong.is_cpu else total * torch.where(is_wrong, math.nan, 1.0)
