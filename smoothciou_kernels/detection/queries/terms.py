"""The terms of a set loss. Each returns one value for each layer, and none builds a one-hot target."""

import torch
from torch import Tensor
from torch.nn import functional

from .set_loss import Layers


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _split(logits: Tensor, rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The positives' logits, and all logits with the positives set to -inf, where they add no loss."""
    table = _at_least_float32(logits).flatten(0, -2)
    others = table.index_put((rows, classes), table.new_full((), -torch.inf))
    return table[rows, classes], others.view(len(logits), -1)


def focal_loss(logits: Tensor, rows: Tensor, classes: Tensor, alpha: float) -> Tensor:
    """Each layer's sum, with gamma = 2. A negative `alpha` weights positives and negatives equally."""
    high, low = _split(logits, rows, classes)
    positive, negative = ((x.sigmoid().square() * functional.softplus(x)).sum(1) for x in (-high, low))
    return alpha * positive + (1 - alpha) * negative if alpha >= 0 else positive + negative


def focal(alpha: float, layers: Layers) -> Tensor:
    return focal_loss(layers.logits, layers.rows, layers.classes, alpha) / layers.divisor


def softmax(background_weight: float, layers: Layers) -> Tensor:
    """The weighted mean of the cross-entropy. An unmatched query's target is the last class, the background."""
    table, background = _at_least_float32(layers.logits).flatten(0, -2), layers.logits.shape[-1] - 1
    wanted = layers.classes.new_full(table.shape[:1], background).index_put_((layers.rows,), layers.classes)
    weights = table.new_ones(len(table)).masked_fill_(wanted == background, background_weight)
    losses = functional.cross_entropy(table, wanted, reduction="none") * weights
    return losses.view(len(layers.rows), -1).sum(1) / weights.view(len(layers.rows), -1).sum(1)


def varifocal(alpha: float, gamma: float, layers: Layers) -> Tensor:
    """A matched query's target is its IoU. The weights get no gradient."""
    high, low = _split(layers.logits, layers.rows, layers.classes)
    iou = layers.iou.to(high.dtype)
    positive = functional.binary_cross_entropy_with_logits(high, iou, iou, reduction="none")
    negative = low.detach().sigmoid() ** gamma * functional.softplus(low)
    return positive.sum(1).add(negative.sum(1), alpha=alpha) / layers.divisor


def l1(layers: Layers) -> Tensor:
    return (_at_least_float32(layers.pred) - layers.target).abs().sum((1, 2)) / layers.divisor


def box(layers: Layers) -> Tensor:
    return layers.box_losses.sum(1) / layers.divisor
