"""What the detection criterion takes and gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

METRIC_EPS = 1e-9
DFL_MARGIN = 0.01  # a distance stays this far below the last bin, so that it has a bin on either side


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
    box: Tensor  # (objects, 4): cxcywh, as fractions of the image


class Assigner(NamedTuple):
    """Task-aligned assignment ranks an object's anchors by score ** alpha * CIoU ** beta."""

    top_k: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    one_to_one: bool = False  # after conflicts are settled, an object keeps only its best anchor
    # (limit, side): in the search for anchors, a side under `limit` pixels counts as `side`.
    small_sides: tuple[float, float] | None = (16.0, 16.0)
    # (least, most): an object keeps to the levels where the root of its area is that many strides, if it can.
    level_range: tuple[float, float] | None = None
    # In CIoU's place. Given each pair's row in Labels, image and anchor, and all (images, anchors, 4) boxes in pixels.
    overlap: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None


@dataclass(init=False)
class Terms:
    """The box loss, with its kind's settings as further keywords; the class loss; and the three terms' factors."""

    kind: Any
    settings: Mapping[str, Any]
    gains: tuple[float, float, float]  # box, class, DFL
    class_weights: Tensor | None  # (classes,)
    class_loss: str
    class_gamma: float | None
    class_alpha: float | None
    contrast: Tensor | None  # (images,): one that is not under `contrast_below` gets the kind `otherwise`
    contrast_below: float | None
    otherwise: Any
    otherwise_settings: Mapping[str, Any]
    update_mean: bool  # whether the batch first moves the tensor `running_mean`, in place

    def __init__(
        self,
        kind: Any = "smooth_ciou",
        *,
        gains: tuple[float, float, float] = (1.0, 1.0, 1.0),
        class_weights: Tensor | None = None,
        class_loss: str = "bce",
        class_gamma: float | None = None,
        class_alpha: float | None = None,
        contrast: Tensor | None = None,
        contrast_below: float | None = None,
        otherwise: Any = None,
        otherwise_settings: Mapping[str, Any] | None = None,
        update_mean: bool = False,
        **settings: Any,
    ) -> None:
        self.kind, self.settings, self.update_mean = kind, settings, update_mean
        self.gains, self.class_weights = gains, class_weights
        self.class_loss, self.class_gamma, self.class_alpha = class_loss, class_gamma, class_alpha
        self.contrast, self.contrast_below = contrast, contrast_below
        self.otherwise, self.otherwise_settings = otherwise, otherwise_settings or {}


class Assignment(NamedTuple):
    """For each (image, anchor). If a label is bad, or a candidate's prediction not finite, all weights are NaN."""

    label: Tensor  # int32: the row in Labels, or -1 for background
    weight: Tensor  # float32: the class target, which also weighs the box terms
