"""The three losses and their gradients. Only the background part of BCE touches every anchor."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...functional import box_loss
from ..types import DFL_MARGIN, Assignment, Head, Labels, Terms
from .geometry import anchor_points, corners_around, distances, in_parts, label_corners


def side_loss(logits: Tensor, reach: Tensor, cell_size: Tensor) -> Tensor:
    """DFL, or with one bin L1 in fractions of the image, averaged over the four sides.

    `logits` is (n, 4, bins), `reach` the true distances in cells, and `cell_size` a cell's (n, 2) share of the image.
    """
    bins = logits.shape[2]
    if bins == 1:
        return ((logits[:, :, 0] - reach).abs() * cell_size.repeat(1, 2)).mean(1)
    gap = torch.arange(bins, device=logits.device) - reach.clamp(0, bins - 1 - DFL_MARGIN)[:, :, None]
    return -((1 - gap.abs()).clamp(min=0) * logits.log_softmax(2)).sum(2).mean(1)


class _Positives:
    """The anchors that have an object."""

    def __init__(self, head: Head, labels: Labels, assignment: Assignment, terms: Terms, backend: str) -> None:
        self.terms, self.backend = terms, backend
        self.image, self.anchor = (assignment.label >= 0).nonzero(as_tuple=True)
        label = assignment.label[self.image, self.anchor]
        self.weight = assignment.weight[self.image, self.anchor]
        self.category = labels.category.long()[label]
        self.class_target = self.weight * (1 if terms.class_weights is None else terms.class_weights[self.category])
        self.box_logits = head.box_logits[self.image, :, self.anchor].float()
        self.points, strides = (values[self.anchor] for values in anchor_points(head))
        self.target = label_corners(head, labels)[label] / strides
        self.cell_size = strides / strides.new_tensor(head.image_size[::-1])

    def box_terms(self, box_logits: Tensor) -> tuple[Tensor, Tensor]:
        logits, terms = box_logits.unflatten(1, (4, -1)), self.terms
        box = box_loss(
            corners_around(self.points, distances(logits)),
            self.target,
            box_format="xyxy",
            kind=terms.kind,
            reduction="sum",
            weight=self.weight,
            lambda_dist=terms.lambda_dist,
            eps_shape=terms.eps_shape,
            diagonal=terms.diagonal,
            backend=self.backend,
        )
        reach = torch.cat((self.points - self.target[:, :2], self.target[:, 2:] - self.points), 1)
        return box, (side_loss(logits, reach, self.cell_size) * self.weight).sum()


def losses(head: Head, labels: Labels, assignment: Assignment, terms: Terms, backend: str) -> tuple[Tensor, Tensor]:
    """The three losses, and their divisor."""
    positives = _Positives(head, labels, assignment, terms, backend)
    box, sides = positives.box_terms(positives.box_logits)
    # BCE is softplus(logit) - target * logit, and the target is 0 nearly everywhere.
    by_class = torch.cat([softplus(part.float()).sum(2) for part in in_parts(head.class_logits)])
    background = (by_class if terms.class_weights is None else by_class * terms.class_weights).sum()
    hits = head.class_logits[positives.image, positives.category, positives.anchor].float() * positives.class_target
    divisor = assignment.weight.sum().clamp(min=1)
    return torch.stack((box, background - hits.sum(), sides)) * divisor.new_tensor(terms.gains) / divisor, divisor


def gradients(
    head: Head, labels: Labels, assignment: Assignment, terms: Terms, backend: str, divisor: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    positives = _Positives(head, labels, assignment, terms, backend)
    image, anchor, category = positives.image, positives.anchor, positives.category
    box_scale, class_scale, side_scale = upstream * divisor.new_tensor(terms.gains) / divisor

    with torch.enable_grad():
        rows = positives.box_logits.requires_grad_()
        (grad_rows,) = torch.autograd.grad(positives.box_terms(rows), rows, (box_scale, side_scale))
    grad_boxes = torch.zeros_like(head.box_logits)
    grad_boxes[image, :, anchor] = grad_rows.to(grad_boxes.dtype)

    scale = class_scale.expand(head.class_logits.shape[1])
    scale = scale if terms.class_weights is None else scale * terms.class_weights
    grad_classes = torch.empty_like(head.class_logits)
    for logits, grad in zip(in_parts(head.class_logits), in_parts(grad_classes), strict=True):
        torch.mul(logits.float().sigmoid(), scale[:, None], out=grad)
    hits = (head.class_logits[image, category, anchor].float().sigmoid() - positives.weight) * scale[category]
    grad_classes[image, category, anchor] = hits.to(grad_classes.dtype)
    return grad_boxes, grad_classes
