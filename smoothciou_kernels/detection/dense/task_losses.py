"""The public losses of segment and pose models. They are computed on an assignment from `loss_and_assignment`."""

import torch
from torch import Tensor

from . import task_samples
from .arguments import checked_head, checked_labels
from .criterion import form_for
from .task_arguments import (
    checked_anchor_labels,
    checked_flow,
    checked_gain,
    checked_keypoints,
    checked_masks,
    checked_output,
)
from .task_types import Flow, Keypoints, Masks
from .types import Assignment, Head, Labels


@torch.compiler.disable
def mask_loss(
    head: Head, labels: Labels, assignment: Assignment, masks: Masks, *, gain: float = 1.0, backend: str = "auto"
) -> Tensor:
    """YOLO's instance mask loss. It is computed only inside each object's box.

    Args:
        head, labels, assignment: what `loss_and_assignment` was given, and the assignment that it returned.
        masks: the predicted and the true masks. Prototypes of another size than the truth are resized bilinearly.
        gain: a factor for the result.
        backend: as in `box_loss`.

    Returns:
        A float32 scalar: the mean over the positive anchors of the BCE inside the object's box, divided by the box's
        area. Without positives it is 0, and still in the graph.
    """
    head = checked_head(head)
    labels = checked_labels(labels, head.box_logits.device)
    masks = checked_masks(masks, head, labels)
    form = form_for(backend, masks[:2], task_samples.mask_loss)
    return form.mask_loss(head, labels, checked_anchor_labels(assignment, head), masks, checked_gain(gain))


@torch.compiler.disable
def semantic_loss(logits: Tensor, classes: Tensor, *, gain: float = 1.0, backend: str = "auto") -> Tensor:
    """YOLO26's semantic term: the mean of BCE and of the Dice loss of each image and class.

    Args:
        logits: (images, classes, rows, columns).
        classes: (images, rows, columns), each pixel's class, or -1 where there is no object.
        gain, backend: as in `mask_loss`.

    Returns:
        A float32 scalar.
    """
    logits = checked_output("logits", logits, ("images", "classes", "rows", "columns"), logits.device)
    if classes.shape != (shape := (logits.shape[0], *logits.shape[2:])):
        raise ValueError(f"classes must have shape {shape}, like the logits, not {tuple(classes.shape)}")
    classes = classes.detach().to(logits.device, torch.float32).resolve_neg().contiguous()
    return form_for(backend, (logits,), task_samples.semantic_loss).semantic_loss(logits, classes, checked_gain(gain))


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
    keypoints, gains = checked_keypoints(keypoints, head, labels), tuple(map(checked_gain, gains or (1.0,) * terms))
    if len(gains) != terms:
        raise ValueError(f"gains must hold {terms} values, one for each loss, not {len(gains)}")
    if flow is None:
        form = form_for(backend, (keypoints.predicted,), task_samples.keypoint_losses)
    else:
        flow = checked_flow(flow, keypoints)
        form = form_for(backend, (keypoints.predicted, flow.spreads), task_samples.flow_losses)
    return form.keypoint_losses(head, labels, checked_anchor_labels(assignment, head), keypoints, flow, gains)
