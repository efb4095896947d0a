"""DETR's matching of queries to objects, for all decoder layers at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ...core.backends.reference import MAX_COORDINATE
from ...functional import box_loss
from ..upload import upload

# Takes cxcywh predictions (M, ..., 4), targets that broadcast to them, and the (M,) image of each. Returns (M, ...).
PairFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class Objects(NamedTuple):
    """The N objects of a batch, in the order of their images."""

    classes: Tensor  # (N,)
    boxes: Tensor  # (N, 4), cxcywh
    images: Tensor  # (N,): the index of each object's image
    counts: Sequence[int]  # the number of objects in each image


class Costs(NamedTuple):
    """The weights of the three matching costs."""

    classes: float
    l1: float
    giou: float
    focal: tuple[float, float] | None = None  # alpha and gamma for sigmoid scores; None for a softmax
    overlap: PairFunction | None = None  # a score that replaces GIoU


class Matches(NamedTuple):
    """Two tensors of shape (layers, M). Every layer has the same number of matches."""

    queries: Tensor  # indexes predictions that are flattened over layers, images and queries
    objects: Tensor
    on_host: np.ndarray | None = None  # both, as `match` found them


def rounded_like_detr(pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor, str]:
    """Returns cxcywh pairs with their format. In half precision they become corners, so that they round as DETR's."""
    if pred.element_size() > 2:
        return pred, target, "cxcywh"
    halves = pred.chunk(2, -1), target.chunk(2, -1)
    pred, target = (torch.cat((at.sub(size, alpha=0.5), at.add(size, alpha=0.5)), -1) for at, size in halves)
    return pred, target, "xyxy"


def stock_losses(kind: str, backend: str, pred: Tensor, target: Tensor, _images: Tensor | None = None) -> Tensor:
    """The loss of each cxcywh pair, with DETR's numbers."""
    pred, target, box_format = rounded_like_detr(pred, target)
    return box_loss(pred, target, box_format=box_format, kind=kind, reduction="none", backend=backend)


def _class_costs(logits: Tensor, objects: Objects, focal: tuple[float, float] | None) -> Tensor:
    """Runs under the caller's autocast, as DETR's does, since rounding decides close matches."""
    if focal is None:
        return -logits.softmax(-1)[:, objects.images, :, objects.classes]
    alpha, gamma = focal
    score = logits[:, objects.images, :, objects.classes].sigmoid()
    rest = 1 - score
    return (1 - alpha) * score**gamma * (rest + 1e-8).log() - alpha * rest**gamma * (score + 1e-8).log()


@torch.no_grad()
def matching_costs(logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, backend: str = "auto") -> Tensor:
    """The cost of each object for each query of its own image, of shape (N, layers, queries)."""
    candidates, targets = boxes.transpose(0, 1).index_select(0, objects.images), objects.boxes[:, None, None]
    if costs.overlap is None:
        total = stock_losses("giou", backend, candidates, targets).mul_(costs.giou)
    else:
        total = costs.overlap(candidates, targets, objects.images).mul_(-costs.giou)
    l1 = torch.cdist(candidates.flatten(1, 2).to(total.dtype), objects.boxes[:, None].to(total.dtype), p=1)
    total.add_(l1.view_as(total), alpha=costs.l1)
    total.add_(costs.classes * _class_costs(logits, objects, costs.focal))
    worst = torch.finfo(total.dtype).max  # scipy refuses what is not finite
    return total.nan_to_num_(worst, worst, worst)


@torch.no_grad()
def _checked_on_host(costs: Tensor, boxes: Tensor, objects: Objects) -> np.ndarray:
    """Copies the costs to the host, and checks the labels there. One copy holds both, so there is one sync."""
    parts = [part.flatten() for part in (costs, objects.boxes, objects.classes.to(costs.dtype), boxes.amin())]
    table, targets, classes, least = np.split(torch.cat(parts).cpu().numpy(), np.cumsum([*map(len, parts[:-1])]))
    if np.isnan(least).any():
        raise ValueError("the model predicted a box with NaN in it. Either training has diverged or the input has NaN.")
    targets = targets.reshape(-1, 4)
    # A negative class would index from the end, and train as the last class.
    finite = (np.abs(targets) <= MAX_COORDINATE).all(1)  # so that its area is finite too
    if len(faulty := np.flatnonzero(~finite | (targets[:, 2:] < 0).any(1) | (classes < 0))):
        image = np.searchsorted(np.cumsum(objects.counts), faulty[0], side="right")
        raise ValueError(
            f"image {image} of the batch has the box {targets[faulty[0]].tolist()} of class {classes[faulty[0]]:.0f}: "
            "a box must be (centre x, centre y, width, height) as finite fractions of the image. "
            "Its width, height and class must not be negative."
        )
    return table.reshape(costs.shape)


