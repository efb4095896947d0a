"""What a kind is given: a pair of boxes, and its settings."""

from typing import Annotated, Any, NamedTuple

from torch import Tensor

Scalar = float | Tensor
MAX_SETTING = 3.4e38  # the kernels hold a setting in float32
MIN_POSITIVE = 1.2e-38
# A kind asks for these two by having a setting of that name. `BoxLoss` keeps the first, and each `patch` fills in both.
RUNNING_MEAN, IMAGE_DIAGONAL = "running_mean", "image_diagonal"


class Pair(NamedTuple):
    """What a kind is given: a prediction and its target. Each field has one value for each row of boxes.

    A difference is prediction minus target. A width or height near or below 0 has been raised to a minimum size.

    For oriented boxes, x and y are the target's axes: the one nearest to the image's x, and the other. `w`, `h` and the
    edges then describe the upright box that spreads as far along those axes as the prediction does.
    """

    iou: Tensor  # the prefixes inner_ and focaler_ replace it
    union: Tensor
    dx: Tensor  # between the centres
    dy: Tensor
    w: Tensor
    h: Tensor
    target_w: Tensor
    target_h: Tensor
    hull_w: Tensor  # of the smallest box that encloses both
    hull_h: Tensor
    dx1: Tensor  # between the left edges
    dy1: Tensor  # top
    dx2: Tensor  # right
    dy2: Tensor  # bottom
    plain_iou: Tensor  # the IoU that no prefix replaces, for weights such as CIoU's alpha
    widened: Tensor  # True if the predicted width or height was raised to the minimum size
    area: Tensor  # of the prediction
    skew: Tensor  # the prediction's covariance is a multiple of [[w ** 2, skew], [skew, h ** 2]]; 0 if it is upright
    own_w: Tensor  # the prediction's real sides, which for upright boxes are w and h
    own_h: Tensor
    sin: Tensor  # of the angle from the target's x axis to `own_w`, which is between -45 and 45 degrees
    is_oriented: bool = False  # lets a built-in kind skip work that upright boxes do not need


FIELDS = Pair._fields[:-1]  # those that are tensors
UPRIGHT_FIELDS = FIELDS[: FIELDS.index("area")]  # for upright boxes, the others follow from these


class Range(NamedTuple):
    """The values that a setting may have."""

    text: str
    lowest: float = -MAX_SETTING
    highest: float = MAX_SETTING
    above: str | None = None  # another setting

    def holds(self, value: Any, settings: dict[str, Any]) -> Any:
        """For numbers, tensors and traced values alike. `settings` holds the others, as far as they are known."""
        inside = (value >= self.lowest) & (value <= self.highest)
        return inside & (value > settings[self.above]) if self.above and self.above in settings else inside


FINITE = Range("finite")
AT_LEAST_0 = Range("finite and at least 0", 0.0)
NonNegative = Annotated[Scalar, AT_LEAST_0]
Positive = Annotated[Scalar, Range("finite and above 0", MIN_POSITIVE)]
AboveLow = Annotated[Scalar, Range("above low and at most 1", 0.0, 1.0, "low")]
