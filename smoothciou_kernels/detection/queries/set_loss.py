"""The one criterion: it matches, computes every term of every layer, and divides and weights them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from ...core.box_term import BoxTerm
from ..focal import BACKGROUND
from ..upload import upload
from . import terms
from .distributions import Distributions, distillation, localization
from .families import Family
from .matcher import Costs, Denoising, Overlap, match, merged
from .objects import Objects
from .terms import ALL, Pairs, Term

_ON_BOXES = (terms.l1, terms.box, localization, distillation)  # the terms that merged matches are for
_MEANS = (terms.softmax, terms.cardinality_error, distillation)  # the others are sums, and get divided
_BY_ONE, _BY_OBJECTS, _BY_MERGED = range(3)


class Layers(NamedTuple):
    """Predictions of one shape."""

    logits: Tensor  # (layers, images, queries, classes)
    boxes: Tensor  # (layers, images, queries, 4), cxcywh
    suffixes: Sequence[str]  # for each layer, added to the names of its terms
    denoising: Denoising | None = None  # None for queries that are matched
    distributions: Distributions | None = None
    divisor: int | None = None  # in place of the number of objects


class Recipe(NamedTuple):
    """A family's rules, with the numbers that its adapter has read."""

    family: Family
    terms: Sequence[Term]
    costs: Costs
    box: Overlap
    backend: str
    groups: int = 1
    sharing: int = 1  # if it is not 1, a divisor is the sum over all processes, divided by this
    merges: bool = False
    shared_layers: int = 0  # so many after the first use its matches
    quality: str | None = None  # "iou" or "giou": it weights the box term, and is the class term's target
    iou: BoxTerm = BoxTerm.checked("iou", {})


def processes() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def _placed(owners: Tensor, device: torch.device) -> Tensor:
    return owners if owners.device == device else upload(owners.numpy(), device)


def _fill_in_box_losses(all_pairs: Sequence[Pairs], objects: Objects, recipe: Recipe) -> None:
    """With one call for all, since a kind's running mean is updated once in a step."""

    def joined(name: str) -> Tensor:
        parts = [getattr(pairs, name).flatten(0, 1) for pairs in all_pairs]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    (term, scales, moves), pred, backend = recipe.box, joined("pred"), recipe.backend
    if scales is None and recipe.family.clamps_sides:
        pred = pred.clamp(min=upload(np.array([-np.inf, -np.inf, 0, 0], np.float32), pred.device).to(pred.dtype))
    if len(objects.boxes):
        scales = None if scales is None else scales[objects.images][joined("owners")]
        given, mask = recipe.box.placed(pred, joined("target"), scales), None if pred.is_cpu else joined("mask")
        losses = term.for_batch(*given, backend, mask=mask, moves=moves)(*given, "none", backend, mask=mask)
    else:  # a user's function may take the maximum of its rows
        losses = 0 * pred.float().sum(1)
    for pairs, its_losses in zip(all_pairs, losses.split([pairs.owners.numel() for pairs in all_pairs]), strict=True):
        pairs.box_losses = its_losses.view_as(pairs.owners)


def _pairs_of(
    parts: Sequence[Layers], found: Sequence[Tensor], objects: Objects, recipe: Recipe
) -> list[tuple[Pairs, Pairs]]:
    """For each part, the pairs of its class term and those of its other terms."""
    device, own, all_pairs = objects.boxes.device, iter(found), []
    # A class that is out of range must not stop the device before its error is raised.
    classes = pad(objects.classes.clamp(0, objects.class_count - 1), (0, 1), value=BACKGROUND)
    table = replace(objects, classes=classes, boxes=pad(objects.boxes, (0, 0, 0, 1)))
    if recipe.shared_layers:
        found[0][1 : 1 + recipe.shared_layers] = found[0][0]
    if recipe.merges:
        union = _placed(merged(torch.cat(list(found)) if len(found) > 1 else found[0], len(objects.boxes)), device)
    for part in parts:
        shape = part.boxes.shape[:3]
        owners = part.denoising.owners(objects, shape[2]) if part.denoising else next(own)
        pairs = for_boxes = Pairs(part, _placed(owners, device).expand(shape), table, recipe)
        if recipe.merges and not part.denoising:
            for_boxes = Pairs(part, union.expand(shape), table, recipe)
        all_pairs.append((pairs, for_boxes))
        for_boxes.balance = all_pairs[0][1] if recipe.family.reuses_sizes and len(all_pairs) > 1 else None
    return all_pairs


