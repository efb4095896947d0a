"""What all the terms of the criterion take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...core.box_term import BoxTerm

METRIC_EPS = 1e-9
DFL_MARGIN = 0.01  # a distance stays this far below the last bin, so that it has a bin on either side
MIN_ORIENTED_SIDE = 2.0  # in pixels. A thinner oriented label is left out, as in Ultralytics.
ANGLE_SPREAD = 3.0  # an object's angle loss is weighted by exp(-(log(w / h) / ANGLE_SPREAD) ** 2)
# A label with a larger centre or side cannot be in fractions of the image. Most likely it is in pixels.
LARGEST_CENTRE, LARGEST_SIDE = 2.0, 16.0


def level_shapes(image_size: tuple[int, int], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The rows and columns of each level's anchors."""
    height, width = image_size
    return [(-(-height // stride), -(-width // stride)) for stride in strides]


class Head(NamedTuple):
    """A detection head's outputs. Anchors run level by level, and within a level row by row."""

    box_logits: Tensor  # (images, 4 * bins, anchors): left, top, right, bottom; with one bin, the distances
    class_logits: Tensor  # (images, classes, anchors)
    image_size: tuple[int, int]  # height and width, in pixels
    strides: tuple[int, ...]  # a level has ceil(image_size / stride) cells
    # (images, 1, anchors): radians from +x towards +y. With them all boxes are oriented, and the distances turn too.
    angles: Tensor | None = None

    @property
    def bins(self) -> int:
        return self.box_logits.shape[1] // 4

    @property
    def level_shapes(self) -> list[tuple[int, int]]:
        return level_shapes(self.image_size, self.strides)


class Labels(NamedTuple):
    """A batch's objects in any order. A row with a negative image or an all-zero box is padding."""

    image: Tensor  # (objects,)
    category: Tensor  # (objects,)
    box: Tensor  # (objects, 4): cxcywh, as fractions of the image. For an oriented head, the radians come fifth.


class Assignment(NamedTuple):
    """Two tensors of shape (images, anchors). `assign` gives int32 and float32, and your own may have any dtype."""

    label: Tensor  # the row in Labels, or -1 for background
    weight: Tensor  # the class target, from 0 to 1, which also weighs the box terms


class Assigned(Assignment):
    """From our assigner, so it needs no check. `_replace` drops the attribute, and with it that trust."""

    positives_per_object: int  # on average, at most


def as_box_term(kind: Any, settings: Mapping[str, Any]) -> BoxTerm:
    if isinstance(kind, BoxTerm):  # from an adapter, which has checked it
        return kind
    term = BoxTerm.checked(kind, settings)
    for name, value in term.settings.items():
        if getattr(value, "requires_grad", False):
            raise ValueError(f"detection_loss has no gradient for {name}: detach it, or learn it through box_loss")
    return term


def is_probiou(term: BoxTerm) -> bool:
    """Ultralytics' ProbIoU squares a box's sides, so for this kind a negative side counts by its size."""
    return term.kind.name == "probiou"
