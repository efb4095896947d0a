"""A kind: a formula, with the settings that its signature declares and the checks on their values."""

import inspect
import itertools
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args, get_origin

import torch
from torch import Tensor

from .._checks import check_choice, did_you_mean
from .formulas import KINDS, PREFIX_FORMULAS
from .pair import FINITE, IMAGE_DIAGONAL, RUNNING_MEAN, Pair, Range, Scalar

REQUIRED = inspect.Parameter.empty
# A setting of this name could never reach its kind.
_CALL_ARGUMENTS = ("pred", "target", "box_format", "kind", "reduction", "weight", "mask", "avg_factor", "backend")


def checked_scalar(name: str, value: object) -> Scalar:
    if isinstance(value, Tensor):
        if value.dim() != 0:
            raise ValueError(f"{name} must be a number or a 0-d tensor, not of shape {tuple(value.shape)}")
        if value.is_complex() or value.dtype is torch.bool or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor of floats or integers, not of {value.dtype}")
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a 0-d tensor, not {type(value).__name__}")
    return float(value)


def check_ranges(ranges: Mapping[str, Range], values: Mapping[str, Any]) -> None:
    """Of the numbers among the values: reading a tensor could make the host wait."""
    known = {name: value for name, value in values.items() if name in ranges and not isinstance(value, Tensor)}
    for name, value in known.items():
        if not ranges[name].holds(value, known):
            raise ValueError(f"{name} must be {ranges[name].text}, not {value}")


class Kind:
    """A loss of a pair of boxes. A setting is a number, or else a choice, which selects among its formulas."""

    def __init__(self, function: Callable[..., Tensor], built_in: bool = False) -> None:
        self.function, self.built_in, self.ranks = function, built_in, getattr(function, "ranks", False) is True
        named = function if hasattr(function, "__qualname__") else type(function)
        self.name = named.__name__ if built_in else f"{named.__module__}:{named.__qualname__}"
        self.defaults: dict[str, Any] = {}
        self.ranges: dict[str, Range] = {}
        self.choices: dict[str, tuple[Any, ...]] = {}  # empty where any value will do
        self.shared: dict[str, tuple[str, ...]] = {}  # a name that stands for several settings of a composed kind
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters:
            raise ValueError(f"kind {self.name} must take a pair, and then its settings")
        for parameter in parameters[1:]:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                self._add_setting(parameter.name, parameter.default, parameter.annotation)
        self._list_numbers()

    def _list_numbers(self) -> None:
        self.numbers = tuple(self.ranges)
        self.has_mean = RUNNING_MEAN in self.numbers
        self.filled = tuple([name for name in (RUNNING_MEAN, IMAGE_DIAGONAL) if name in self.numbers])

    def _add_setting(self, name: str, default: Any, annotation: Any) -> None:
        if name in _CALL_ARGUMENTS:
            raise ValueError(f"kind {self.name} has a setting {name}, which is an argument of the loss: rename it")
        self.defaults[name] = default
        if annotation is not REQUIRED and get_origin(annotation) is Literal:
            self.choices[name] = get_args(annotation)
        elif default is REQUIRED or (isinstance(default, (Real, Tensor)) and not isinstance(default, bool)):
            ranges = [note for note in getattr(annotation, "__metadata__", ()) if isinstance(note, Range)]
            self.ranges[name] = ranges[0] if ranges else FINITE
        else:
            self.choices[name] = ()

    def __repr__(self) -> str:
        return f"Kind({self.name})"

    @property
    def importable(self) -> bool:
        """Whether `resolve(name)` finds this function again, in another process too."""
        if self.built_in or self.name.startswith("__main__:"):
            return self.built_in
        try:
            return pkgutil.resolve_name(self.name) is self.function
        except (ImportError, AttributeError, ValueError):
            return False

    def takes(self, name: str) -> bool:
        return name in self.defaults or name in self.shared

    def spelled_out(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """With a shared name replaced by the settings that it stands for, unless those are given too."""
        if not self.shared:
            return settings
        shared = {each: value for name, value in settings.items() for each in self.shared.get(name, ())}
        return {**shared, **{name: value for name, value in settings.items() if name not in self.shared}}

    def check_ranks(self) -> None:
        if not self.ranks:
            names = ", ".join([name for name, kind in BUILT_IN.items() if kind.ranks])
            raise ValueError(
                f"kind {self.name} has no score to rank boxes by. These have one: {names}; those after inner_ or "
                "focaler_; their sums, if the weights add up to 1; and your own function, if it has @kinds.ranks."
            )

    def checked(self, settings: Mapping[str, Any], filled: Collection[str] = ()) -> dict[str, Any]:
        """Every setting, given or by default. Those in `filled` may be missing: the caller adds them later."""
        settings = self.spelled_out(settings)
        for name in settings:
            if name not in self.defaults:
                its_own = f"its settings are {', '.join(self.defaults)}" if self.defaults else "it has none"
                advice = did_you_mean(name, [*self.defaults, *self.shared, *_CALL_ARGUMENTS])
                raise ValueError(f"kind {self.name} has no setting {name}: {its_own}{advice}")
        values = {}
        for name, default in self.defaults.items():
            value = settings.get(name, default)
            if name in filled and name not in settings:
                continue
            if value is REQUIRED:
                raise ValueError(f"kind {self.name} needs the setting {name}")
            if name in self.ranges:
                values[name] = checked_scalar(name, value)
            else:
                if self.choices[name]:
                    check_choice(name, value, self.choices[name])
                values[name] = value
        check_ranges(self.ranges, values)
        return values

    def name_with(self, choices: Sequence[Any]) -> str:
        return "_".join([self.name, *[str(choice) for choice in choices]])

    def bind(self, settings: Mapping[str, Any]) -> tuple["Formula", tuple[Scalar, ...]]:
        """The formula that these settings choose, and its numbers in the order in which every layer passes them."""
        values = self.checked(settings)
        formula = Formula(self, tuple(values[name] for name in self.choices))
        return formula, tuple(values[name] for name in self.numbers)


class Formula(NamedTuple):
    """A kind with its choices made. It is what gets compiled."""

    kind: Kind
    choices: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.kind.name_with(self.choices)

    def named(self, numbers: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.kind.numbers, numbers, strict=True))

    def evaluate(self, pair: Pair, numbers: Sequence[Any]) -> Any:
        choices = dict(zip(self.kind.choices, self.choices, strict=True))
        return self.kind.function(pair, **self.named(numbers), **choices)


BUILT_IN = {name: Kind(function, built_in=True) for name, function in KINDS.items()}
PREFIXES = {name: Kind(function, built_in=True) for name, function in PREFIX_FORMULAS.items()}
BUILT_IN_SETTINGS = {name for kind in (*BUILT_IN.values(), *PREFIXES.values()) for name in kind.defaults}
FORMULAS = {
    formula.name: formula
    for kind in BUILT_IN.values()
    for formula in (Formula(kind, choices) for choices in itertools.product(*kind.choices.values()))
}
# What the C++ has, in the order of its numbers.
COMPILED = [*FORMULAS.values(), *(Formula(kind, ()) for kind in PREFIXES.values())]
