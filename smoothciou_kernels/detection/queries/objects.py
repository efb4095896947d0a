"""The labels of one batch, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...core.backends.reference import MAX_COORDINATE
from ..upload import upload

Targets = Sequence[Mapping[str, Tensor]]


@dataclass
class Objects:
    """The N objects of a batch, in the order of their images."""

    classes: Tensor  # (N,)
    boxes: Tensor  # (N, 4), cxcywh
    counts: Sequence[int]  # the number of objects in each image
    class_count: int  # every class must be below it

    @property
    def starts(self) -> list[int]:
        return [*accumulate(self.counts[:-1], initial=0)]

    @cached_property
    def images(self) -> Tensor:
        """(N,): the index of each object's image."""
        return upload(np.arange(len(self.counts), dtype=np.int64).repeat(self.counts), self.boxes.device)

    @cached_property
    def spans(self) -> Tensor:
        """For the kernels: each image's count, each image's start, and a flag that they set if they meet a fault."""
        return upload(np.array([*self.counts, *self.starts, 0], np.int64), self.boxes.device)

    def is_flagged(self) -> bool:
        """It waits for the device, if a kernel has run."""
        return "spans" in vars(self) and bool(self.spans[-1].item())

    def check(self) -> None:
        """For objects on the CPU. The cost kernel flags the same faults."""
        boxes, classes = self.boxes.double().numpy(force=True), self.classes.numpy()
        is_box = (np.abs(boxes) <= MAX_COORDINATE).all(1) & (boxes[:, 2:] >= 0).all(1)  # so that its area is finite
        for row in np.flatnonzero(~is_box | (classes < 0) | (classes >= self.class_count)):
            rule = (
                f"a class must be from 0 to {self.class_count - 1} in this model."
                if is_box[row]
                else "a box must be (centre x, centre y, width, height) as finite fractions of the image. "
                "Its width and height must not be negative."
            )
            found = f"the box {boxes[row].tolist()} of class {classes[row]}"
            raise ValueError(f"image {self.images[row]} of the batch has {found}: {rule}")


def gather_objects(targets: Targets, key: str, logits: Tensor) -> Objects:
    """`key` names the classes in each image's dict, and `logits` has shape (images, queries, classes)."""
    if len(targets) != len(logits):
        raise ValueError(f"the batch has {len(logits)} images but labels for {len(targets)}")
    classes, boxes = ([target[name] for target in targets] for name in (key, "boxes"))
    for image, (its_classes, its_boxes) in enumerate(zip(classes, boxes, strict=True)):
        shapes = its_classes.shape, its_boxes.shape
        if len(shapes[0]) != 1 or not (shapes[1] == (shapes[0][0], 4) or shapes == ((0,), (0,))):  # as torch.tensor([])
            raise ValueError(
                f"image {image} of the batch has {key} of shape {tuple(shapes[0])} and boxes of shape "
                f"{tuple(shapes[1])}: they must be (N,) and (N, 4)"
            )
    # One image's dtype, even an empty one's, can change the whole batch's.
    objects = Objects(torch.cat(classes), torch.cat(boxes), [part.shape[0] for part in classes], logits.shape[2])
    if objects.classes.dtype != torch.int64:
        raise ValueError(f"{key} must be torch.int64, in an empty image too, not {objects.classes.dtype}")
    if objects.boxes.dim() != 2:
        raise ValueError("no image of the batch has an object, so its boxes must have shape (0, 4), not (0,)")
    if not (objects.boxes.is_floating_point() and objects.boxes.device == objects.classes.device == logits.device):
        raise ValueError(
            f"the labels must be on {logits.device} and their boxes must be floats, not {objects.boxes.dtype}, "
            f"with the boxes on {objects.boxes.device} and the classes on {objects.classes.device}"
        )
    return objects
