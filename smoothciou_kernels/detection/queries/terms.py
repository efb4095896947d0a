"""The class and L1 terms of a set loss. Each takes its settings and then `Layers`, and gives a value for each layer."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from ..focal import BACKGROUND, Focal, focal_loss
from ..focal.pytorch import at_least_float32
from ..upload import upload
from .set_loss import Layers


def l1(layers: Layers) -> Tensor:
    return (at_least_float32(layers.pred) - layers.target).abs().sum((1, 2)) / layers.divisor


def softmax(background_weight: float, layers: Layers) -> Tensor:
    """The weighted mean of the cross-entropy. An unmatched query's target is the last class, the background."""
    table, background = at_least_float32(layers.logits).flatten(0, 2), layers.logits.shape[3] - 1
    wanted = layers.spread(layers.classes, background)
    weights = table.new_ones(wanted.shape).masked_fill_(wanted == background, background_weight)
    losses = functional.cross_entropy(table, wanted.flatten(), reduction="none")
    return (losses.view_as(weights) * weights).sum(1) / weights.sum(1)


def _sigmoid_loss(variant: Focal, layers: Layers, targets: Tensor | None = None) -> Tensor:
    labels, targets = layers.spread(layers.classes, BACKGROUND), None if targets is None else layers.spread(targets, 0)
    return focal_loss(layers.logits.flatten(1, 2), labels, variant, layers.backend, targets) / layers.divisor


def focal(alpha: float, gamma: float, layers: Layers) -> Tensor:
    return _sigmoid_loss(Focal.balanced(alpha, gamma), layers)


def varifocal(alpha: float, gamma: float, layers: Layers, *, detached: bool = True) -> Tensor:
    """A matched query's target is its IoU. The weights are `detached` in transformers, but not in Ultralytics."""
    return _sigmoid_loss(Focal(gamma, alpha, varifocal=True, detached=detached), layers, layers.iou)


def matchability_aware(alpha: float, gamma: float, layers: Layers) -> Tensor:
    """DEIM's class loss. A matched query's target is a power of its IoU."""
    return _sigmoid_loss(Focal(gamma, alpha, detached=True), layers, layers.iou**gamma)


def iou_aware(alpha: float, layers: Layers) -> Tensor:
    """LW-DETR's class loss. A matched query's target is a geometric mean of its score and its IoU."""
    scores = at_least_float32(layers.logits.detach().flatten(0, 2)[layers.rows, layers.classes]).sigmoid()
    return _sigmoid_loss(Focal(2), layers, (scores**alpha * layers.iou ** (1 - alpha)).clamp(min=0.01))


def cardinality_error(has_background_class: bool, layers: Layers) -> Tensor:
    """How far the number of detections is from the number of objects. It has no gradient, and is only logged."""
    logits = layers.logits.detach()
    found = logits[..., :-1].amax(3) >= logits[..., -1] if has_background_class else logits.amax(3).sigmoid() > 0.5
    return (found.sum(2) - upload(np.array(layers.objects.counts, np.float32), logits.device)).abs().mean(1)
