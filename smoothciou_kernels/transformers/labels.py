"""Reads and checks the labels of one batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..detection.queries.matcher import Objects
from ..detection.upload import upload

Labels = Sequence[Mapping[str, Tensor]]
_AUTOCAST_DTYPES = {torch.float32, torch.float16, torch.bfloat16}


def gather_objects(labels: Labels, pred_boxes: Tensor) -> Objects:
    if len(labels) != len(pred_boxes):
        raise ValueError(f"the batch has {len(pred_boxes)} images but labels for {len(labels)}")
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
        raise ValueError(f"the labels' boxes are {objects.boxes.dtype}, but the model's are {pred_boxes.dtype}")
