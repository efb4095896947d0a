"""The three losses. Only the background part of the class loss touches every anchor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...upload import upload
from .. import oriented
from ..arguments import refuse_second_derivative
from ..geometry import distances, grid_of, in_parts, joined, label_corners
from ..types import DFL_MARGIN, Assignment, Head, Labels
from . import CheckedTerms


def dfl_or_l1(logits: Tensor, reach: Tensor, cell_size: Tensor) -> Tensor:
    """DFL, or with one bin L1 in fractions of the image, averaged over the four sides.

    `logits` is (n, 4, bins), `reach` the true distances in cells, and `cell_size` a cell's (n, 4) share of the image.
    """
    bins = logits.shape[2]
    if bins == 1:
        return ((logits.squeeze(2) - reach).abs() * cell_size).mean(1)
    gap = torch.arange(bins, device=logits.device) - reach.clamp(0, bins - 1 - DFL_MARGIN)[:, :, None]
    wanted = 1 - gap.abs()
    # Not a product with 0, since an unused bin may hold -inf.
    return torch.where(wanted > 0, wanted * logits.log_softmax(2), 0).sum((1, 2)) / -4


class _ReadHead(torch.autograd.Function):
    """The positives' box and class logits, and the sum of the class loss over all other logits, without its factor.

    Each gradient is written once, in the head's own dtype.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        box_logits, class_logits, image, category, anchor, class_weights, class_loss = arguments
        ctx.save_for_backward(box_logits, class_logits, image, category, anchor, class_weights)
        ctx.class_loss = class_loss
        hits = class_logits[image, category, anchor].float()
        by_class = joined([class_loss.background(part.float()).sum(2) for part in in_parts(class_logits)])
        at_hits = class_loss.background(hits)
        if class_weights is not None:
            by_class, at_hits = by_class * class_weights, at_hits * class_weights[category]
        return box_logits[image, :, anchor].float(), hits, by_class.sum() - at_hits.sum()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        box_logits, class_logits, image, category, anchor, class_weights = ctx.saved_tensors
        grad_rows, grad_hits, grad_rest = upstream
        grad_boxes, grad_classes = torch.zeros_like(box_logits), torch.empty_like(class_logits)
        grad_boxes[image, :, anchor] = grad_rows.to(grad_boxes.dtype)
        scale = grad_rest if class_weights is None else grad_rest * class_weights[:, None]
        for logits, grad in zip(in_parts(class_logits), in_parts(grad_classes), strict=True):
            torch.mul(ctx.class_loss.background_gradient(logits.float()), scale, out=grad)
        grad_classes[image, category, anchor] = grad_hits.to(grad_classes.dtype)
        return grad_boxes, grad_classes, None, None, None, None, None


def losses(head: Head, labels: Labels, assignment: Assignment, terms: CheckedTerms, backend: str) -> Tensor:
    image, anchor = (assignment.label >= 0).nonzero(as_tuple=True)
    label, weight = assignment.label[image, anchor], assignment.weight[image, anchor]
    category, grid = labels.category[label].long(), grid_of(head)
    rows, hits, rest = _ReadHead.apply(*head[:2], image, category, anchor, terms.class_weights, terms.class_loss)

    logits, points, strides = rows.unflatten(1, (4, -1)), grid.points[anchor], grid.strides[anchor]
    if head.angles is None:
        target, points = label_corners(head, labels)[label], points[:, None]
        pred = points.addcmul(distances(logits).unflatten(1, (2, 2)), grid.signs).flatten(1) * strides
        reach, more = (((target / strides).unflatten(1, (2, 2)) - points) * grid.signs).flatten(1), []
    else:
        pred = oriented.boxes_around(points, distances(logits), head.angles[image, :, anchor].float(), strides)
        target = oriented.label_boxes(head, labels)[label]
        reach = oriented.reach_to_sides(points, oriented.scaled(target, 1 / strides), terms.dfl_turns)
        more = [(oriented.angle_losses(pred, target) * weight).sum()]
    box = terms.box.total(pred, target, weight, image, strides, backend)
    sides = dfl_or_l1(logits, reach, strides / grid.extent) * weight
    found = terms.class_loss(hits, weight)
    found = found if terms.class_weights is None else found * terms.class_weights[category]
    sums = box, found.sum().add(rest, alpha=terms.class_loss.background_factor), sides.sum(), *more
    gains = upload(np.array(terms.gains, np.float32), weight.device)
    return torch.stack(sums) * (gains / assignment.weight.sum().clamp(min=1))