def match(
    logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, backend: str = "auto", groups: int = 1
) -> Matches:
    """The cheapest one-to-one matches. `logits` and cxcywh `boxes` have shape (layers, images, queries, ...).

    The queries are cut into `groups` of equal size, and each group is matched to all objects.
    """
    layers, images, queries, _ = logits.shape
    if not any(costs[:3]):
        raise ValueError("the matcher's three costs cannot all be 0")
    if not (size := queries // groups):
        raise ValueError(f"{queries} queries cannot be matched in {groups} groups")
    table = _checked_on_host(matching_costs(logits, boxes, objects, costs, backend), boxes, objects)
    spans = list(pairwise(accumulate(objects.counts, initial=0)))
    solved, starts = [], []
    for layer, (image, (first, end)), start in product(range(layers), enumerate(spans), range(0, size * groups, size)):
        # Queries are the rows, as in DETR, so that ties fall the same way.
        solved.append(linear_sum_assignment(table[first:end, layer, start : start + size].T))
        starts.append(((layer * images + image) * queries + start, first))
    found = np.stack([np.concatenate(side) for side in zip(*solved, strict=True)]).astype(np.int64, copy=False)
    found += np.array(starts).T.repeat([len(rows) for rows, _ in solved], 1)
    return _uploaded(found.reshape(2, layers, found.shape[1] // layers), logits.device)


def _uploaded(found: np.ndarray, device: torch.device) -> Matches:
    queries, objects = upload(found, device)
    return Matches(queries, objects, found)


def merged_matches(boxes: Tensor, matches: Matches) -> Matches:
    """The same matches for every layer: each query that any layer matched gets the object that most layers gave it."""
    assert matches.on_host is not None
    (queries, objects), layer_size = matches.on_host, boxes.shape[1:3].numel()
    base = objects.max(initial=0) + 1
    pairs, votes = np.unique(queries % layer_size * base + objects, return_counts=True)
    # Ties fall as torch's unstable sort leaves them, so this sorts as transformers does: one image at a time.
    ends = np.searchsorted(pairs, np.arange(1, boxes.shape[1]) * boxes.shape[2] * base)
    by_image = zip(np.split(pairs, ends), np.split(votes, ends), strict=True)
    ranked = [
        its_pairs[torch.from_numpy(its_votes).argsort(descending=True).numpy()] for its_pairs, its_votes in by_image
    ]
    queries, objects = np.divmod(np.concatenate(ranked), base)
    queries, winners = np.unique(queries, return_index=True)
    queries = queries + layer_size * np.arange(len(boxes))[:, None]
    return _uploaded(np.stack(np.broadcast_arrays(queries, objects[winners])), boxes.device)


def denoising_matches(
    boxes: Tensor, objects: Objects, positives: Sequence[Tensor], groups: int, sources: Sequence[Tensor] | None = None
) -> Matches:
    """Denoising queries need no matching, since they were made from the objects, once in each of the `groups`.

    `positives` holds each image's queries. If only some objects were used, `sources` holds each image's, on the CPU.
    """
    (layers, images, queries, _), spans = boxes.shape, pairwise(accumulate(objects.counts, initial=0))
    used = [np.arange(*span, dtype=np.int64) for span in spans] if sources is None else map(np.asarray, sources)
    matched = upload(np.concatenate([np.tile(indices, groups) for indices in used]), boxes.device)
    first_images = torch.arange(0, layers * images, images, device=boxes.device)[:, None]
    rows = torch.cat(tuple(positives))
    rows = upload(rows.numpy(), boxes.device) if rows.device != boxes.device else rows
    rows = rows.add(first_images + objects.images[matched], alpha=queries)
    return Matches(rows, matched.expand_as(rows))
