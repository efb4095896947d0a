"""One batch's labels, and the two box terms that every model of the family has."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..detection.matching import Matches, Objects, as_detr_rounds
from ..detection.upload import upload
from ..functional import box_loss

Labels = Sequence[Mapping[str, Tensor]]
# The IoU loss of matched cxcywh rows, given the image of each.
RowLosses = Callable[[Tensor, Tensor, Tensor], Tensor]


def gather_objects(labels: Labels, pred_boxes: Tensor) -> Objects:
    if len(labels) != len(pred_boxes):
        raise ValueError(f"the batch has {len(pred_boxes)} images, and labels for {len(labels)}")
    counts, classes, boxes = [], [], []
    for image, label in enumerate(labels):
        its_classes, its_boxes = label["class_labels"], label["boxes"]
        counts.append(count := its_classes.numel())
        if count == its_boxes.numel() == 0:
            continue
        if its_classes.dim() != 1 or its_boxes.shape != (count, 4):
            raise ValueError(
                f"image {image} of the batch has class_labels of shape {tuple(its_classes.shape)} and boxes of shape "
                f"{tuple(its_boxes.shape)}: they must be (N,) and (N, 4)"
            )
        classes.append(its_classes)
        boxes.append(its_boxes)
    images = upload(np.arange(len(counts), dtype=np.int64).repeat(counts), pred_boxes.device)
    if not boxes:
        return Objects(images, pred_boxes.new_empty(0, 4), images, counts)
    return Objects(torch.cat(classes), torch.cat(boxes), images, counts)


def matched_pairs(boxes: Tensor, objects: Objects, matches: Matches) -> tuple[Tensor, Tensor]:
    """The matched predictions and their targets, each (layers, M, 4)."""
    pred = boxes.flatten(0, -2).index_select(0, matches.queries.flatten())
    return pred.view(*matches.queries.shape, 4), objects.boxes[matches.objects]


def l1_loss(pred: Tensor, target: Tensor) -> Tensor:
    """One sum for each layer."""
    return (pred.to(torch.promote_types(pred.dtype, torch.float32)) - target).abs().sum((1, 2))


def own_losses(kind: str, pred: Tensor, target: Tensor, backend: str) -> Tensor:
    """Each row's IoU or GIoU loss, with the numbers that transformers gets."""
    pred, target, box_format = as_detr_rounds(pred, target)
    return box_loss(pred, target, box_format=box_format, kind=kind, reduction="none", backend=backend)