def _divisors(first: Pairs, objects: Objects, recipe: Recipe, dtype: type) -> Tensor:
    """1, the number of objects, and that of merged matches."""
    counts = upload(np.array([0, len(objects.boxes) * recipe.groups, 0], dtype), objects.boxes.device)
    if recipe.merges:
        counts[_BY_MERGED] = first.sizes[0]
    if recipe.sharing > 1:
        distributed.all_reduce(counts)
        counts /= recipe.sharing
    return counts.clamp_(min=1)


def _divided_by(term: Term, part: Layers, is_merged: bool) -> tuple[int, int]:
    """Which of the divisors, and how many times."""
    if term.compute in _MEANS:
        return _BY_ONE, 1
    if part.divisor is not None:
        return _BY_ONE, part.divisor or 1
    return _BY_MERGED if is_merged else _BY_OBJECTS, part.denoising.groups if part.denoising else 1


def set_loss(
    parts: Sequence[Layers], objects: Objects, recipe: Recipe, *, weighted: bool = True
) -> tuple[Tensor, dict[str, dict[str, Tensor]]]:
    """Returns the weighted values as a vector, and as scalars by suffix and name. Those may be left un`weighted`."""
    family, device = recipe.family, objects.boxes.device

    def matched(backend: str) -> list[Tensor]:
        rules = recipe.costs, family, backend, recipe.groups
        return [match(part.logits, part.boxes, objects, *rules) for part in parts if not part.denoising]

    all_pairs = _pairs_of(parts, owners := matched(recipe.backend), objects, recipe)
    if any(term.compute is terms.box for term in recipe.terms):
        _fill_in_box_losses([pairs for _, pairs in all_pairs], objects, recipe)
    sums, rows, names = [], [], []
    for part, (own, for_boxes) in zip(parts, all_pairs, strict=True):
        bins = part.distributions
        spans = {localization: bins and bins.scored, distillation: bins and bins.teacher and bins.taught}
        for term in recipe.terms:
            if (span := spans.get(term.compute, ALL)) and (suffixes := part.suffixes[span]):
                pairs = for_boxes if term.compute in _ON_BOXES else own
                sums.append(term.compute(pairs, *term.numbers))
                rows += [(*_divided_by(term, part, pairs is not own), term.weight)] * len(suffixes)
                names += [(suffix, term) for suffix in suffixes]
    values = torch.cat(sums)
    table = np.array(rows, np.float64 if values.dtype == torch.float64 else np.float32).T
    which, (multiples, weights) = upload(table[0].astype(np.int64), device), upload(table[1:].copy(), device)
    values = values / (_divisors(all_pairs[0][1], objects, recipe, table.dtype.type)[which] * multiples)
    products = (values * weights).nan_to_num(0) if family.zeroes_nan else values * weights

    on_host = values.detach().to("cpu", non_blocking=owners[0].is_cuda) if family.drops_equal else None
    if objects.is_flagged():  # the one sync, after the last launch
        matched("reference")  # which names the fault
    by_layer: dict[str, dict[str, Tensor]] = {}
    for place, ((suffix, term), value) in enumerate(zip(names, products if weighted else values, strict=True)):
        if on_host is None or term.compute is not distillation or on_host[place] != 0:
            by_layer.setdefault(suffix, {})[term.name] = value
    return products, by_layer


def by_name(by_layer: dict[str, dict[str, Tensor]], suffixes: Sequence[str] = ()) -> dict[str, Tensor]:
    return {name + suffix: value for suffix in suffixes or by_layer for name, value in by_layer[suffix].items()}
