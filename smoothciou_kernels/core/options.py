"""The choices that define a loss, and the checks on them."""

import math
from typing import NamedTuple

from .._checks import check_choice
from ..kinds.definition import Formula


class Geometry(NamedTuple):
    """What the boxes of a format are."""

    numbers: int  # in one box
    radians: float = 0.0  # from +x towards +y, in one unit of an oriented box's angle
    is_oriented: bool = False


UPRIGHT_FORMATS = ("xyxy", "cxcywh", "xywh")
# The enums in csrc/ follow the order of the formats and of the reductions.
GEOMETRIES = dict.fromkeys(UPRIGHT_FORMATS, Geometry(4)) | {
    "cxcywh_rad": Geometry(5, 1.0, is_oriented=True),
    "cxcywhr": Geometry(5, -math.pi / 180, is_oriented=True),
}
BOX_FORMATS = tuple(GEOMETRIES)
REDUCTIONS = ("none", "sum", "mean")
OVERLAP = "(scores)"  # in place of a reduction, for `box_overlap` alone: each pair's score, and no gradient
BACKENDS = ("auto", "triton", "native", "reference")


class Options(NamedTuple):
    formula: Formula
    box_format: str
    reduction: str
    backend: str

    def checked(self) -> "Options":
        if self.box_format == "xywhr":
            raise ValueError(
                "box_format 'xywhr' means a centre in Ultralytics and a corner in torchvision. Use 'cxcywh_rad' for a "
                "centre, sides and radians clockwise (Ultralytics, MMRotate), or 'cxcywhr' for a centre, sides and "
                "degrees anticlockwise (torchvision, detectron2)"
            )
        check_choice("box_format", self.box_format, BOX_FORMATS)
        if self.reduction != OVERLAP:
            check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
        return self
