"""The pairs of queries and objects, and the terms that score them. Each term gives one value for each layer."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...core.backends.interface import at_least_float32
from ..focal import BACKGROUND, Focal, focal_sums
from ..upload import upload
from .matcher import Overlap

ALL = slice(0, None)


class Term(NamedTuple):
    name: str
    weight: float
    compute: Callable[..., Tensor]  # takes `Pairs`, and then the `numbers`
    numbers: tuple[Any, ...] = ()


class Pairs:
    """Of some layers. What it holds for each pair has shape (layers, M, ...).

    On a CPU, M counts a layer's matches. Elsewhere it counts all queries, and `mask` marks the matched ones.
    """

    box_losses: Tensor  # filled in by `set_loss`, as is the next
    balance: "Pairs | None"  # whose `sizes` balance the distillation, if not its own

    def __init__(self, layers: Any, owners: Tensor, objects: Any, recipe: Any) -> None:
        """`objects` ends in an empty box of the class BACKGROUND, which an owner of -1 picks."""
        self.layers, self.objects, self.recipe, self.owners = layers, objects, recipe, owners.flatten(1)
        self.size, self.rows, self.mask = self.owners.shape[1], None, None
        if owners.is_cpu:
            rows = np.flatnonzero(owners.numpy() >= 0)
            self.rows = torch.from_numpy(rows).view(len(owners), len(rows) // len(owners))
            self.owners = owners.take(self.rows)
        else:
            self.mask = self.owners >= 0
        self.pred, self.target = self.matched(layers.boxes), objects.boxes[self.owners]

    def matched(self, values: Tensor, span: slice = ALL) -> Tensor:
        """(layers, images, queries, K) becomes (layers, M, K). `values` holds the first layers of `span`."""
        if self.rows is None:
            return values.flatten(1, 2)
        rows = self.rows[span][: len(values)] - span.start * self.size
        return values.flatten(0, 2).index_select(0, rows.flatten()).view(*rows.shape, values.shape[3])

    def spread(self, matched: Tensor, others: float) -> Tensor:
        """(layers, M) becomes (layers, images * queries). Without `rows` it has that shape, and `others`, already."""
        if self.rows is None or not self.size:
            return matched
        return matched.new_full((len(matched), self.size), others).scatter_(1, self.rows % self.size, matched)

    @cached_property
    def classes(self) -> Tensor:
        classes, columns = self.objects.classes[self.owners], self.layers.logits.shape[3]
        return classes if columns >= self.objects.class_count else classes.clamp_(max=0)  # one score for any object

    def _overlap(self, term: Any) -> Tensor:
        return term.overlap(*Overlap().placed(self.pred.detach(), self.target), self.recipe.backend)

    @cached_property
    def iou(self) -> Tensor:
        return self._overlap(self.recipe.iou)

    @cached_property
    def quality(self) -> Tensor:
        """The target of a matched query's score."""
        return self._overlap(Overlap().term) if self.recipe.quality == "giou" else self.iou

    @cached_property
    def sizes(self) -> Tensor:
        """How many queries of a layer are matched, and how many are not."""
        if self.mask is None:
            return self.iou.new_tensor([self.owners.shape[1], self.size - self.owners.shape[1]])
        return torch.stack((self.mask[0], ~self.mask[0])).sum(1, dtype=self.iou.dtype)


def l1(pairs: Pairs) -> Tensor:
    errors = at_least_float32(pairs.pred) - pairs.target
    return (errors if pairs.mask is None else errors.where(pairs.mask[..., None], 0)).abs().sum((1, 2))


def box(pairs: Pairs) -> Tensor:
    """GIoU, or the loss that takes its place."""
    if pairs.recipe.quality is None:
        return pairs.box_losses.sum(1)
    return (pairs.box_losses * (pairs.quality if pairs.mask is None else pairs.quality.where(pairs.mask, 0))).sum(1)


def softmax(pairs: Pairs, background_weight: float, _gamma: float = 0) -> Tensor:
    """The weighted mean of the cross-entropy. An unmatched query's target is the last class, the background."""
    table = at_least_float32(pairs.layers.logits).flatten(0, 2)
    wanted = pairs.spread(pairs.classes, BACKGROUND) % table.shape[1]
    weights = table.new_ones(wanted.shape).masked_fill_(wanted == table.shape[1] - 1, background_weight)
    losses = functional.cross_entropy(table, wanted.flatten(), reduction="none")
    return (losses.view_as(weights) * weights.div_(weights.sum(1, keepdim=True))).sum(1)


def _sigmoid_loss(pairs: Pairs, variant: Focal, targets: Tensor | None = None) -> Tensor:
    labels, targets = pairs.spread(pairs.classes, BACKGROUND), None if targets is None else pairs.spread(targets, 0)
    return focal_sums(pairs.layers.logits.flatten(1, 2), labels, variant, pairs.recipe.backend, targets)


def focal(pairs: Pairs, alpha: float, gamma: float) -> Tensor:
    return _sigmoid_loss(pairs, Focal.balanced(alpha, gamma))


def varifocal(pairs: Pairs, alpha: float, gamma: float, detached: bool = True) -> Tensor:
    """A matched query's target is its IoU. The weights are `detached` everywhere but in Ultralytics."""
    return _sigmoid_loss(pairs, Focal(gamma, alpha, varifocal=True, detached=detached), pairs.quality)


def matchability_aware(pairs: Pairs, alpha: float | None, gamma: float) -> Tensor:
    """DEIM's class loss. A matched query's target is a power of its IoU."""
    return _sigmoid_loss(pairs, Focal(gamma, 1 if alpha is None else alpha, detached=True), pairs.quality**gamma)


def iou_aware(pairs: Pairs, alpha: float, gamma: float) -> Tensor:
    """LW-DETR's class loss. A matched query's target is a geometric mean of its score and its IoU."""
    logits = pairs.matched(pairs.layers.logits.detach()).gather(2, pairs.classes.clamp(min=0)[..., None])[..., 0]
    targets = at_least_float32(logits).sigmoid() ** alpha * pairs.iou ** (1 - alpha)
    return _sigmoid_loss(pairs, Focal(gamma), targets.clamp(min=0.01))


def cardinality_error(pairs: Pairs, has_background_class: bool) -> Tensor:
    """How far the number of detections is from the number of objects. It has no gradient, and is only logged."""
    logits = pairs.layers.logits.detach()
    found = logits[..., :-1].amax(3) >= logits[..., -1] if has_background_class else logits.amax(3).sigmoid() > 0.5
    return (found.sum(2) - upload(np.array(pairs.objects.counts, np.float32), logits.device)).abs().mean(1)


# Each with its authors' alpha and gamma. The softmax's alpha is the weight of the background.
CLASS_LOSSES: dict[str, tuple[Callable[..., Tensor], float, float]] = {
    "softmax": (softmax, 0.1, 0.0),
    "bce": (focal, -1.0, 0.0),
    "focal": (focal, 0.25, 2.0),
    "varifocal": (varifocal, 0.75, 2.0),
    "matchability_aware": (matchability_aware, 1.0, 1.5),
    "iou_aware": (iou_aware, 0.25, 2.0),
}
