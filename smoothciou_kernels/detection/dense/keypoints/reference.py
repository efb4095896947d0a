"""The keypoint losses, on the rows of the positive anchors alone."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..geometry import grid_of, label_corners
from ..types import Head, Labels
from . import KEYPOINT_EPS, LARGEST_ERROR, OBJECT_SHARE, Flow, Keypoints


class _Pairs:
    """The keypoints of some (label, anchor) pairs. Lengths are in the anchor's cells."""

    def __init__(self, head: Head, labels: Labels, keypoints: Keypoints, *pairs: Tensor) -> None:
        (label, image, anchor), grid = pairs, grid_of(head)
        strides, truth = grid.strides[anchor], keypoints.truth[label]
        self.outputs = keypoints.predicted[image, :, anchor].float().unflatten(1, (len(keypoints.sigmas), -1))
        found = self.outputs[..., :2] * keypoints.scale + (grid.points[anchor] + keypoints.shift)[:, None]
        self.offsets = found - truth[..., :2] * grid.extent[:2] / strides[:, None]
        self.visibility = truth[..., 2] if truth.shape[2] == 3 else torch.ones_like(truth[..., 0])
        corners = label_corners(head, labels)[label] / strides
        self.areas, self.sigmas = (corners[:, 2:] - corners[:, :2]).prod(1, keepdim=True), keypoints.sigmas

    def similarity(self, area_share: float = 1.0) -> Tensor:
        """(pairs, keypoints), from 0 to 1."""
        variance = (2 * self.sigmas).square() * (self.areas * area_share + KEYPOINT_EPS)
        return (self.offsets.square().sum(2) / (-2 * variance)).exp()


def keypoint_overlap(head: Head, labels: Labels, keypoints: Keypoints, box_overlap: Tensor, *pairs: Tensor) -> Tensor:
    """Each (label, image, anchor)'s OKS, or its box's overlap if the object has no visible keypoint."""
    rows = _Pairs(head, labels, keypoints, *pairs)
    visible = rows.visibility > 0
    count = visible.sum(1)
    return torch.where(count > 0, (rows.similarity(OBJECT_SHARE) * visible).sum(1) / count, box_overlap)


def _likelihood_loss(flow: Flow, spread_logits: Tensor, offsets: Tensor, visible: Tensor) -> Tensor:
    spreads = spread_logits.float().sigmoid().clamp(min=torch.finfo(spread_logits.dtype).tiny)
    errors = offsets / (spreads + KEYPOINT_EPS)
    counted = (visible & errors.isfinite().all(2)).nonzero(as_tuple=True)
    errors, spreads = errors[counted].clamp(-LARGEST_ERROR, LARGEST_ERROR), spreads[counted]
    # In x and in y, the negative log-likelihood under a Laplace distribution and under the flow.
    by_axis = 2 * spreads.log() + math.log(2) + errors.abs() - flow.log_prob(errors)[:, None]
    return ((by_axis.sum(1) * flow.weights[counted[1]]).sum() / max(len(errors), 1)).clamp(min=0)


def keypoint_losses(
    head: Head, labels: Labels, anchor_labels: Tensor, keypoints: Keypoints, flow: Flow | None, gains: tuple[float, ...]
) -> Tensor:
    image, anchor = (anchor_labels >= 0).nonzero(as_tuple=True)
    rows, positives = _Pairs(head, labels, keypoints, anchor_labels[image, anchor], image, anchor), max(len(image), 1)
    visible = rows.visibility != 0
    misses = ((1 - rows.similarity()) * visible).sum(1) / (visible.sum(1) + KEYPOINT_EPS)
    logits = rows.outputs[..., 2:]  # with two columns there are none, and their loss is 0
    wanted = visible[..., None].expand_as(logits).float()
    seen = binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(keypoints.sigmas)
    losses = [misses.sum() / positives, seen / positives]
    if flow is not None:
        spread_logits = flow.spreads[image, :, anchor].unflatten(1, (-1, 2))
        likelihood = _likelihood_loss(flow, spread_logits, rows.offsets, visible)
        losses.append(likelihood * (math.nan if len(image) > (flow.positives_per_object or 0) * len(labels.box) else 1))
    return torch.stack([loss * gain for loss, gain in zip(losses, gains, strict=True)])
