"""Checks the criterion's arguments, and brings them into the shape that both of its forms take."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.arguments import FLOATS
from .terms.box_rule import BoxRule, box_rule
from .terms.class_term import ClassLoss, checked_class_loss
from .types import Assigner, Head, Labels, Terms, as_box_term, level_shapes

_CIOU = as_box_term("ciou", {})


class CheckedTerms(NamedTuple):
    box: BoxRule
    class_loss: ClassLoss
    class_weights: Tensor | None
    gains: tuple[float, ...]  # one for each loss
    dfl_turns: bool


@functools.lru_cache(256)
def _checked_grid(image_size: tuple[Any, ...], strides: tuple[Any, ...]) -> tuple[Any, tuple[int, ...], int]:
    """Both as integers, and the number of anchors."""
    if not strides or any(value != int(value) or value < 1 for value in (*image_size, *strides)):
        raise ValueError(f"image_size {image_size} and strides {strides} must be positive integers")
    (height, width), strides = map(int, image_size), tuple(map(int, strides))
    return (height, width), strides, sum(rows * columns for rows, columns in level_shapes((height, width), strides))


def checked_head(head: Head) -> Head:
    boxes, classes = head.box_logits, head.class_logits
    image_size, strides, anchors = _checked_grid(tuple(head.image_size), tuple(head.strides))
    head = Head(boxes, classes, image_size, strides, angles := head.angles)
    for name, logits, channels, multiple in (
        ("box_logits", boxes, "4 * bins", 4),
        ("class_logits", classes, "classes", 1),
    ):
        if logits.dtype not in FLOATS:
            raise TypeError(f"{name} must be floating point, not {logits.dtype}")
        shape = logits.shape
        if len(shape) != 3 or shape[2] != anchors or shape[1] % multiple or 0 in shape:
            raise ValueError(
                f"{name} must have shape (images, {channels}, {anchors}) for image_size {head.image_size} and "
                f"strides {head.strides}, not {tuple(logits.shape)}"
            )
    if boxes.shape[0] != classes.shape[0] or boxes.device != classes.device:
        raise ValueError("box_logits and class_logits must hold the same images on one device")
    if angles is not None:
        wanted = (boxes.shape[0], 1, anchors)
        if angles.shape != wanted or angles.dtype not in FLOATS or angles.device != boxes.device:
            raise ValueError(
                f"angles must be floats of shape {wanted} on {boxes.device}, not {angles.dtype} of shape "
                f"{tuple(angles.shape)} on {angles.device}"
            )
    return head


def _as_floats(values: Tensor, dimensions: int, device: torch.device) -> Tensor:
    """Contiguous float32, outside autograd. Asking whether it already is costs a fraction of converting."""
    is_plain = (
        values.dtype is torch.float32 and values.is_contiguous() and not (values.requires_grad or values.is_neg())
    )
    if not (is_plain and values.device == device):
        values = values.detach().to(device, torch.float32).resolve_neg().contiguous()
    return values if values.dim() == dimensions else values.flatten()


def checked_labels(labels: Labels, device: torch.device, is_oriented: bool = False) -> Labels:
    (image, category, box), numbers = labels, 5 if is_oriented else 4
    if box.dim() != 2 or box.shape[1] != numbers or not image.numel() == category.numel() == box.shape[0]:
        shapes = ", ".join(str(tuple(part.shape)) for part in labels)
        why = ": this head needs a data set of oriented boxes" if is_oriented else ""
        raise ValueError(f"labels must have shapes (objects,), (objects,) and (objects, {numbers}), not {shapes}{why}")
    return Labels(_as_floats(image, 1, device), _as_floats(category, 1, device), _as_floats(box, 2, device))


def checked_assigner(assigner: Assigner, head: Head) -> Assigner:
    """Its `kind` becomes a BoxTerm."""
    if not isinstance(assigner.top_k, int) or assigner.top_k < 1:
        raise ValueError(f"top_k must be a positive integer, not {assigner.top_k!r}")
    if not (0 <= assigner.alpha < math.inf and 0 < assigner.beta < math.inf):
        raise ValueError(f"alpha must be at least 0 and beta above 0, not {assigner.alpha} and {assigner.beta}")
    for name, pair in (("small_sides", assigner.small_sides), ("level_range", assigner.level_range)):
        if pair is not None and not (len(pair) == 2 and 0 <= pair[0] <= pair[1] < math.inf):
            raise ValueError(f"{name} must be None or two numbers from 0 up, the smaller first, not {pair!r}")
    if head.angles is not None and (assigner.level_range is not None or isinstance(assigner.overlap, tuple)):
        raise ValueError("the assigner cannot use level_range, masks or keypoints with oriented boxes")
    is_default = assigner.kind == "ciou" and not assigner.settings
    term = _CIOU if is_default else as_box_term(assigner.kind, assigner.settings or {})
    term.kind.check_ranks()
    if assigner.overlap is not None and term.kind is not _CIOU.kind:
        raise ValueError(
            f"the assigner cannot rank by {term.kind.name}: it has masks, keypoints or an overlap function"
        )
    return Assigner(*assigner[:-2], term.on_image(math.hypot(*head.image_size)))


def checked_terms(terms: Terms, head: Head) -> CheckedTerms:
    (images, classes, _), device, weights = head.class_logits.shape, head.class_logits.device, terms.class_weights
    if weights is not None:
        if weights.requires_grad:
            raise ValueError("detection_loss has no gradient for class_weights: detach them")
        if weights.numel() != classes:
            raise ValueError(f"class_weights must hold {classes} values, not {weights.numel()}")
        weights = _as_floats(weights, 1, device)
    if any(getattr(gain, "requires_grad", False) for gain in terms.gains):
        raise ValueError("detection_loss has no gradient for gains: multiply its result by them")
    gains = tuple(map(float, terms.gains))
    if len(gains) != 3 and not (len(gains) == 4 and head.angles is not None):
        raise ValueError(f"gains must hold three numbers, or four for an oriented head, not {len(gains)}")
    return CheckedTerms(
        box_rule(terms, images, math.hypot(*head.image_size), device),
        checked_class_loss(terms.class_loss, terms.class_gamma, terms.class_alpha),
        weights,
        gains if head.angles is None else (*gains, 1.0)[:4],
        bool(terms.dfl_turns),
    )


def refuse_second_derivative() -> None:
    """For a backward pass, in which gradients are enabled only under create_graph."""
    if torch.is_grad_enabled():
        raise RuntimeError("detection_loss has no second derivative: leave out create_graph, or use box_loss")
