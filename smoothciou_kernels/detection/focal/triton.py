"""The focal loss as one Triton kernel, which is launched once for the sums and once for the gradient."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...core.backends import gpu
from ...core.backends.triton.launcher import kernel
from ..dense.terms.losses import class_loss
from . import pytorch
from .pytorch import Focal

IGNORED = tl.constexpr(pytorch.IGNORED)
LOGITS_PER_BLOCK = 1024


@kernel()
def focal_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    targets: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    grad_logits: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    blocks: tl.int32,
    gamma: tl.float32,
    negative: tl.float32,
    positive: tl.float32,
    VARIFOCAL: tl.constexpr,
    DETACHED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each group has `blocks` programs. Without `upstream` they write their sums; with it, the gradient."""
    group = (tl.program_id(0) // blocks).to(tl.int64)
    place = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, row, at = place < rows * classes, group * rows + place // classes, group * rows * classes + place
    label = tl.load(labels + row, mask=inside, other=IGNORED)
    is_hit, is_used = label == place % classes, label != IGNORED
    logit = tl.load(logits + at, mask=is_used, other=0.0).to(tl.float32)

    # A positive's focal loss is that of a negative with the opposite logit.
    sign = tl.where(is_hit, -1.0, 1.0)
    loss, grad = class_loss(sign * logit, tl.zeros_like(logit), (gamma, 1.0, 1.0), "focal")
    grad *= sign
    if DETACHED:
        grad = tl.where(is_hit, grad, tl.exp((gamma + 1) * tl.log(tl.sigmoid(logit))))
    if targets is not None:
        target = tl.load(targets + row, mask=is_hit, other=0.0).to(tl.float32)
        bce, bce_grad = class_loss(logit, target, (gamma, 1.0, 1.0), "bce")
        weight = target if VARIFOCAL else 1.0
        loss, grad = tl.where(is_hit, weight * bce, loss), tl.where(is_hit, weight * bce_grad, grad)

    factor = tl.where(is_used, tl.where(is_hit, positive, negative), 0.0)
    if upstream is None:
        tl.store(partials + tl.program_id(0), tl.sum(loss * factor))
    else:
        tl.store(grad_logits + at, grad * factor * tl.load(upstream + group), mask=inside)


def _blocks(logits: Tensor) -> int:
    return -(-logits.shape[1] * logits.shape[2] // LOGITS_PER_BLOCK)


def _launch(logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal, **outputs: Any) -> None:
    groups, rows, classes = logits.shape
    arguments = {"logits": logits, "labels": labels, "targets": targets, **outputs}
    arguments |= {"rows": rows, "classes": classes, "blocks": _blocks(logits), "BLOCK": LOGITS_PER_BLOCK}
    arguments |= {name: float(getattr(focal, name)) for name in ("gamma", "negative", "positive")}
    arguments |= {"VARIFOCAL": focal.varifocal, "DETACHED": focal.detached}
    focal_kernel(gpu.index_of(logits.device) or 0, groups * _blocks(logits), 4, arguments)


def sums(logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal) -> Tensor:
    partials = logits.new_empty((len(logits), _blocks(logits)), dtype=torch.float32)
    _launch(logits, labels, targets, focal, partials=partials, upstream=None, grad_logits=None)
    return partials.sum(1)


def gradient(logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal, upstream: Tensor) -> Tensor:
    grad, upstream = torch.empty_like(logits), upstream.resolve_neg().contiguous()
    _launch(logits, labels, targets, focal, partials=None, upstream=upstream, grad_logits=grad)
    return grad
