"""DETR's matching of queries to objects, for all decoder layers at once."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ...core.backends.reference import MAX_COORDINATE
from ...functional import box_loss
from ..upload import upload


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


class Matches(NamedTuple):
    """Two tensors of shape (layers, M). Every layer has the same number of matches."""

    queries: Tensor  # indexes predictions that are flattened over layers, images and queries
    objects: Tensor


def stock_losses(kind: str, backend: str, pred: Tensor, target: Tensor, _images: Tensor | None = None) -> Tensor:
    """The IoU or GIoU loss of each cxcywh pair, with DETR's numbers: in half precision, it rounds the corners."""
    if pred.element_size() > 2:
        return box_loss(pred, target, box_format="cxcywh", kind=kind, reduction="none", backend=backend)
    halves = pred.chunk(2, -1), target.chunk(2, -1)
    corners = (torch.cat((centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)), -1) for centre, size in halves)
    return box_loss(*corners, box_format="xyxy", kind=kind, reduction="none", backend=backend)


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
    total = stock_losses("giou", backend, candidates, targets)
    l1 = torch.cdist(candidates.flatten(1, 2).to(total.dtype), objects.boxes[:, None].to(total.dtype), p=1)
    total.mul_(costs.giou).add_(l1.view_as(total), alpha=costs.l1)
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


def match(logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, backend: str = "auto") -> Matches:
    """The cheapest one-to-one matches. `logits` and cxcywh `boxes` have shape (layers, images, queries, ...)."""
    if not any(costs[:3]):
        raise ValueError("the matcher's three costs cannot all be 0")
    layers, images, queries, _ = logits.shape
    table = _checked_on_host(matching_costs(logits, boxes, objects, costs, backend), boxes, objects)
    spans = list(pairwise(accumulate(objects.counts, initial=0)))
    # Queries are the rows, as in DETR, so that ties fall the same way.
    solved = [linear_sum_assignment(table[first:end, layer].T) for layer in range(layers) for first, end in spans]
    found = np.stack([np.concatenate(side) for side in zip(*solved, strict=True)]).astype(np.int64, copy=False)
    starts = np.stack((np.arange(layers * images) * queries, np.tile([first for first, _ in spans], layers)))
    found += starts.repeat([len(rows) for rows, _ in solved], 1)
    return Matches(*upload(found.reshape(2, layers, found.shape[1] // layers), logits.device))


def denoising_matches(boxes: Tensor, objects: Objects, positives: Sequence[Tensor], groups: int) -> Matches:
    """Denoising queries are made from the objects, once in each group. `positives` holds each image's queries."""
    (layers, images, queries, _), spans = boxes.shape, pairwise(accumulate(objects.counts, initial=0))
    tiled = np.concatenate([np.tile(np.arange(*span, dtype=np.int64), groups) for span in spans])
    sources = upload(tiled, boxes.device)
    first_images = torch.arange(0, layers * images, images, device=boxes.device)[:, None]
    rows = torch.cat(tuple(positives)).add(first_images + objects.images[sources], alpha=queries)
    return Matches(rows, sources.expand_as(rows))
