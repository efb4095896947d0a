"""The focal loss as one Triton kernel, which is launched once for the sums and once for the gradient."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...core.backends import gpu
from ...core.backends.layout import readable
from ...core.backends.triton.launcher import kernel
from ..dense.triton.means import log1p
from . import pytorch
from .pytorch import Focal

IGNORED = tl.constexpr(pytorch.IGNORED)
LOG2_E, LEAST_LOG = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(torch.finfo(torch.float32).tiny))
LOGITS_PER_BLOCK = 2048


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
    group, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    place, inside = tl.arange(0, BLOCK), tl.arange(0, BLOCK) < rows * classes - first
    # An integer division for each logit is slow. With rows cut to a block's length, one of floats is exact.
    length = tl.minimum(classes, BLOCK)
    near = tl.maximum(first % classes - (classes - length), 0) + place
    ahead = ((near.to(tl.float32) + 0.5) * tl.div_rn(1.0, length.to(tl.float32))).to(tl.int32)
    row, start = group * rows + first // classes, group * rows * classes + first
    label = tl.load(labels + row + ahead, mask=inside, other=IGNORED).to(tl.int32)
    is_hit, is_used = label == first % classes + place - ahead * classes, label != IGNORED
    logit = tl.load(logits + start + place, mask=is_used, other=0.0).to(tl.float32)

    # A positive's focal loss is that of a negative with the opposite logit.
    x = tl.where(is_hit, -logit, logit)
    small = tl.exp(-tl.abs(x))
    tail, large = log1p(small), tl.fdiv(1.0, 1 + small)
    p, q, bce = tl.where(x > 0, large, small * large), tl.where(x > 0, small * large, large), tl.maximum(x, 0.0) + tail
    focus = tl.exp2((tl.clamp(x, LEAST_LOG, 0.0) - tail) * (gamma * LOG2_E))  # p ** gamma
    loss, grad = focus * bce, focus * (p + gamma * q * bce)
    if DETACHED:
        grad = tl.where(is_hit, grad, focus * p)
    if targets is not None:
        target = tl.load(targets + row + ahead, mask=is_hit, other=0.0).to(tl.float32)
        weight = target if VARIFOCAL else 1.0
        loss = tl.where(is_hit, weight * (tail + logit * tl.where(logit > 0, 1 - target, -target)), loss)
        grad = tl.where(is_hit, weight * (target - q), grad)

    if upstream is None:
        tl.store(
            partials + tl.program_id(0), tl.sum(loss * tl.where(is_hit, positive, tl.where(is_used, negative, 0.0)))
        )
    else:
        scale = tl.load(upstream + group)
        factor = tl.where(is_hit, -positive * scale, tl.where(is_used, negative * scale, 0.0))
        tl.store(grad_logits + start + place, grad * factor, mask=inside)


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
    grad, upstream = torch.empty_like(logits), readable(upstream)
    _launch(logits, labels, targets, focal, partials=None, upstream=upstream, grad_logits=grad)
    return grad
