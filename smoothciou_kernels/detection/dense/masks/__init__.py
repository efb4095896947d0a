"""The mask loss of segment models, and the masks' IoU by which YOLO26 ranks anchors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ....core.backends.layout import readable
from ..arguments import check_output, check_type, checked_assignment, checked_gains, checked_head, checked_labels
from ..forms import IMAGES, Forms, Results, Sample
from ..types import Assignment, Head, Labels


class Masks(NamedTuple):
    """A segment head's outputs, and the true masks. An anchor's mask is its coefficients times the prototypes."""

    coefficients: Tensor  # (images, prototypes, anchors)
    prototypes: Tensor  # (images, prototypes, rows, columns), of any size
    truth: Tensor  # of any size and dtype. Both it and the prototypes cover the whole image.
    # True: `truth` is (images, height, width), and holds 1 + an object's place among the labels of its image.
    # False: it is (objects, height, width), and holds 1 on the object and 0 elsewhere.
    overlap: bool = True


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Gives (n, height, width) another size, by nearest neighbours. Shrinking by a whole factor returns a view."""
    (_, height, width), (rows, columns) = maps.shape, size
    if height % rows == 0 and width % columns == 0:
        return maps[:, :: height // rows, :: width // columns]
    return interpolate(maps[:, None].float(), (rows, columns))[:, 0]


def layout_variant(prototypes: Tensor) -> tuple[int, bool]:
    """How many the checked prototypes are, and whether they are channels_last."""
    return prototypes.shape[1], not prototypes.is_contiguous()


def checked_masks(masks: Masks, head: Head, labels: Labels) -> Masks:
    check_type("masks", masks, Masks)
    (images, _, anchors), device = head.box_logits.shape, head.box_logits.device
    coefficients, prototypes, truth, _ = masks
    check_output("coefficients", coefficients, (images, "prototypes", anchors), device)
    check_output("prototypes", prototypes, (*coefficients.shape[:2], "rows", "columns"), device)
    check_type("the true masks", truth, Tensor)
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
    is_channels_last = prototypes.is_contiguous(memory_format=torch.channels_last)  # Ultralytics' default on a GPU
    truth, prototypes = readable(truth.to(device)), readable(prototypes, any_strides=is_channels_last)
    truth = truth.view(torch.uint8) if truth.dtype is torch.bool else truth
    return Masks(readable(coefficients), prototypes, truth, masks.overlap)


def sample_masks(sample: Sample, head: Head, like: Masks) -> Masks:
    """In quarters, a logit is exact, so its sign cannot depend on the order of a sum."""
    (count, is_channels_last), anchors = layout_variant(like.prototypes), head.box_logits.shape[2]
    coefficients, prototypes = (
        (6 * sample.noise(IMAGES, count, *size) - 3).round() / 4 for size in ((anchors,), (16, 28))
    )
    prototypes = prototypes.contiguous(memory_format=torch.channels_last) if is_channels_last else prototypes
    size = (16, 28) if like.truth.shape[1:] == like.prototypes.shape[2:] else (23, 42)
    truth = sample.placed((4 * sample.noise(IMAGES, *size)).floor().to(like.truth.dtype))
    return Masks(sample.output(coefficients, like.coefficients), sample.output(prototypes, like.prototypes), truth)


def _sample(sample: Sample, like_head: Head, like: Masks) -> Results:
    head = sample.head(like_head)
    masks = sample_masks(sample, head, like)
    loss = sample.form.mask_loss(head, sample.labels(head), sample.anchor_labels(head), masks, 7.5)
    return sample.with_gradients(loss, coefficient=masks.coefficients, prototype=masks.prototypes)


_FORMS = Forms("the mask loss", __name__, _sample)


@torch.compiler.disable
def mask_loss(
    head: Head, labels: Labels, assignment: Assignment, masks: Masks, *, gain: float = 1.0, backend: str = "auto"
) -> Tensor:
    """YOLO's instance mask loss. It is computed only inside each object's box.

    Args:
        head, labels, assignment: what `loss_and_assignment` was given and returned, or an assignment of your own.
        masks: the predicted and the true masks. Prototypes of another size than the truth are resized bilinearly.
        gain: a factor for the result.
        backend: as in `box_loss`.

    Returns:
        A float32 scalar: the mean over the positive anchors of the BCE inside the object's box, divided by the box's
        area. Without positives it is 0, and still in the graph.
    """
    head = checked_head(head)
    labels = checked_labels(labels, head.box_logits.device)
    masks, anchor_labels = checked_masks(masks, head, labels), checked_assignment(assignment, head, labels).label
    variant = layout_variant(masks.prototypes), masks.truth.shape[1:] == masks.prototypes.shape[2:]
    form = _FORMS.choose(backend, masks[:3], variant, head, masks)
    return form.mask_loss(head, labels, anchor_labels, masks, *checked_gains((gain,), 1))
