"""The keypoint losses of pose models, and the keypoints' similarity by which YOLO26 ranks anchors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import check_count
from ....core.backends.layout import readable
from ..arguments import (
    as_floats,
    check_output,
    check_type,
    checked_assignment,
    checked_gains,
    checked_head,
    checked_labels,
)
from ..forms import IMAGES, OBJECTS, Forms, Results, Sample
from ..types import Assignment, Head, Labels

KEYPOINT_EPS = 1e-9
OBJECT_SHARE = 0.53  # the part of its box that an object is taken to fill, when anchors are ranked by keypoints
LARGEST_ERROR = 100.0  # a flow gets no error of more than this many spreads


class Keypoints(NamedTuple):
    """A pose head's outputs, and the true keypoints. A keypoint lies `scale * output + shift` cells from its anchor."""

    predicted: Tensor  # (images, keypoints * columns, anchors). The columns are x, y and optionally a visibility logit.
    truth: Tensor  # (objects, keypoints, 2 or 3): x and y as fractions of the image, and optionally 0 for "not visible"
    sigmas: Tensor  # (keypoints,): how far each may be off, as in COCO's keypoint similarity (OKS)
    scale: float = 2.0  # YOLO26 has 1.0
    shift: float = -0.5  # YOLO26 has 0.0

    @property
    def columns(self) -> tuple[int, int]:
        """Of the predicted keypoints, and of the true ones."""
        return self.predicted.shape[1] // self.sigmas.shape[0], self.truth.shape[2]


class Flow(NamedTuple):
    """What YOLO26's third keypoint loss needs: residual log-likelihood estimation (RLE), arXiv:2107.11291."""

    spreads: Tensor  # (images, keypoints * 2, anchors): the logit of each keypoint's expected error in x and y
    weights: Tensor  # (keypoints,)
    log_prob: Callable[[Tensor], Tensor]  # from (n, 2) errors to (n,) log-densities, each row by itself
    # For an assignment of your own: a bound on the mean, which saves the wait for the GPU to count the positives.
    positives_per_object: int | None = None


def checked_keypoints(keypoints: Keypoints, head: Head, labels: Labels) -> Keypoints:
    check_type("keypoints", keypoints, Keypoints)
    (images, _, anchors), device, objects = head.box_logits.shape, head.box_logits.device, labels.box.shape[0]
    sigmas, (predicted, truth) = as_floats("sigmas", keypoints.sigmas, 1, device), keypoints[:2]
    check_output("predicted", predicted, (images, "keypoints * columns", anchors), device)
    check_type("the true keypoints", truth, Tensor)
    count = sigmas.shape[0]
    if predicted.shape[1] not in (2 * count, 3 * count):
        raise ValueError(
            f"there are {count} sigmas, so the predicted keypoints must have {2 * count} or {3 * count} channels, "
            f"not {predicted.shape[1]}"
        )
    if not objects:  # nothing will be read, so any shape will do
        truth = sigmas.new_empty(0, count, 3)
    elif truth.shape not in ((objects, count, 3), (objects, count, 2)):
        raise ValueError(f"the true keypoints must have shape ({objects}, {count}, 2 or 3), not {tuple(truth.shape)}")
    truth = as_floats("the true keypoints", truth, 3, device)
    return Keypoints(readable(predicted), truth, sigmas, float(keypoints.scale), float(keypoints.shift))


def _checked_flow(flow: Flow, keypoints: Keypoints, assignment: Assignment) -> Flow:
    """Its `positives_per_object` becomes a number."""
    check_type("flow", flow, Flow)
    (images, _, anchors), device, count = keypoints.predicted.shape, keypoints.sigmas.device, keypoints.sigmas.shape[0]
    weights, most = as_floats("the flow's weights", flow.weights, 1, device), flow.positives_per_object
    if weights.numel() != count:
        raise ValueError(f"the flow's weights must hold {count} values, not {weights.numel()}")
    if most is not None:
        check_count("positives_per_object", most)
    check_output("spreads", flow.spreads, (images, 2 * count, anchors), device)
    most = max(most or 0, getattr(assignment, "positives_per_object", 0))
    most = most or int((assignment.label >= 0).sum()) // max(len(keypoints.truth), 1) + 1
    return Flow(readable(flow.spreads), weights, flow.log_prob, most)


def sample_keypoints(sample: Sample, head: Head, like: Keypoints, objects: int = OBJECTS) -> Keypoints:
    (columns, true_columns), count = like.columns, 3
    truth = 0.3 + 0.4 * sample.noise(objects, count, true_columns)
    truth[..., 2:] = truth[..., 2:] > 0.4
    predicted = sample.output(sample.noise(IMAGES, columns * count, head.box_logits.shape[2]) - 0.5, like.predicted)
    return Keypoints(predicted, sample.placed(truth), sample.placed(0.2 + 0.2 * sample.noise(count)))


def _sample(sample: Sample, like_head: Head, like: Keypoints, flow: Flow | None) -> Results:
    head, spreads = sample.head(like_head), None
    keypoints, anchors = sample_keypoints(sample, head, like), head.box_logits.shape[2]
    if flow:
        spreads = sample.output(2 * sample.noise(IMAGES, 2 * len(keypoints.sigmas), anchors) - 1, flow.spreads)
        flow = Flow(spreads, keypoints.sigmas + 1, lambda errors: errors.square().sum(1) / -2, anchors)
    gains = (12.0, 1.0, 0.5)[: 3 if flow else 2]
    losses = sample.form.keypoint_losses(head, sample.labels(head), sample.anchor_labels(head), keypoints, flow, gains)
    return sample.with_gradients(losses, keypoint=keypoints.predicted, spread=spreads)


_FORMS = Forms("the keypoint losses", __name__, _sample)


@torch.compiler.disable
def keypoint_losses(
    head: Head,
    labels: Labels,
    assignment: Assignment,
    keypoints: Keypoints,
    flow: Flow | None = None,
    *,
    gains: tuple[float, ...] | None = None,
    backend: str = "auto",
) -> Tensor:
    """YOLO's losses for the keypoints' locations and visibility, and with a `flow` YOLO26's third.

    Args:
        head, labels, assignment, backend: as in `mask_loss`.
        keypoints: the predicted and the true keypoints.
        flow: the predicted spreads, and the density of the errors.
        gains: a factor for each loss.

    Returns:
        A float32 vector. The first loss is the mean over the positive anchors of 1 - OKS. The second is the mean BCE
        of the visibility logits, or 0 if there are none. The third is the mean negative log-likelihood of the visible
        keypoints' errors, and at least 0.
    """
    head, terms = checked_head(head), 2 if flow is None else 3
    labels = checked_labels(labels, head.box_logits.device)
    keypoints, assignment = checked_keypoints(keypoints, head, labels), checked_assignment(assignment, head, labels)
    flow = None if flow is None else _checked_flow(flow, keypoints, assignment)
    gains = checked_gains((1.0,) * terms if gains is None else gains, terms)
    outputs, variant = (keypoints.predicted, flow and flow.spreads), (head.strides, keypoints.columns)
    form = _FORMS.choose(backend, outputs, variant, head, keypoints, flow)
    return form.keypoint_losses(head, labels, assignment.label, keypoints, flow, gains)
