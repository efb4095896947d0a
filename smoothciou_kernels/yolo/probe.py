"""Holds our stand-ins against the installed Ultralytics, whose assigner changes between releases."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.tal import TaskAlignedAssigner

from ..detection import Assigner, Head
from ..detection.pytorch.geometry import anchor_points
from .branches import BoxTerm, FusedBranch, LiveLoss

_TOLERANCE = 1e-4
_IMAGE_SIZE = (192, 256)
# (image, x1, y1, x2, y2). A box with few anchors meets no more than one other box, so the order of its
# worthless anchors, which is arbitrary in Ultralytics, cannot change the result.
_OBJECTS = (
    (0, 30.3, 25.1, 120.7, 110.9),  # four that overlap, two of them nested
    (0, 36.9, 31.7, 126.1, 118.3),
    (0, 25.7, 35.3, 112.9, 105.1),
    (0, 45.1, 41.9, 109.3, 101.7),
    (0, 170.3, 21.3, 175.7, 27.1),  # sides under, between and over the two finest strides
    (0, 201.1, 60.7, 207.7, 72.9),
    (0, 165.3, 101.1, 177.1, 114.3),
    (0, 213.3, 125.7, 224.1, 164.9),
    (0, 45.7, 149.3, 63.9, 170.1),
    (1, 0.0, 0.0, 41.3, 57.7),  # on the border
    (1, 243.1, 170.3, 256.0, 192.0),
    (1, 70.9, 10.7, 230.3, 160.1),
    (1, 13.7, 130.9, 17.9, 137.3),
    (1, 90.3, 178.1, 131.9, 183.3),
)


class Probe:
    """A batch whose predictions are scattered round the nearest objects, and what `stock` makes of it."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        # In float32 on the CPU whatever the defaults, and without touching the run's random numbers.
        generator = torch.Generator().manual_seed(0)
        objects = torch.tensor(_OBJECTS, dtype=torch.float32, device="cpu")
        image, low, high = objects.split((1, 2, 2), 1)
        head = Head(objects, objects, _IMAGE_SIZE, tuple(int(stride) for stride in stock.stride.tolist()))
        points, strides = anchor_points(head)
        remoteness = torch.cdist(points * strides, (low + high) / 2) + 1e4 * (
            image.new_tensor([[[0]], [[1]]]) != image.T
        )
        nearest = remoteness.argmin(2)
        reach = torch.cat((points - low[nearest] / strides, high[nearest] / strides - points), 2)
        reach = (reach * objects.new_empty(reach.shape).uniform_(0.6, 1.4, generator=generator)).clamp(0.2, 12)
        if stock.reg_max > 1:
            reach = -3 * (torch.arange(stock.reg_max, device="cpu") - reach[..., None]).square().clamp(max=9).flatten(2)
        scores = objects.new_empty(2, stock.nc, len(points)).normal_(-1, 1, generator=generator)
        self.logits = torch.cat((reach.transpose(1, 2), scores), 1).to(stock.device)
        self.level_shapes = head.level_shapes
        boxes = torch.cat(((low + high) / 2, high - low), 1) / objects.new_tensor(_IMAGE_SIZE[::-1] * 2)
        category = torch.arange(len(objects), device="cpu")[:, None].float() % stock.nc
        batch = {"batch_idx": image[:, 0], "cls": category, "bboxes": boxes}
        self.batch = {name: values.to(stock.device) for name, values in batch.items()}
        self.expected, items = self.measure(stock)
        self.item_names = tuple(items) if isinstance(items, dict) else None

    def measure(self, criterion: Callable[..., Any]) -> tuple[list[Tensor], Any]:
        logits, boxes = self.logits.clone().requires_grad_(), 4 * self.stock.reg_max
        parts = logits.split([rows * columns for rows, columns in self.level_shapes], 2)
        levels = [part.contiguous().unflatten(2, shape) for part, shape in zip(parts, self.level_shapes, strict=True)]
        as_dict = {"boxes": logits[:, :boxes], "scores": logits[:, boxes:], "feats": levels}
        losses, items = criterion(as_dict if hasattr(self.stock, "parse_output") else levels, self.batch)
        (grad,) = torch.autograd.grad(losses.sum(), logits)
        logged = torch.stack(list(items.values())) if isinstance(items, dict) else items
        return [*losses.detach(), *logged, grad[:, :boxes], grad[:, boxes:]], items

    def agrees_with(self, criterion: Callable[..., Any]) -> bool:
        found, _ = self.measure(criterion)
        return len(found) == len(self.expected) and all(
            (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max()
            for ours, theirs in zip(found, self.expected, strict=True)
        )


def _as_stock(live: LiveLoss) -> LiveLoss:
    return LiveLoss(replace(live.settings, kind="ciou"), live.lambda_dist)


def matching_branch(stock: Any, live: LiveLoss) -> FusedBranch | None:
    """The fused criterion under whichever known rule for small boxes makes it agree with `stock`."""
    probe, theirs = Probe(stock), stock.assigner
    strides = stock.stride.tolist()
    second = strides[min(1, len(strides) - 1)]
    one_to_one = getattr(theirs, "topk2", theirs.topk) != theirs.topk
    for small_sides in ((second, second), (strides[0], second), None):
        assigner = Assigner(theirs.topk, theirs.alpha, theirs.beta, one_to_one, small_sides)
        if probe.agrees_with(FusedBranch(stock, _as_stock(live), assigner, probe.item_names)):
            return FusedBranch(stock, live, assigner, probe.item_names)
    return None


def box_term_fits(stock: Any, live: LiveLoss) -> bool:
    """Whether BoxTerm can stand in for this branch's own. Masks and keypoints play no part in that."""
    detection = object.__new__(v8DetectionLoss)
    vars(detection).update(vars(stock), assigner=TaskAlignedAssigner(num_classes=stock.nc))
    if hasattr(stock, "loss_names"):
        detection.loss_names = ("box", "class", "sides")
    swapped = copy.copy(detection)
    swapped.bbox_loss = BoxTerm(_as_stock(live))
    return Probe(detection).agrees_with(swapped)
