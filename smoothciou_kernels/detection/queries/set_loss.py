"""The set loss of the DETR family: a weighted sum of terms, each computed for all decoder layers at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .matcher import Matches, Objects, stock_losses

# Takes (M, 4) predictions, their (M, 4) targets, both cxcywh, and the (M,) image of each. Returns (M,) losses.
BoxLosses = Callable[[Tensor, Tensor, Tensor], Tensor]


class Term(NamedTuple):
    name: str
    weight: float
    compute: Callable[["Layers"], Tensor]  # one value for each layer


@dataclass
class Layers:
    """Predictions of one shape, with their matches and the terms that score them."""

    logits: Tensor  # (layers, images, queries, classes)
    boxes: Tensor  # (layers, images, queries, 4), cxcywh
    objects: Objects
    matches: Matches
    divisor: Tensor | int  # of each term's sum; usually the number of objects
    terms: Sequence[Term]
    suffixes: Sequence[str]  # for each layer, added to the names of its terms
    backend: str

    def __post_init__(self) -> None:
        self.rows, matched = self.matches
        self.pred = self.boxes.flatten(0, -2).index_select(0, self.rows.flatten()).view(*self.rows.shape, 4)
        self.target, self.classes = self.objects.boxes[matched], self.objects.classes[matched]
        self.box_losses: Tensor  # (layers, M), filled in by `set_loss`

    @property
    def iou(self) -> Tensor:
        return 1 - stock_losses("iou", self.backend, self.pred.detach(), self.target)


def set_loss(parts: Sequence[Layers], box_losses: BoxLosses, *, weighted: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """The total, and each layer's terms by name. `weighted` says whether those include their weights."""
    # One call for all parts, since a kind's running mean is updated once in a step.
    pairs = [(part.pred, part.target, part.objects.images[part.matches.objects]) for part in parts]
    losses = box_losses(*(torch.cat([rows.flatten(0, 1) for rows in side]) for side in zip(*pairs, strict=True)))
    summands: list[Tensor] = []
    named: dict[str, Tensor] = {}
    for part, its_losses in zip(parts, losses.split([part.rows.numel() for part in parts]), strict=True):
        part.box_losses = its_losses.view_as(part.rows)
        values = {term.name: term.compute(part) for term in part.terms}
        scaled = {term.name: values[term.name] * term.weight for term in part.terms}
        summands += scaled.values()
        for layer, suffix in enumerate(part.suffixes):
            named |= {name + suffix: value[layer] for name, value in (scaled if weighted else values).items()}
    return torch.cat(summands).sum(), named
