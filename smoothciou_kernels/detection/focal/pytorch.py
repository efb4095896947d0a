"""The focal loss in PyTorch. This is the CPU's path, and the reference for the Triton kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ...core.backends.interface import at_least_float32
from ..dense.geometry import works_in_cache
from ..dense.terms.class_term import ClassLoss

BACKGROUND, IGNORED = -1, -2  # labels of rows that have no class
_CHUNK = 2**16  # logits


class Focal(NamedTuple):
    """With p = sigmoid(logit), a negative's loss is `negative` * p ** gamma * BCE(logit, 0).

    A positive's is `positive` * (1 - p) ** gamma * BCE(logit, 1). If it has a target t, its loss is instead
    `positive` * BCE(logit, t), and with `varifocal` t times that.
    """

    gamma: float
    negative: float = 1.0
    positive: float = 1.0
    varifocal: bool = False
    detached: bool = False  # a negative's p ** gamma gets no gradient

    @classmethod
    def balanced(cls, alpha: float, gamma: float) -> "Focal":
        """The usual focal loss. A negative `alpha` weights positives and negatives equally."""
        return cls(gamma, 1 - alpha, alpha) if alpha >= 0 else cls(gamma)


def _chunks(*tables: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows, classes = tables[0].shape
    size = _CHUNK // classes if works_in_cache(tables[0].device) else rows
    return zip(*(table.split(max(size, 1)) for table in tables), strict=True)


def _split(table: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's column for its class, its logit there, and a replacement that adds no loss as a negative."""
    columns = labels.clamp(min=0)
    logits = table.gather(1, columns)
    return columns, at_least_float32(logits), logits.masked_fill(labels >= 0, -torch.inf)


def _sigmoid_and_softplus(logits: Tensor) -> tuple[Tensor, Tensor]:
    """On a CPU they share one exp. There log1p can be ten times slower than log, so this corrects log's rounding."""
    if not logits.is_cpu:
        return logits.sigmoid(), softplus(logits)
    small = logits.clamp(max=40).exp_()
    rounded = small + 1
    return small / rounded, torch.maximum(rounded.log().addcdiv_(small.sub_(rounded - 1), rounded), logits)


def _as_negatives(logits: Tensor, focal: Focal, grad: Tensor | None) -> Tensor:
    """The loss of each logit as a negative, without its factor. Its gradient is written to `grad`."""
    p, bce = _sigmoid_and_softplus(logits)
    focus = ClassLoss("focal", focal.gamma, 0).focus(p)
    if grad is not None:
        torch.mul(p if focal.detached else torch.addcmul(p, 1 - p, bce, value=focal.gamma), focus, out=grad)
    return bce.mul_(focus)


def keeps_gradient(logits: Tensor) -> bool:
    """A CPU is bound by arithmetic, so there forward also computes the gradient. In half precision it would round."""
    return logits.is_cpu and logits.element_size() >= 4


def sums(logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal, kept: Tensor | None = None) -> Tensor:
    """`kept` has the shape of `logits`. It is filled with the costly part of the gradient, for `gradient`."""
    table, labels, term = logits.flatten(0, 1), labels.view(-1, 1), ClassLoss("focal", focal.gamma, 0)
    columns, hits, silenced = _split(table, labels)
    negatives, grads = torch.empty_like(hits), table if kept is None else kept.view_as(table)
    for part, its_columns, its_silenced, out, grad in _chunks(table, columns, silenced, negatives, grads):
        part = at_least_float32(part.scatter(1, its_columns, its_silenced))
        torch.sum(_as_negatives(part, focal, None if kept is None else grad), 1, True, out=out)
    if targets is None:
        positives = term.background(-hits)
    else:
        targets = targets.view_as(hits).to(hits.dtype)
        weights = targets if focal.varifocal else None
        positives = binary_cross_entropy_with_logits(hits, targets, weights, reduction="none")
    rows = negatives.mul_(focal.negative).add_(positives.masked_fill_(labels < 0, 0), alpha=focal.positive)
    return rows.masked_fill_(labels == IGNORED, 0).view(logits.shape[:2]).sum(1)


def gradient(
    logits: Tensor, labels: Tensor, targets: Tensor | None, focal: Focal, upstream: Tensor, kept: Tensor | None = None
) -> Tensor:
    """The result takes over the memory of `kept`."""
    scale = (upstream[:, None] * (labels != IGNORED)).view(-1, 1)
    table, labels, term = logits.flatten(0, 1), labels.view(-1, 1), ClassLoss("focal", focal.gamma, 0)
    (columns, hits, _), grad = _split(table, labels), torch.empty_like(table) if kept is None else kept.view_as(table)
    for part, its_scale, out in _chunks(table, scale * focal.negative, grad):
        negatives = out
        if kept is None:
            part = at_least_float32(part)
            negatives = part.sigmoid().pow_(focal.gamma + 1) if focal.detached else term.background_gradient(part)
        torch.mul(negatives, its_scale, out=out)
    if targets is None:
        positives = -term.background_gradient(-hits)
    else:
        targets = targets.view_as(hits)
        positives = (hits.sigmoid() - targets) * (targets if focal.varifocal else 1)
    positives = (positives * scale * focal.positive).to(grad.dtype)
    return grad.scatter_(1, columns, positives.where(labels >= 0, grad.gather(1, columns))).view_as(logits)
