"""Kinds made of other kinds: a base with prefixes, such as "wise_inner_mpdiou", and weighted sums of those.

A composed kind is a list of steps, each of them a formula. PyTorch and the tracer run the list here, and the C++ has
its own loop over the same list, so nothing is generated for a combination.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .definition import BUILT_IN, PREFIXES, REQUIRED, Kind
from .formulas import WITHOUT_IOU
from .pair import FIELDS, Pair, Range

# What a step does with its value, numbered as Role in csrc/steps.h.
BASE, REPLACES_IOU, FACTOR = range(3)
# In the order in which they are computed, however the name lists them.
ROLES = {"inner": REPLACES_IOU, "focaler": REPLACES_IOU, "wise": FACTOR, "focal": FACTOR}
_SHORT_FOR = {"inner_ciou": ("inner", "ciou"), "focaler_ciou": ("focaler", "ciou"), "wiou_v3": ("wise", "wiou")}
CHOICES_MARK = "|"


class Part(NamedTuple):
    """One member of a sum."""

    weight: float
    name: str
    prefixes: tuple[str, ...]
    base: Kind


class Step(NamedTuple):
    role: int
    kind: Kind
    weight: float
    names: dict[str, str]  # for each of the step's settings, its name in the composed kind


class Composed(Kind):
    """A setting that several parts have is numbered by part, as `ratio_1` and `ratio_2`. `ratio` then sets both."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.function = parts, self
        weights = ["" if part.weight == 1 else f"{part.weight!r}".removesuffix(".0") + "*" for part in parts]
        self.name = "+".join([weight + part.name for weight, part in zip(weights, parts, strict=True)])
        self.built_in = all(part.base.built_in for part in parts)
        self.defaults, self.ranges, self.choices, self.shared = {}, {}, {}, {}
        self.steps: list[Step] = []
        kinds = [[PREFIXES[name] for name in ROLES if name in part.prefixes] + [part.base] for part in parts]
        every_name = [
            name for of_part in kinds for kind in of_part for name in kind.defaults if name not in kind.filled
        ]
        # Without list.count, which torch.compile cannot trace in torch 2.6.
        repeated = [name for at, name in enumerate(every_name) if name in every_name[:at]]
        for number, (part, of_part) in enumerate(zip(parts, kinds, strict=True), 1):
            roles = [ROLES[name] for name in ROLES if name in part.prefixes] + [BASE]
            for role, kind in zip(roles, of_part, strict=True):
                names = {name: f"{name}_{number}" if name in repeated else name for name in kind.defaults}
                self._add_step(Step(role, kind, part.weight, names))
        self._list_numbers()
        total = sum([part.weight for part in parts])
        self.ranks = abs(total - 1) < 1e-9 and all(step.kind.ranks or step.role == REPLACES_IOU for step in self.steps)

    def _add_step(self, step: Step) -> None:
        self.steps.append(step)
        for own, name in step.names.items():
            if name in self.defaults and own not in step.kind.filled:
                raise ValueError(f"kind {self.name} has the setting {own} twice in one part: rename your function's")
            self.defaults[name] = step.kind.defaults[own]
            if name != own:
                self.shared[own] = (*self.shared.get(own, ()), name)
            if own in step.kind.choices:
                self.choices[name] = step.kind.choices[own]
            else:
                text, lowest, highest, above = step.kind.ranges[own]
                self.ranges[name] = Range(text, lowest, highest, step.names[above] if above else None)

    def __call__(self, pair: Pair, **settings: Any) -> Tensor:
        values = {**self.defaults, **self.spelled_out(settings)}
        others: list[Any] = list(pair)[1:]
        terms, current, factors = [], pair, []
        for step in self.steps:
            value = step.kind.function(current, **{own: values[name] for own, name in step.names.items()})
            if step.role == REPLACES_IOU:
                current = Pair(value, *others)
            elif step.role == FACTOR:
                factors.append(value)
            else:
                for factor in factors:
                    value = value * factor
                terms.append(value if step.weight == 1 else step.weight * value)
                current, factors = pair, []
        return sum(terms[1:], terms[0])

    @property
    def importable(self) -> bool:
        return all(part.base.importable for part in self.parts)

    def name_with(self, choices: Sequence[Any]) -> str:
        return CHOICES_MARK.join([self.name, *[str(choice) for choice in choices]])


def _has_iou_term(kind: Kind) -> bool:
    """Whether its value depends on `pair.iou`. A function that cannot run on one sample pair is trusted."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        fields: dict[str, Any] = {name: torch.full((2,), 1 + at / 16) for at, name in enumerate(FIELDS)}
        fields |= {"iou": torch.tensor([0.3, 0.6]), "widened": torch.zeros(2, dtype=torch.bool), "sin": torch.zeros(2)}
        numbers = {name: torch.tensor(0.5) for name in kind.numbers if kind.defaults[name] is REQUIRED}
        try:
            first, second = kind.function(Pair(**fields), **numbers)
        except Exception:
            return True
    return bool(first != second)


def with_prefix(prefix: str, part: Part) -> Part:
    if prefix in part.prefixes:
        raise ValueError(f"{prefix}_ cannot go on {part.name}, which has it already")
    base = part.base
    if ROLES[prefix] == REPLACES_IOU and not (base.name not in WITHOUT_IOU if base.built_in else _has_iou_term(base)):
        raise ValueError(f"{prefix}_ changes a kind's IoU term, and {base.name} has none")
    return Part(part.weight, f"{prefix}_{part.name}", (prefix, *part.prefixes), base)


def parts_of(kind: Kind) -> Sequence[Part]:
    if isinstance(kind, Composed):
        return kind.parts
    if kind.built_in and kind.name in _SHORT_FOR:
        prefix, base = _SHORT_FOR[kind.name]
        return [Part(1.0, kind.name, (prefix,), BUILT_IN[base])]
    return [Part(1.0, kind.name if kind.built_in else f"({kind.name})", (), kind)]


def joined(parts: Sequence[Part]) -> Kind:
    """A combination that is a built-in kind is that kind, which has a faster loop on a CPU."""
    for name, (prefix, base) in _SHORT_FOR.items():
        if len(parts) == 1 and parts[0].weight == 1 and parts[0].prefixes == (prefix,) and parts[0].base.name == base:
            return BUILT_IN[name]
    return Composed(parts)
