"""One batch's labels, and the two box terms that every model of the family has."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..detection.queries.matcher import Matches, Objects, as_detr_rounds
from ..detection.upload import upload
from ..functional import box_loss

Labels = Sequence[Mapping[str, Tensor]]
# The IoU loss of matched cxcywh rows, given the image of each.
RowLosses = Callable[[Tensor, Tensor, Tensor], Tensor]
_AUTOCAST_DTYPES = {torch.float32, torch.float16, torch.bfloat16}


def gather_objects(labels: Labels, pred_boxes: Tensor) -> Objects:
    if len(labels) != len(pred_boxes):
        raise ValueError(f"the batch has {len(pred_boxes)} images, and labels for {len(labels)}")
    classes, boxes = ([label[name] for label in labels] for name in ("class_labels", "boxes"))
    for image, (its_classes, its_boxes) in enumerate(zip(classes, boxes, strict=True)):
        is_empty = its_classes.shape == its_boxes.shape == (0,)  # as torch.tensor([]) is
        if its_classes.dim() != 1 or not (is_empty or its_boxes.shape == (len(its_classes), 4)):
            raise ValueError(
                f"image {image} of the batch has class_labels of shape {tuple(its_classes.shape)} and boxes of shape "
                f"{tuple(its_boxes.shape)}: they must be (N,) and (N, 4)"
            )
    counts = [len(its_classes) for its_classes in classes]
    images = upload(np.arange(len(counts), dtype=np.int64).repeat(counts), pred_boxes.device)
    objects = Objects(torch.cat(classes), torch.cat(boxes), images, counts)
    _check_joined(objects, pred_boxes)
    return objects


def _check_joined(objects: Objects, pred_boxes: Tensor) -> None:
    """Refuses what transformers refuses. One image's dtype, even an empty one's, can change the whole batch's."""
    if objects.classes.dtype != torch.int64:
        raise ValueError(f"class_labels must be torch.int64, in an empty image too, not {objects.classes.dtype}")
    if objects.boxes.dim() != 2:
        raise ValueError("no image of the batch has an object, so its boxes must have shape (0, 4), not (0,)")
    dtypes = {objects.boxes.dtype, pred_boxes.dtype}
    is_cast = torch.is_autocast_enabled(pred_boxes.device.type) and dtypes <= _AUTOCAST_DTYPES
    if len(dtypes) > 1 and not is_cast:
        raise ValueError(f"the labels' boxes are {objects.boxes.dtype}, and the model's are {pred_boxes.dtype}")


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
