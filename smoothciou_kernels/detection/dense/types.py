"""What the detection criterion takes and gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...core.box_term import BoxTerm
from .task_types import Keypoints, Masks

METRIC_EPS = 1e-9
DFL_MARGIN = 0.01  # a distance stays this far below the last bin, so that it has a bin on either side
MIN_ORIENTED_SIDE = 2.0  # in pixels. A thinner oriented label is left out, as in Ultralytics.
ANGLE_SPREAD = 3.0  # an object's angle loss is weighted by exp(-(log(w / h) / ANGLE_SPREAD) ** 2)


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


class Assigner(NamedTuple):
    """Task-aligned assignment ranks an object's anchors by class score ** alpha * overlap ** beta.

    The overlap is the score of `kind` with its `settings`, as `box_overlap` gives it, and at least 0.
    """

    top_k: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    one_to_one: bool = False  # after conflicts are resolved, an object keeps only its best anchor
    # (limit, side): in the search for anchors, a side under `limit` pixels counts as `side`.
    small_sides: tuple[float, float] | None = (16.0, 16.0)
    # (least, most): an object keeps to the levels where the root of its area is that many strides, if it can.
    level_range: tuple[float, float] | None = None
    # Replaces the kind. As in YOLO26, Masks give the mean of CIoU and the masks' IoU, and Keypoints their OKS.
    # A function gets each pair's row in Labels, image and anchor, and all (images, anchors, 4) pixel boxes.
    overlap: Masks | Keypoints | Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
    kind: Any = "ciou"
    settings: Mapping[str, Any] | None = None


class Terms:
    """Says how to compute the three losses.

    Args:
        kind: the box loss, as in `box_loss`. Further keywords are its settings.
        gains: the factors of the box, class and DFL losses. For an oriented head a fourth may follow, for the angle.
        class_weights: (classes,), a factor for each class's loss.
        class_loss, class_gamma, class_alpha: "bce", "focal" or "varifocal", and the settings of the last two.
        contrast, contrast_below: (images,), from `image_contrast`. Only the images below the limit get `kind`.
        otherwise, otherwise_settings: the kind for the other images ("ciou" by default), and a dict of its settings.
        update_mean: first moves the setting `running_mean` in place. It must be a float32 tensor on the head's device.
        variance_floor: for an oriented head and the kind "probiou", it is added to each variance, in square cells.
        dfl_turns: for an oriented head, whether DFL's targets lie along the object's axes or along the image's.
    """

    def __init__(
        self,
        kind: Any = "smooth_ciou",
        *,
        gains: tuple[float, ...] = (1.0, 1.0, 1.0),
        class_weights: Tensor | None = None,
        class_loss: str = "bce",
        class_gamma: float | None = None,
        class_alpha: float | None = None,
        contrast: Tensor | None = None,
        contrast_below: float | None = None,
        otherwise: Any = None,
        otherwise_settings: Mapping[str, Any] | None = None,
        update_mean: bool = False,
        variance_floor: float = 0.01,
        dfl_turns: bool = True,
        **settings: Any,
    ) -> None:
        self.boxes = [as_box_term(kind, settings)]  # and under the contrast rule, the other images' term
        if contrast_below is not None:
            self.boxes.append(as_box_term(otherwise or "ciou", otherwise_settings or {}))
        elif contrast is not None or otherwise is not None or otherwise_settings:
            raise ValueError("contrast, otherwise and otherwise_settings need contrast_below")
        self.gains, self.class_weights, self.update_mean = gains, class_weights, update_mean
        self.class_loss, self.class_gamma, self.class_alpha = class_loss, class_gamma, class_alpha
        self.contrast, self.contrast_below = contrast, contrast_below
        self.variance_floor, self.dfl_turns = variance_floor, dfl_turns

    @property
    def kind(self) -> str:
        return self.boxes[0].kind.name

    @property
    def settings(self) -> dict[str, Any]:
        return self.boxes[0].settings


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


def ranks_by_ciou(head: Head, assigner: Assigner) -> bool:
    """Whether the assigner computes CIoU directly, as the IoU minus its penalties, and not as 1 minus the kind's loss.

    That subtraction loses digits of a small overlap, and the power `beta` would show it in the weights.
    """
    return head.angles is None and assigner.kind.kind.name == "ciou"


class Assignment(NamedTuple):
    """For each (image, anchor). If a label is bad, or a candidate's prediction not finite, all weights are NaN."""

    label: Tensor  # int32: the row in Labels, or -1 for background
    weight: Tensor  # float32: the class target, which also weighs the box terms
