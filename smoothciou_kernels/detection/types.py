"""What the detection criterion takes and gives."""

from typing import NamedTuple

from torch import Tensor

from ..core.options import Scalar

METRIC_EPS = 1e-9
DFL_MARGIN = 0.01  # a distance stays this far below the last bin, so that it has a bin on either side


class Head(NamedTuple):
    """A detection head's outputs. Anchors run level by level, and within a level row by row."""

    box_logits: Tensor  # (images, 4 * bins, anchors): left, top, right, bottom; with one bin, the distances
    class_logits: Tensor  # (images, classes, anchors)
    image_size: tuple[int, int]  # height and width, in pixels
    strides: tuple[int, ...]  # a level has ceil(image_size / stride) cells

    @property
    def bins(self) -> int:
        return self.box_logits.shape[1] // 4

    @property
    def level_shapes(self) -> list[tuple[int, int]]:
        height, width = self.image_size
        return [(-(-height // stride), -(-width // stride)) for stride in self.strides]


class Labels(NamedTuple):
    """A batch's objects in any order. A row with a negative image or an all-zero box is padding."""

    image: Tensor  # (objects,)
    category: Tensor  # (objects,)
    box: Tensor  # (objects, 4): cxcywh, as fractions of the image


class Assigner(NamedTuple):
    """Task-aligned assignment ranks an object's anchors by score ** alpha * CIoU ** beta."""

    top_k: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    one_to_one: bool = False  # after conflicts are settled, an object keeps only its best anchor
    # (limit, side): in the search for anchors, a side under `limit` pixels counts as `side`.
    small_sides: tuple[float, float] | None = (16.0, 16.0)


class Terms(NamedTuple):
    """The box loss as `box_loss` takes it, and the factors of the three terms."""

    kind: str = "smooth_ciou"
    lambda_dist: Scalar = 3.0
    eps_shape: Scalar = 0.1
    diagonal: str = "max"
    gains: tuple[float, float, float] = (1.0, 1.0, 1.0)  # box, class, DFL
    class_weights: Tensor | None = None  # (classes,)


class Assignment(NamedTuple):
    """For each (image, anchor). If a label is bad, or a candidate's prediction not finite, all weights are NaN."""

    label: Tensor  # int32: the row in Labels, or -1 for background
    weight: Tensor  # float32: the class target, which also weighs the box terms
