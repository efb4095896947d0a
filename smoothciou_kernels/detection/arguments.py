"""Checks the criterion's arguments, and brings them into the shape that both of its forms take."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arguments import FLOATS
from .box_term import BoxRule, box_rule
from .class_term import ClassLoss, checked_class_loss
from .types import Assigner, Head, Labels, Terms


class CheckedTerms(NamedTuple):
    box: BoxRule
    class_loss: ClassLoss
    class_weights: Tensor | None
    gains: tuple[float, float, float]


def checked_head(head: Head) -> Head:
    boxes, classes = head.box_logits, head.class_logits
    if not head.strides or any(value != int(value) or value < 1 for value in (*head.image_size, *head.strides)):
        raise ValueError(f"image_size {head.image_size} and strides {head.strides} must be positive integers")
    height, width = head.image_size
    head = Head(boxes, classes, (int(height), int(width)), tuple(int(stride) for stride in head.strides))
    anchors = sum(rows * columns for rows, columns in head.level_shapes)
    for name, logits, channels, multiple in (
        ("box_logits", boxes, "4 * bins", 4),
        ("class_logits", classes, "classes", 1),
    ):
        if logits.dtype not in FLOATS:
            raise TypeError(f"{name} must be floating point, not {logits.dtype}")
        if logits.dim() != 3 or logits.shape[2] != anchors or logits.shape[1] % multiple or 0 in logits.shape:
            raise ValueError(
                f"{name} must have shape (images, {channels}, {anchors}) for image_size {head.image_size} and "
                f"strides {head.strides}, not {tuple(logits.shape)}"
            )
    if len(boxes) != len(classes) or boxes.device != classes.device:
        raise ValueError("box_logits and class_logits must hold the same images on one device")
    return head


def checked_labels(labels: Labels, device: torch.device) -> Labels:
    image, category, box = labels
    if box.dim() != 2 or box.shape[1] != 4 or not image.numel() == category.numel() == len(box):
        shapes = ", ".join(str(tuple(part.shape)) for part in labels)
        raise ValueError(f"labels must have shapes (objects,), (objects,) and (objects, 4), not {shapes}")
    parts = image.flatten(), category.flatten(), box
    return Labels(*(part.detach().to(device, torch.float32).resolve_neg().contiguous() for part in parts))


def check_assigner(assigner: Assigner) -> None:
    if not isinstance(assigner.top_k, int) or assigner.top_k < 1:
        raise ValueError(f"top_k must be a positive integer, not {assigner.top_k!r}")
    if not (0 <= assigner.alpha < math.inf and 0 < assigner.beta < math.inf):
        raise ValueError(f"alpha must be at least 0 and beta above 0, not {assigner.alpha} and {assigner.beta}")
    for name, pair in (("small_sides", assigner.small_sides), ("level_range", assigner.level_range)):
        if pair is not None and not (len(pair) == 2 and 0 <= pair[0] <= pair[1] < math.inf):
            raise ValueError(f"{name} must be None or two numbers from 0 up, the smaller first, not {pair!r}")


def checked_terms(terms: Terms, head: Head) -> CheckedTerms:
    (images, classes, _), device, weights = head.class_logits.shape, head.class_logits.device, terms.class_weights
    if weights is not None:
        if weights.requires_grad:
            raise ValueError("detection_loss has no gradient for class_weights: detach them")
        if weights.numel() != classes:
            raise ValueError(f"class_weights must hold {classes} values, not {weights.numel()}")
        weights = weights.to(device, torch.float32).flatten().resolve_neg().contiguous()
    if any(getattr(gain, "requires_grad", False) for gain in terms.gains):
        raise ValueError("detection_loss has no gradient for gains: multiply its result by them")
    box_gain, class_gain, dfl_gain = terms.gains
    return CheckedTerms(
        box_rule(terms, images, math.hypot(*head.image_size), device),
        checked_class_loss(terms.class_loss, terms.class_gamma, terms.class_alpha),
        weights,
        (float(box_gain), float(class_gain), float(dfl_gain)),
    )


def refuse_second_derivative() -> None:
    """For a backward pass, in which gradients are enabled only under create_graph."""
    if torch.is_grad_enabled():
        raise RuntimeError("detection_loss has no second derivative: leave out create_graph, or use box_loss")
