"""Checks the arguments of the mask and keypoint losses, and brings them into the shape that both forms take."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ...core.arguments import FLOATS
from .arguments import _as_floats
from .task_types import Flow, Keypoints, Masks
from .types import Assignment, Head, Labels


def _dense(values: Tensor) -> Tensor:
    return values if values.is_contiguous() and not values.is_neg() else values.resolve_neg().contiguous()


def checked_output(name: str, values: Tensor, shape: tuple[int | str, ...], device: torch.device) -> Tensor:
    """One of the network's outputs. A word in `shape` stands for any size above 0."""
    if values.dtype not in FLOATS:
        raise TypeError(f"{name} must be floating point, not {values.dtype}")
    if values.dim() != len(shape) or not all(
        size > 0 if type(wanted) is str else size == wanted for size, wanted in zip(values.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(values.shape)}")
    if values.device != device:
        raise ValueError(f"{name} must be on {device}, with the head's other outputs, not on {values.device}")
    return _dense(values)


def _checked_constants(name: str, values: Tensor, dimensions: int, device: torch.device) -> Tensor:
    if values.requires_grad:
        raise ValueError(f"there is no gradient for {name}: detach them")
    return _as_floats(values, dimensions, device)


def checked_gain(gain: float) -> float:
    if getattr(gain, "requires_grad", False):
        raise ValueError("there is no gradient for a gain: multiply the result by it")
    return float(gain)


def checked_anchor_labels(assignment: Assignment, head: Head) -> Tensor:
    label, (images, _, anchors) = assignment.label, head.box_logits.shape
    if label.shape != (images, anchors) or label.dtype is not torch.int32 or label.device != head.box_logits.device:
        raise ValueError(
            f"the assignment is not of this head: its labels must be ({images}, {anchors}) of torch.int32 on "
            f"{head.box_logits.device}, not {tuple(label.shape)} of {label.dtype} on {label.device}"
        )
    return _dense(label)


def checked_masks(masks: Masks, head: Head, labels: Labels) -> Masks:
    (images, _, anchors), device, truth = head.box_logits.shape, head.box_logits.device, masks.truth
    coefficients = checked_output("coefficients", masks.coefficients, (images, "prototypes", anchors), device)
    prototypes = checked_output("prototypes", masks.prototypes, (*coefficients.shape[:2], "rows", "columns"), device)
    planes, each = (images, "image") if masks.overlap else (labels.box.shape[0], "object")
    if not labels.box.shape[0]:  # nothing will be read, so any shape will do
        truth = prototypes.new_empty((0, *prototypes.shape[2:]), dtype=torch.uint8)
    elif truth.dim() != 3 or truth.shape[0] != planes or 0 in truth.shape:
        raise ValueError(
            f"with overlap={masks.overlap} the true masks must have shape ({planes}, height, width), one for each "
            f"{each}, not {tuple(truth.shape)}"
        )
    elif truth.requires_grad:
        raise ValueError("there is no gradient for the true masks: detach them")
    if (size := max(truth.shape[1:].numel(), prototypes.shape[2:].numel())) * prototypes.shape[1] >= 2**31:
        raise ValueError(f"{prototypes.shape[1]} prototypes of {size:,} pixels are too many: the limit is 2**31 values")
    truth = _dense(truth.to(device))
    return Masks(
        coefficients, prototypes, truth.view(torch.uint8) if truth.dtype is torch.bool else truth, masks.overlap
    )


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Gives (n, height, width) another size, by nearest neighbours. Shrinking by a whole factor returns a view."""
    (_, height, width), (rows, columns) = maps.shape, size
    if height % rows == 0 and width % columns == 0:
        return maps[:, :: height // rows, :: width // columns]
    return interpolate(maps[:, None].float(), (rows, columns))[:, 0]


def checked_keypoints(keypoints: Keypoints, head: Head, labels: Labels) -> Keypoints:
    (images, _, anchors), device, objects = head.box_logits.shape, head.box_logits.device, labels.box.shape[0]
    sigmas, truth = _checked_constants("sigmas", keypoints.sigmas, 1, device), keypoints.truth
    predicted = checked_output("predicted", keypoints.predicted, (images, "keypoints * columns", anchors), device)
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
    truth = _checked_constants("the true keypoints", truth, 3, device)
    return Keypoints(predicted, truth, sigmas, float(keypoints.scale), float(keypoints.shift))


def checked_flow(flow: Flow, keypoints: Keypoints) -> Flow:
    (images, _, anchors), device, count = keypoints.predicted.shape, keypoints.sigmas.device, keypoints.sigmas.shape[0]
    if flow.weights.numel() != count:
        raise ValueError(f"the flow's weights must hold {count} values, not {flow.weights.numel()}")
    if not isinstance(flow.positives_per_object, int) or flow.positives_per_object < 1:
        raise ValueError(f"positives_per_object must be a positive integer, not {flow.positives_per_object!r}")
    spreads = checked_output("spreads", flow.spreads, (images, 2 * count, anchors), device)
    weights = _checked_constants("the flow's weights", flow.weights, 1, device)
    return Flow(spreads, weights, flow.log_prob, flow.positives_per_object)
