"""Chooses between the Triton and PyTorch forms of the focal loss, and connects them to autograd."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...core import backends
from ...core.backends import gpu, verify
from ...core.backends.interface import FailedError, Kernel
from . import pytorch
from .pytorch import IGNORED, Focal

_MOST_IN_A_GROUP = 2**30  # the kernel counts a group's logits in 32 bits
_failures: dict[tuple[Any, ...], str | None] = {}  # for each variant that has been tried


def _failure(kernel: Kernel, dtype: torch.dtype, has_targets: bool, varifocal: bool, detached: bool) -> str | None:
    """Compares one variant of the kernel with PyTorch on sample logits, before a training run depends on it."""

    def compare() -> None:
        form, focal = importlib.import_module(".triton", __package__), Focal(1.5, 0.75, 0.25, varifocal, detached)
        for seed in range(2):  # the second launch is a cached one, and its logits differ
            noise = torch.rand(2, 220, 7, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
            logits, labels = (8 * noise[..., 2:] - 5).to(dtype), (7 * noise[..., 0]).long() + IGNORED
            given = logits, labels, noise[..., 1].clone() if has_targets else None, noise[:, 0, 1] + 1
            *placed, upstream = (None if part is None else part.to(kernel.device) for part in given)
            exact = logits.float(), labels, given[2], focal
            verify.require_close("the loss", form.sums(*placed, focal), pytorch.sums(*exact))
            expected = pytorch.gradient(*exact, given[3])
            verify.require_close("a gradient", form.gradient(*placed, focal, upstream), expected)

    try:
        verify.attempt(f"the focal loss in {kernel.detail}", compare, kernel.device)
    except FailedError as error:
        return str(error)
    return None


def _form(logits: Tensor, has_targets: bool, focal: Focal, backend: str) -> ModuleType:
    kernel = backends.choose(backend, logits.device)
    if kernel.name != "triton" or logits.dtype == torch.float64 or not 0 < logits[0].numel() <= _MOST_IN_A_GROUP:
        return pytorch
    variant = kernel, logits.dtype, has_targets, focal.varifocal, focal.detached
    if variant not in _failures and not gpu.is_capturing(logits.device):  # comparing needs a sync
        _failures[variant] = _failure(*variant)
    if (failure := _failures.get(variant)) is None:
        return importlib.import_module(".triton", __package__)
    if backend != "auto":
        raise FailedError(f"backend={backend!r} cannot run on {logits.device}: {failure}.")
    backends.warn_once(f"is using its slower focal loss in PyTorch: {failure}.")
    return pytorch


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
def focal_loss(logits: Tensor, labels: Tensor, focal: Focal, backend: str, targets: Tensor | None = None) -> Tensor:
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
    targets = None if targets is None else targets.detach().contiguous()
    return _FocalLoss.apply(logits.resolve_neg().contiguous(), labels.contiguous(), targets, focal, form)
