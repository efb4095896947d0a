"""The class losses of detectors that match first: each takes the matched rows, and builds no one-hot target.

`logits` has shape (groups, ..., classes), and a result has one sum for each group, such as a decoder layer. `rows`, of
shape (groups, M), counts through every dimension but the last, and `classes` gives the class of each.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _split(logits: Tensor, rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits that should be high, and all of them with those at -inf, where they add nothing."""
    table = _widened(logits).flatten(0, -2)
    others = table.index_put((rows, classes), table.new_full((), -torch.inf))
    return table[rows, classes], others.view(len(logits), -1)


def softmax_loss(logits: Tensor, rows: Tensor, classes: Tensor, background_weight: float) -> Tensor:
    """The weighted mean of the cross-entropy. The last class is the background, which every other row has."""
    table, background = _widened(logits).flatten(0, -2), logits.shape[-1] - 1
    wanted = classes.new_full(table.shape[:1], background).index_put_((rows,), classes)
    weights = table.new_ones(len(table)).masked_fill_(wanted == background, background_weight).view(len(logits), -1)
    losses = functional.cross_entropy(table, wanted, reduction="none")
    return (losses.view_as(weights) * weights).sum(1) / weights.sum(1)


def focal_loss(logits: Tensor, rows: Tensor, classes: Tensor, alpha: float) -> Tensor:
    """With gamma = 2. A negative `alpha` weighs both sides alike."""
    high, low = _split(logits, rows, classes)
    positive, negative = ((x.sigmoid().square() * functional.softplus(x)).sum(1) for x in (-high, low))
    return alpha * positive + (1 - alpha) * negative if alpha >= 0 else positive + negative


def varifocal_loss(
    logits: Tensor, rows: Tensor, classes: Tensor, quality: Tensor, alpha: float, gamma: float
) -> Tensor:
    """A matched row's score should be its `quality`. The weights are held constant."""
    high, low = _split(logits, rows, classes)
    quality = quality.to(high.dtype)
    positive = functional.binary_cross_entropy_with_logits(high, quality, quality, reduction="none")
    return positive.sum(1) + alpha * (low.detach().sigmoid() ** gamma * functional.softplus(low)).sum(1)
