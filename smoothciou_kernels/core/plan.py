"""The first call checks its arguments and caches how to launch. That cache entry is a plan.

Its key holds all that `arguments.normalize` checks, except shapes and values. So a later call with the same key only
needs its shapes and values checked.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..kinds.definition import Kind
from ..kinds.pair import AT_LEAST_0, Range, Scalar
from .arguments import FACTORS
from .backends.interface import Launch
from .options import OVERLAP

plans: dict[tuple[Any, ...], "Plan"] = {}


def _traits(value: Any) -> Any:
    of = type(value)
    if of is Tensor or of is Parameter:
        return value.dtype, value.is_cpu or value.device, value.requires_grad, value.layout
    return value if of is str else of


def key_of(
    choices: tuple[Any, ...], pred: Any, target: Any, weight: Any, mask: Any, avg_factor: Any, settings: dict[str, Any]
) -> tuple[Any, ...]:
    """Boxes are written out, since a function call costs as much as all that it would read."""
    return (
        choices,
        type(pred), pred.dtype, pred.is_cpu or pred.device, pred.layout,
        type(target), target.dtype, target.is_cpu or target.device, target.layout,
        None if weight is None else _traits(weight),
        None if mask is None else _traits(mask),
        None if avg_factor is None else _traits(avg_factor),
        (*settings, *map(_traits, settings.values())) if settings else None,
    )  # fmt: skip


def can_be_planned(launch: Launch, *others: Any) -> bool:
    """Not a user's kind, which may have changed by its next call, nor tensors that must be converted or learned."""
    tensors = [value for value in others if isinstance(value, Tensor)]
    is_fixed = all(tensor.dtype in FACTORS and not tensor.requires_grad for tensor in tensors)
    return launch.options.formula.kind.built_in and launch.kernel.is_verified and is_fixed


class Plan:
    """Serves the calls that have the key of the one that it was made for."""

    def __init__(self, launch: Launch, given: dict[str, Any]) -> None:
        kind: Kind = launch.options.formula.kind
        self.launch, self.kernel, self.numbers_in_box = launch, launch.kernel, launch.numbers_in_box
        self.scores = launch.options.reduction == OVERLAP
        self.defaults = tuple(kind.defaults[name] for name in kind.numbers)
        places = {name: place for place, name in enumerate(kind.numbers)}
        sources = kind.spelled_out({name: name for name in given})
        self.given = [
            (places[name], sources[name], allowed) for name, allowed in kind.ranges.items() if name in sources
        ]
        self.ordered = [(places[one.above], places[name]) for name, one in kind.ranges.items() if one.above]

    def _scalar(self, value: Any, allowed: Range) -> Scalar | None:
        """A tensor on the kernel's GPU stays one, and anything else becomes a number. None if it is out of range."""
        if type(value) is Tensor or type(value) is Parameter:
            if value.ndim:
                return None
            if self.kernel.is_on_gpu and self.kernel.holds(value):
                return value
            value = value.tolist()
        return float(value) if allowed.lowest <= value <= allowed.highest else None

    def inputs(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        mask: Tensor | None,
        avg_factor: Any,
        settings: dict[str, Any],
    ) -> tuple[Any, ...] | None:
        """The fields of `Inputs`, or None if a shape or a value does not fit."""
        shape, numbers_in_box = pred.shape, self.numbers_in_box
        if self.scores and shape[-1] == target.shape[-1]:
            pred, target = torch.broadcast_tensors(pred, target)
        elif shape != target.shape:
            return None
        if shape[-1] != numbers_in_box:
            return None
        if weight is not None and (*weight.shape, numbers_in_box) != shape and weight.shape != (*shape[:-1], 1):
            return None
        if mask is not None and (*mask.shape, numbers_in_box) != shape:
            return None
        if avg_factor is not None and (avg_factor := self._scalar(avg_factor, AT_LEAST_0)) is None:
            return None
        if not self.given:
            return pred, target, weight, mask, self.defaults, avg_factor
        numbers = list(self.defaults)
        for place, name, allowed in self.given:
            numbers[place] = value = settings[name]
            if type(value) is not float or not allowed.lowest <= value <= allowed.highest:
                numbers[place] = value = self._scalar(value, allowed)
                if value is None:
                    return None
        for low, high in self.ordered:
            if type(numbers[low]) is type(numbers[high]) is float and numbers[low] >= numbers[high]:
                return None
        return pred, target, weight, mask, tuple(numbers), avg_factor
