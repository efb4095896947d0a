"""Checks the arguments that all terms share, and brings them into the shape that both forms take."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.arguments import FLOATS
from ...core.backends import gpu
from ...core.backends.layout import is_readable, readable
from .geometry import are_fractions, are_sound
from .types import LARGEST_CENTRE, Assignment, Head, Labels, level_shapes


def check_type(name: str, value: object, wanted: type) -> None:
    if not isinstance(value, wanted):
        joins = wanted is Tensor and isinstance(value, list | tuple) and all(isinstance(v, Tensor) for v in value)
        advice = ". Join its tensors: a head's levels with torch.cat([level.flatten(2) for level in levels], 2)" * joins
        raise TypeError(f"{name} must be of type {wanted.__name__}, not {type(value).__name__}{advice}")


@functools.lru_cache(256)
def _fits(shape: torch.Size, wanted: tuple[int | str, ...]) -> bool:
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size > 0 if type(due) is str else size == due for size, due in sizes)


def check_output(name: str, values: Tensor, shape: tuple[int | str, ...], device: torch.device | None = None) -> None:
    """One of the network's outputs. A word in `shape` stands for any size above 0."""
    check_type(name, values, Tensor)
    if values.dtype not in FLOATS:
        raise TypeError(f"{name} must be floating point, not {values.dtype}")
    if not _fits(values.shape, shape):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(values.shape)}")
    if device and values.device != device:
        raise ValueError(f"{name} must be on {device}, with the head's other outputs, not on {values.device}")


@functools.lru_cache(256)
def _checked_grid(image_size: tuple[Any, ...], strides: tuple[Any, ...]) -> tuple[Any, tuple[int, ...], int]:
    """Both as integers, and the number of anchors."""
    if len(image_size) != 2 or not strides or any(v != int(v) or v < 1 for v in (*image_size, *strides)):
        raise ValueError
    (height, width), strides = map(int, image_size), tuple(map(int, strides))
    return (height, width), strides, sum(rows * columns for rows, columns in level_shapes((height, width), strides))


def checked_head(head: Head) -> Head:
    check_type("head", head, Head)
    boxes, classes, image_size, strides, angles = head
    try:
        image_size, strides, anchors = _checked_grid(tuple(image_size), tuple(strides))
    except (TypeError, ValueError):
        raise ValueError(
            "image_size must be (height, width) and strides a tuple with one for each level, all positive integers, "
            f"not {image_size!r} and {strides!r}"
        ) from None
    for name, logits, channels, multiple in (
        ("box_logits", boxes, "4 * bins", 4),
        ("class_logits", classes, "classes", 1),
    ):
        check_type(name, logits, Tensor)
        if logits.dtype not in FLOATS:
            raise TypeError(f"{name} must be floating point, not {logits.dtype}")
        shape = logits.shape
        if len(shape) != 3 or shape[2] != anchors or shape[1] % multiple or 0 in shape:
            raise ValueError(
                f"{name} must have shape (images, {channels}, {anchors}) for image_size {image_size} and "
                f"strides {strides}, not {tuple(shape)}"
            )
    if boxes.shape[0] != classes.shape[0] or boxes.device != classes.device:
        raise ValueError("box_logits and class_logits must hold the same images on one device")
    if angles is not None:
        check_output("angles", angles, (boxes.shape[0], 1, anchors), boxes.device)
    return Head(boxes, classes, image_size, strides, angles)


def _floats(values: Tensor, dimensions: int, device: torch.device) -> Tensor:
    """Contiguous float32, outside autograd. Asking whether it already is costs a fraction of converting."""
    if values.requires_grad or not (values.dtype is torch.float32 and is_readable(values) and values.device == device):
        values = readable(values.detach().to(device, torch.float32))
    return values if values.dim() == dimensions else values.flatten()


def as_floats(name: str, values: Tensor, dimensions: int, device: torch.device) -> Tensor:
    check_type(name, values, Tensor)
    if values.requires_grad:
        raise ValueError(f"there is no gradient for {name}: detach them")
    return _floats(values, dimensions, device)


class _CheckedLabels(Labels):
    """An adapter checks a step's labels once, and passes them to each term."""


