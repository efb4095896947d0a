"""The losses of FCOS's head and of RetinaNet's two heads, for the whole batch at once.

Each takes a `Context`, and then the arguments of its head's `compute_loss`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..detection.focal import BACKGROUND, IGNORED, Focal, focal_sums
from ..detection.upload import upload

Targets = Sequence[Mapping[str, Tensor]]
Outputs = Mapping[str, Tensor]
PerImage = list[Tensor]
# The loss of each xyxy prediction against its target.
BoxLosses = Callable[[Tensor, Tensor], Tensor]
_FOCAL = Focal.balanced(0.25, 2)


class Context(NamedTuple):
    head: Any
    box_losses: BoxLosses
    backend: str


class _Foreground(NamedTuple):
    """The M anchors that have an object."""

    rows: Tensor  # indexes anchors that are flattened over the images
    images: Tensor
    anchors: Tensor
    boxes: Tensor


def _first_objects(targets: Targets, device: torch.device) -> Tensor:
    return upload(np.cumsum([0, *(len(target["boxes"]) for target in targets[:-1])]), device)


def _foreground(targets: Targets, anchors: PerImage, matched: Tensor) -> _Foreground:
    """`matched` is (images, anchors): an object's index within its image, or a negative number."""
    rows = (matched >= 0).flatten().nonzero().flatten()  # one sync, which saves all work on the background
    images = rows // matched.shape[1]
    objects = matched.flatten()[rows] + _first_objects(targets, rows.device)[images]
    boxes = torch.cat([target["boxes"] for target in targets])[objects]
    return _Foreground(rows, images, torch.cat(anchors)[rows], boxes)


def _anchor_classes(targets: Targets, matched: Tensor, lowest: float, count: int) -> Tensor:
    """The class of each anchor's object, or else 0. Like torchvision, this ignores labels beyond the boxes."""
    labels = [matched.new_zeros(1)]
    for image, target in enumerate(targets):
        classes, boxes = target["labels"], len(target["boxes"])
        if classes.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"image {image} of the batch has labels of {classes.dtype}: they must be torch.int64")
        if len(classes) < boxes or (len(classes) and classes.dim() != 1):
            raise ValueError(
                f"image {image} of the batch has labels of shape {tuple(classes.shape)} for {boxes} boxes: "
                f"they must be ({boxes},)"
            )
        labels.append(classes.flatten()[:boxes])
    objects = matched + _first_objects(targets, matched.device)[: len(matched), None] + 1
    classes = torch.cat(labels)[objects.masked_fill_(matched < 0, 0)]
    least, most = torch.stack(classes.aminmax()).tolist()
    if least < lowest or most >= count:
        raise ValueError(
            f"the batch has the label {most if most >= count else least}, but the model has {count} classes"
        )
    return classes


def _at(outputs: Tensor, rows: Tensor) -> Tensor:
    return outputs.flatten(0, 1).index_select(0, rows)


def retinanet_class_loss(context: Context, targets: Targets, outputs: Outputs, matched_idxs: PerImage) -> Tensor:
    """Each image's sum is divided by its number of matched anchors, and the images are averaged."""
    logits, matched = outputs["cls_logits"], torch.stack(matched_idxs)
    count, is_matched = logits.shape[2], matched >= 0
    others = torch.where(matched == context.head.BETWEEN_THRESHOLDS, IGNORED, BACKGROUND)
    # In torchvision a negative label counts from the last class.
    labels = (_anchor_classes(targets, matched, -count, count) % count).where(is_matched, others)
    sums = focal_sums(logits, labels, _FOCAL, context.backend)
    return (sums / is_matched.sum(1).clamp(min=1)).sum() / len(targets)


def retinanet_box_loss(
    context: Context, targets: Targets, outputs: Outputs, anchors: PerImage, matched_idxs: PerImage
) -> Tensor:
    """Averaged within each image, and then over the images."""
    matched = torch.stack(matched_idxs)
    found = _foreground(targets, anchors, matched)
    pred = context.head.box_coder.decode_single(_at(outputs["bbox_regression"], found.rows), found.anchors)
    return (context.box_losses(pred, found.boxes) / (matched >= 0).sum(1)[found.images]).sum() / len(targets)


def fcos_loss(
    context: Context, targets: Targets, outputs: Outputs, anchors: PerImage, matched_idxs: PerImage
) -> dict[str, Tensor]:
    (head, box_losses, backend), logits, matched = context, outputs["cls_logits"], torch.stack(matched_idxs)
    for image, target in enumerate(targets):
        if len(target["labels"]) and not len(target["boxes"]):  # torchvision refuses this too
            raise ValueError(f"image {image} of the batch has labels but no boxes")
    # FCOS treats an object with a negative label as background.
    labels = _anchor_classes(targets[: len(matched)], matched, -math.inf, logits.shape[2]).clamp(min=BACKGROUND)
    labels.masked_fill_(matched < 0, BACKGROUND)
    found = _foreground(targets, anchors, matched.masked_fill(labels < 0, -1))
    pred = head.box_coder.decode(_at(outputs["bbox_regression"], found.rows), found.anchors)
    before, after = head.box_coder.encode(found.anchors, found.boxes).chunk(2, 1)
    centredness = (torch.minimum(before, after) / torch.maximum(before, after)).prod(1, keepdim=True).sqrt()
    sums = {
        "classification": focal_sums(logits, labels, _FOCAL, backend).sum(),
        "bbox_regression": box_losses(pred, found.boxes).sum(),
        "bbox_ctrness": functional.binary_cross_entropy_with_logits(
            _at(outputs["bbox_ctrness"], found.rows), centredness, reduction="sum"
        ),
    }
    return {name: total / max(len(found.rows), 1) for name, total in sums.items()}
