"""The set loss of the DETR family: a weighted sum of terms, each computed for all decoder layers at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.box_term import BoxTerm
from .matcher import Matches, Objects, PairFunction, rounded_like_detr

_IOU = BoxTerm.checked("iou", {})


class Term(NamedTuple):
    name: str
    weight: float
    compute: Any  # takes `Layers`, and returns one value for each layer; see `terms`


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
        self.rows = self.matches.queries
        self.pred, self.target = self.matched(self.boxes), self.objects.boxes[self.matches.objects]
        self.box_losses: Tensor  # (layers, M), filled in by `set_loss`

    def matched(self, values: Tensor) -> Tensor:
        """Picks the matched queries: (layers, images, queries, K) becomes (layers, M, K)."""
        return values.flatten(0, 2).index_select(0, self.rows.flatten()).view(*self.rows.shape, values.shape[3])

    def spread(self, matched: Tensor, others: float) -> Tensor:
        """The reverse: (layers, M) becomes (layers, images * queries), with `others` for the unmatched queries."""
        everything = matched.new_full((self.boxes.shape[:3].numel(),), others)
        return everything.index_put_((self.rows,), matched).view(len(self.rows), -1)

    @cached_property
    def classes(self) -> Tensor:
        return self.objects.classes[self.matches.objects]

    @cached_property
    def iou(self) -> Tensor:
        return _IOU.overlap(*rounded_like_detr(self.pred.detach(), self.target), self.backend)


def box_term(layers: Layers) -> Tensor:
    """GIoU, or the loss that takes its place."""
    return layers.box_losses.sum(1) / layers.divisor


def _fill_in_box_losses(parts: Sequence[Layers], box_losses: PairFunction) -> None:
    """With one call for all parts, since a kind's running mean is updated once in a step."""
    pairs = [(part.pred, part.target, part.objects.images[part.matches.objects]) for part in parts]
    flat = [[values.flatten(0, 1) for values in pair] for pair in pairs]
    if len(parts) == 1:
        losses: Sequence[Tensor] = [box_losses(*flat[0])]
    else:
        losses = box_losses(*map(torch.cat, zip(*flat, strict=True))).split([part.rows.numel() for part in parts])
    for part, its_losses in zip(parts, losses, strict=True):
        part.box_losses = its_losses.view_as(part.rows)


def set_loss(parts: Sequence[Layers], box_losses: PairFunction, *, weighted: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """Computes every term of every layer.

    Args:
        parts: for example the matched queries and the denoising queries. Several parts may score one layer.
        box_losses: what `box_term` sums. It gets the pairs of all parts, of shape (M, 4).
        weighted: whether the returned terms include their weights.

    Returns:
        The weighted total, and each layer's terms under their name plus the layer's suffix. All are scalars.
    """
    _fill_in_box_losses([part for part in parts if any(term.compute is box_term for term in part.terms)], box_losses)
    summands: list[Tensor] = []
    by_layer: dict[str, dict[str, Tensor]] = {}
    for part in parts:
        for term in part.terms:
            values = term.compute(part)
            summands.append(values if term.weight == 1 else values * term.weight)
            for suffix, value in zip(part.suffixes, (summands[-1] if weighted else values).unbind(), strict=True):
                by_layer.setdefault(suffix, {})[term.name + suffix] = value
    return torch.cat(summands).sum(), {name: value for named in by_layer.values() for name, value in named.items()}