def checked_labels(labels: Labels, device: torch.device, is_oriented: bool = False) -> Labels:
    if type(labels) is _CheckedLabels:
        return labels
    check_type("labels", labels, Labels)
    (image, category, box), numbers = labels, 5 if is_oriented else 4
    if not (isinstance(image, Tensor) and isinstance(category, Tensor) and isinstance(box, Tensor)):
        for name, part in labels._asdict().items():
            check_type(f"labels.{name}", part, Tensor)
    if box.dim() != 2 or box.shape[1] != numbers or not image.numel() == category.numel() == box.shape[0]:
        shapes = ", ".join(str(tuple(part.shape)) for part in labels)
        why = ": this head needs a data set of oriented boxes" if is_oriented else ""
        raise ValueError(f"labels must have shapes (objects,), (objects,) and (objects, {numbers}), not {shapes}{why}")
    if box.is_cpu and box.shape[0] and not float((box[:, :4] if is_oriented else box).max()) <= LARGEST_CENTRE:
        for row in box[~are_fractions(box) & box.isfinite().all(1) & (image.flatten().cpu() >= 0)][:1].tolist():
            raise ValueError(f"labels.box must be cxcywh in fractions of the image, not in pixels, but one is {row}")
    return _CheckedLabels(_floats(image, 1, device), _floats(category, 1, device), _floats(box, 2, device))


def checked_gains(gains: Sequence[float], *lengths: int) -> tuple[float, ...]:
    if not hasattr(gains, "__len__") or len(gains) not in lengths:
        raise ValueError(f"gains must hold {' or '.join(map(str, lengths))} numbers, one for each loss, not {gains!r}")
    for gain in gains:
        if getattr(gain, "requires_grad", False):
            raise ValueError("there is no gradient for gains: multiply the result by them")
    return tuple(map(float, gains))


def checked_assignment(assignment: Assignment, head: Head, labels: Labels, trusts: bool = True) -> Assignment:
    """A user's own is checked with one wait for the GPU. Under graph capture a fault makes the weights NaN instead."""
    check_type("assignment", assignment, Assignment)
    (images, _, anchors), device, objects = head.box_logits.shape, head.box_logits.device, labels.box.shape[0]
    is_trusted = trusts and hasattr(assignment, "positives_per_object")
    if is_trusted and assignment.label.shape == (images, anchors) and assignment.label.device == device:
        return assignment
    for name, part in zip(("assignment.label", "assignment.weight"), assignment, strict=True):
        check_type(name, part, Tensor)
        if part.shape != (images, anchors) or part.device != device:
            raise ValueError(
                f"the assignment is not of this head: {name} must have shape ({images}, {anchors}) on {device}, "
                f"not {tuple(part.shape)} on {part.device}"
            )
    if assignment.label.dtype is torch.bool:
        raise TypeError("assignment.label must hold each anchor's row in Labels, or -1 for background, not booleans")
    row, weight = assignment.label.long(), as_floats("assignment.weight", assignment.weight, 2, device)
    positive = (row >= 0) & (row < objects)
    # A last row stands for the background.
    own = torch.nn.functional.pad(torch.stack((labels.image, are_sound(head, labels).float())), (0, 1))
    image, is_sound = own[:, torch.where(positive, row, objects)]
    faults = {
        f"its label must be -1 or one of the {objects} rows in Labels": (row != assignment.label.float())
        | ~(positive | (row == -1)),
        "its object has a class out of range, or a box that is not in fractions of the image": positive
        & (is_sound == 0),
        "its object is padding or of another image: a label counts the rows of the whole batch": positive
        & (image != torch.arange(images, device=device)[:, None]),
        "its weight must be from 0 to 1": positive & ~((weight >= 0) & (weight <= 1.01)),  # an IoU may round past 1
    }
    found = torch.stack(list(faults.values()))
    weight = torch.where(positive, weight, 0)
    if gpu.is_capturing(device):
        positive, weight = positive & ~found.any(0), torch.where(found.any(), math.nan, weight)
    elif found.any():
        fault, image_number, anchor = found.nonzero()[0].tolist()
        raise ValueError(f"the assignment is wrong at anchor {anchor} of image {image_number}: {list(faults)[fault]}")
    return Assignment(readable(torch.where(positive, row, -1).int()), readable(weight))


def refuse_second_derivative() -> None:
    """For a backward pass, in which gradients are enabled only under create_graph."""
    if torch.is_grad_enabled():
        raise RuntimeError("detection_loss has no second derivative: leave out create_graph, or use box_loss")
