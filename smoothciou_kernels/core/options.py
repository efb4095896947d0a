"""The choices that define a loss, and the checks on them."""

import itertools
from numbers import Real
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

# The enums in csrc/ follow these orders.
KINDS = ("smooth_ciou", "iou", "giou", "diou", "ciou")
BOX_FORMATS = ("xyxy", "cxcywh", "xywh")
DIAGONALS = ("max", "enclosing")
REDUCTIONS = ("none", "sum", "mean")
BACKENDS = ("auto", "triton", "native", "reference")
CHOICES = (KINDS, BOX_FORMATS, DIAGONALS, REDUCTIONS, BACKENDS)

Scalar = float | Tensor
MAX_SETTING = 3.4e38  # the kernels hold a setting in float32


class Options(NamedTuple):
    kind: str
    box_format: str
    diagonal: str
    reduction: str
    backend: str

    def checked(self) -> "Options":
        for name, value, choices in zip(self._fields, self, CHOICES, strict=True):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        return self


# Looking a combination up is quicker than checking it.
VALID_OPTIONS: dict[tuple[str, ...], Options] = {values: Options(*values) for values in itertools.product(*CHOICES)}


def checked_options(*values: str) -> Options:
    if not is_dynamo_compiling():
        try:
            return VALID_OPTIONS[values]
        except (KeyError, TypeError):
            pass
    return Options(*values).checked()


def checked_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a 0-d tensor, not {type(value).__name__}")
    number = float(value)
    if not 0.0 <= number <= MAX_SETTING:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return number
