"""The choices that define a loss, and the checks on them."""

from typing import NamedTuple

from ..kinds.registry import Formula

# The enums in csrc/ follow these orders.
BOX_FORMATS = ("xyxy", "cxcywh", "xywh")
REDUCTIONS = ("none", "sum", "mean")
OVERLAP = "overlap"  # in place of a reduction, for `box_overlap`: each pair's score, and no gradient
BACKENDS = ("auto", "triton", "native", "reference")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join([repr(choice) for choice in choices])}, not {value!r}")


class Options(NamedTuple):
    formula: Formula
    box_format: str
    reduction: str
    backend: str

    def checked(self) -> "Options":
        check_choice("box_format", self.box_format, BOX_FORMATS)
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
        return self
