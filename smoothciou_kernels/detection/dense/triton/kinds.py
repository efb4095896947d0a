"""Turns a kind and its settings into the arguments that the criterion's kernels take."""

from typing import Any

from torch import Tensor

from ....core import backends
from ....core.arguments import placed_scalar
from ....core.backends.triton import TritonLaunch, formulas
from ....core.box_term import BoxTerm
from ....core.options import Options
from ....kinds.definition import REQUIRED, Formula, check_ranges
from ....kinds.pair import Scalar


def kernel_numbers(term: BoxTerm, like: Tensor) -> tuple[Scalar, ...]:
    """Each is a float, or a tensor that lies on the GPU of `like`."""
    numbers = [term.settings.get(name, term.kind.defaults[name]) for name in term.kind.numbers]
    for place, (name, value) in enumerate(zip(term.kind.numbers, numbers, strict=True)):
        if value is REQUIRED:
            raise ValueError(f"kind {term.kind.name} needs the setting {name}")
        if type(value) is not float:
            numbers[place] = value = placed_scalar(name, value, like)
            if isinstance(value, Tensor) and value.device != like.device:
                numbers[place] = value = float(value)
                check_ranges(term.kind.ranges, {name: value} if value == value else {})
    return tuple(numbers)


def device_function(term: BoxTerm, like: Tensor, backend: str, is_oriented: bool) -> Any:
    """None for a user's function that cannot be fused."""
    formula = Formula(term.kind, tuple([term.settings[name] for name in term.kind.choices]))
    if term.kind.built_in:
        return formulas.built_in(formula, is_oriented)
    options = Options(formula, "cxcywh_rad" if is_oriented else "xyxy", "sum", backend)
    prepared = backends.prepare(options, kernel_numbers(term, like), like.device)
    return prepared.function if isinstance(prepared, TritonLaunch) else None
