"""The losses of FCOS's head and of RetinaNet's regression head, for the whole batch at once.

Each takes the head, the box loss, and then the arguments of `head.compute_loss`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..detection.queries.terms import focal_loss
from ..detection.upload import upload

Targets = Sequence[Mapping[str, Tensor]]
Outputs = Mapping[str, Tensor]
PerImage = list[Tensor]
# The loss of each xyxy prediction against its target.
BoxLosses = Callable[[Tensor, Tensor], Tensor]


class _Foreground(NamedTuple):
    """The M anchors that have an object."""

    rows: Tensor  # indexes anchors that are flattened over the images
    images: Tensor
    anchors: Tensor
    objects: Tensor  # indexes the boxes of all images together
    boxes: Tensor


def _foreground(targets: Targets, anchors: PerImage, matched: Tensor) -> _Foreground:
    """`matched` is (images, anchors): an object's index within its image, or a negative number."""
    rows = (matched >= 0).flatten().nonzero().flatten()  # one sync, which saves all work on the background
    images = rows // matched.shape[1]
    firsts = upload(np.cumsum([0, *(len(target["boxes"]) for target in targets)]), rows.device)
    objects = matched.flatten()[rows] + firsts[images]
    boxes = torch.cat([target["boxes"] for target in targets])[objects]
    return _Foreground(rows, images, torch.cat(anchors)[rows], objects, boxes)


def _classes(targets: Targets) -> Tensor:
    """The class of each box of the batch. Like FCOS, this ignores labels beyond an image's number of boxes."""
    classes = []
    for image, target in enumerate(targets):
        labels, count = target["labels"], len(target["boxes"])
        if labels.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"image {image} of the batch has labels of {labels.dtype}: they must be torch.int64")
        if len(labels) < count or (len(labels) and (labels.dim() != 1 or not count)):
            raise ValueError(
                f"image {image} of the batch has labels of shape {tuple(labels.shape)} for {count} boxes: "
                f"they must be ({count},)"
            )
        classes.append(labels.flatten()[:count])
    return torch.cat(classes).long()


def _at(outputs: Tensor, rows: Tensor) -> Tensor:
    return outputs.flatten(0, 1).index_select(0, rows)


def retinanet_loss(
    head: Any, box_losses: BoxLosses, targets: Targets, outputs: Outputs, anchors: PerImage, matched_idxs: PerImage
) -> Tensor:
    """The box loss, averaged within each image and then over the images."""
    matched = torch.stack(matched_idxs)
    found = _foreground(targets, anchors, matched)
    pred = head.box_coder.decode_single(_at(outputs["bbox_regression"], found.rows), found.anchors)
    return (box_losses(pred, found.boxes) / (matched >= 0).sum(1)[found.images]).sum() / len(targets)


def fcos_loss(
    head: Any, box_losses: BoxLosses, targets: Targets, outputs: Outputs, anchors: PerImage, matched_idxs: PerImage
) -> dict[str, Tensor]:
    found = _foreground(targets, anchors, torch.stack(matched_idxs))
    classes = _classes(targets[: len(matched_idxs)])[found.objects]
    if not (labelled := classes >= 0).all():  # FCOS treats an object with a negative label as background
        found, classes = _Foreground(*(values[labelled] for values in found)), classes[labelled]
    pred = head.box_coder.decode(_at(outputs["bbox_regression"], found.rows), found.anchors)
    before, after = head.box_coder.encode(found.anchors, found.boxes).chunk(2, 1)
    centredness = (torch.minimum(before, after) / torch.maximum(before, after)).prod(1, keepdim=True).sqrt()
    sums = {
        "classification": focal_loss(outputs["cls_logits"][None], found.rows[None], classes[None], 0.25)[0],
        "bbox_regression": box_losses(pred, found.boxes).sum(),
        "bbox_ctrness": functional.binary_cross_entropy_with_logits(
            _at(outputs["bbox_ctrness"], found.rows), centredness, reduction="sum"
        ),
    }
    return {name: total / max(len(found.rows), 1) for name, total in sums.items()}
