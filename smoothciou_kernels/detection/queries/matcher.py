"""DETR's matching, for all layers at once. Its result is each query's `owner`: the index of its object, or -1."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core import backends
from ...core.backends import verify
from ...core.box_term import BoxTerm
from ...matching import gpu_solver, packed_on_host
from ..dense.forms import variant_of
from ..upload import upload
from .families import Family
from .objects import Objects


class Overlap(NamedTuple):
    """GIoU, or the kind that takes its place in this step."""

    term: BoxTerm = BoxTerm.checked("giou", {})
    scales: Tensor | None = None  # (images, 4), which turn fractions into pixels. None for the model's own kind.
    moves: bool = False  # whether its running mean does

    def placed(self, pred: Tensor, target: Tensor, scales: Tensor | None = None) -> tuple[Tensor, Tensor, str]:
        """cxcywh pairs as the term gets them, and their format. Half precision rounds to corners, as in DETR."""
        if scales is not None:
            return pred * scales, target * scales, "cxcywh"
        if pred.element_size() > 2 and target.element_size() > 2:
            return pred, target, "cxcywh"
        halves = pred.chunk(2, -1), target.chunk(2, -1)
        pred, target = (torch.cat((at.sub(size, alpha=0.5), at.add(size, alpha=0.5)), -1) for at, size in halves)
        return pred, target, "xyxy"


class Costs(NamedTuple):
    """The weights of the three matching costs, and how two of them are computed."""

    classes: float
    l1: float
    box: float
    focal: tuple[float, float] | None = None  # alpha and gamma for sigmoid scores; None for a softmax
    overlap: Overlap = Overlap()


def matching_costs(logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, backend: str) -> Tensor:
    """The cost of each object for each query of its own image, of shape (N, layers, queries)."""
    images, overlap = objects.images, costs.overlap
    pairs = boxes.transpose(0, 1).index_select(0, images), objects.boxes[:, None, None]
    if not len(images):  # a user's function may take the maximum of its rows
        return pairs[0][..., 0].float()
    scales = None if overlap.scales is None else overlap.scales[images, None, None]
    total = overlap.term.overlap(*overlap.placed(*pairs, scales), backend).mul_(-costs.box)
    # With the coordinates first, each op runs along the queries.
    planes = boxes.permute(3, 1, 0, 2).to(total.dtype).contiguous().index_select(1, images)
    total.add_(planes.sub_(objects.boxes.T[..., None, None]).abs_().sum(0), alpha=costs.l1)
    # Under the caller's autocast, as in DETR, since rounding decides close matches. A bad class gets its error later.
    columns = objects.classes.clamp(0, logits.shape[3] - 1)
    if costs.focal is None:
        return total.sub_(costs.classes * logits.softmax(-1)[:, images, :, columns])
    (alpha, gamma), score = costs.focal, logits[:, images, :, columns].sigmoid()
    score, rest = (part.float() if part.dtype == torch.float16 else part for part in (score, 1 - score))  # for the 1e-8
    focal = (1 - alpha) * score**gamma * (rest + 1e-8).log() - alpha * rest**gamma * (score + 1e-8).log()
    return total.add_(costs.classes * focal)


def _checked_costs(
    logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, family: Family, backend: str
) -> Tensor:
    """Finite, and on the CPU. Only the last copy waits for a GPU."""
    table = matching_costs(logits, boxes, objects, costs, backend)
    least = boxes.new_zeros(()) if family.allows_nan_boxes else boxes.amin()
    least = least + table.amin() if not family.allows_nan_costs and len(table) else least
    parts = table.nan_to_num_(*[family.nan_cost] * 3), objects.classes, objects.boxes
    table, classes, targets = (part.to("cpu", non_blocking=part.is_cuda) for part in parts)
    is_nan = least.cpu().isnan()
    Objects(classes, targets, objects.counts, objects.class_count).check()
    if is_nan:
        raise ValueError("the model predicted a NaN. Either training has diverged or the input has NaN.")
    return table


def _compare(kernels: Any, function: Any, like: Sequence[Tensor], costs: Costs) -> None:
    for seed in range(2):
        pred, target, noise, _ = verify.sample(2 * 3 * 150, "cxcywh", seed)
        parts = 8 * noise[:, None] - 9 + pred / 50, pred / 150, target[:5] / 150
        logits, boxes, targets = (part.to(other) for part, other in zip(parts, like, strict=True))
        logits, boxes = logits.view(2, 3, 150, 4), boxes.view(2, 3, 150, 4)
        objects = Objects(torch.arange(5, device=boxes.device) % 4, targets, [2, 0, 3], 4)
        scales = None if costs.overlap.scales is None else 200 * noise[:12].view(3, 4).to(boxes.device)
        costs = costs._replace(classes=2, l1=5, box=3, overlap=costs.overlap._replace(scales=scales))
        found = kernels.costs_of(
            logits if costs.focal else logits.softmax(-1), boxes, objects, costs, function, Family()
        )
        allowed = 2e-2 if any(part.element_size() == 2 for part in like) else 1e-4
        verify.require_close("a cost", found, matching_costs(logits, boxes, objects, costs, "reference"), 0, allowed)


@torch.no_grad()
def match(
    logits: Tensor, boxes: Tensor, objects: Objects, costs: Costs, family: Family, backend: str, groups: int = 1
) -> Tensor:
    """The cheapest one-to-one matches. `logits` and cxcywh `boxes` have shape (layers, images, queries, ...).

    The queries are cut into `groups` of equal size, which may leave some over. Each is matched to all objects.
    With scipy the result is on the CPU, and a bad label or prediction raises. The kernel sets the flag of `objects`.
    """
    if not any(costs[:3]):
        raise ValueError("the matcher's three costs cannot all be 0")
    if not (size := logits.shape[2] // groups):
        raise ValueError(f"{logits.shape[2]} queries cannot be matched in {groups} groups")
    kernel, (term, scales, _) = backends.choose(backend, boxes.device), costs.overlap
    if kernel.name == "triton" and torch.float64 not in (logits.dtype, boxes.dtype, objects.boxes.dtype):
        kernels = importlib.import_module(".kernels", __package__)
        function = kernels.device_function(term, boxes, backend, False)
        given = logits if costs.focal else logits.softmax(-1), boxes, objects.boxes
        variant = getattr(function, "__name__", None), variant_of(term), costs.focal is None, scales is None
        key = "DETR's matching costs", *variant, *(part.dtype for part in given)
        if function and verify.verified(kernel, key, partial(_compare, kernels, function, given, costs), backend):
            table = kernels.costs_of(given[0], boxes, objects, costs, function, family)
            if solver := gpu_solver(table, size, backend, is_packed=True):
                return solver.solve_packed(table, *objects.spans.split(boxes.shape[1])[:2], max(objects.counts), groups)
    table = _checked_costs(logits, boxes, objects, costs, family, backend)
    return packed_on_host(table, objects.counts, groups)


def merged(owners: Tensor, object_count: int) -> Tensor:
    """(images, queries): each query that any layer matched gets the object that most layers gave it."""
    if not owners.is_cpu:  # of objects with equal votes, the first wins
        backers = (owners[:, None] == owners).sum(0).masked_fill_(owners < 0, -1)
        return owners.gather(0, (backers * (object_count + 1) - owners).argmax(0, keepdim=True))[0]
    table, found = owners.numpy(), np.full(owners.shape[1:], -1, np.int64)
    for image, its_owners in enumerate(table.swapaxes(0, 1)):
        is_matched = its_owners >= 0
        pairs, votes = np.unique(is_matched.nonzero()[1] * object_count + its_owners[is_matched], return_counts=True)
        # Ties fall as torch's unstable sort leaves them, so this sorts as D-FINE does: one image at a time.
        queries, objects = np.divmod(pairs[torch.from_numpy(votes).argsort(descending=True).numpy()], object_count or 1)
        queries, winners = np.unique(queries, return_index=True)
        found[image, queries] = objects[winners]
    return torch.from_numpy(found)


class Denoising(NamedTuple):
    """Denoising queries need no matching, since they were made from the objects, once in each of the `groups`."""

    positives: Sequence[Tensor]  # each image's queries: group by group, and in each group object by object
    groups: int
    sources: Sequence[Tensor] | None = None  # each image's objects, on the CPU, if only some were used

    def owners(self, objects: Objects, queries: int) -> Tensor:
        """(images, queries), on the device of `positives`."""
        spans = zip(objects.starts, objects.counts, strict=True)
        used = [np.arange(first, first + n) for first, n in spans] if self.sources is None else self.sources
        sizes = [len(indices) * self.groups for indices in used]
        if sizes != [part.shape[0] for part in self.positives]:
            raise ValueError(f"each object must have one positive denoising query in each of the {self.groups} groups")
        repeated = np.concatenate([np.tile(np.asarray(indices), self.groups) for indices in used])
        table = np.stack((repeated, np.arange(len(sizes)).repeat(sizes) * queries)).astype(np.int64)
        rows = torch.cat(tuple(self.positives))
        sources, offsets = upload(table, rows.device)
        return (
            sources.new_full((len(sizes) * queries,), -1).scatter_(0, rows + offsets, sources).view(len(sizes), queries)
        )
