"""Finds a kind from its name or its function. Pickles hold `resolve`, so it stays in this module."""

import copyreg
import math
import os
import pkgutil
import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._checks import did_you_mean
from .compose import CHOICES_MARK, ROLES, Composed, Part, joined, parts_of, with_prefix
from .definition import BUILT_IN, FORMULAS, Formula, Kind
from .formulas import KINDS

_composed: dict[str, Kind] = {}


def _imported(name: str) -> Any:
    """An installed command does not look in the current folder by itself."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"kind {name} cannot be imported: {error}") from error


def _from_name(name: str) -> Kind:
    if is_dynamo_compiling() or ":" in name:  # a user's function may be defined anew
        return parsed(name)
    if name not in _composed:
        _composed[name] = parsed(name)
    return _composed[name]


def resolve(kind: Any) -> Kind:
    """Finds a kind from its name in any letter case, from a function, or from "my_module:my_function"."""
    if isinstance(kind, str):
        if kind.lower() in BUILT_IN:
            return BUILT_IN[kind.lower()]
        if ":" not in kind or "(" in kind or "+" in kind or "*" in kind:
            return _from_name(kind)
        kind = _imported(kind)
    if isinstance(kind, Kind):
        return kind
    if not callable(kind):
        raise ValueError(f"kind must be one of the names in docs/losses.md, or a function, not {kind!r}")
    name = getattr(kind, "__name__", "")
    return BUILT_IN[name] if KINDS.get(name) is kind else Kind(kind)


def _pickled(kind: Kind) -> tuple[Any, ...]:
    if isinstance(kind, Composed) and not kind.built_in:
        return Composed, (kind.parts,)
    return resolve, (kind.name if kind.built_in else kind.function,)


copyreg.pickle(Kind, _pickled)
copyreg.pickle(Composed, _pickled)


def _parsed(text: str, whole: str) -> list[Part]:
    if text.lower() in BUILT_IN or (text.startswith("(") and text.endswith(")") and ":" in text):
        return list(parts_of(resolve(text.strip("()"))))
    prefix, _, rest = text.partition("_")
    if prefix.lower() not in ROLES:
        raise ValueError(
            f"kind must be one of {', '.join(map(repr, BUILT_IN))}; one of those after the prefixes inner_, focaler_, "
            f"wise_ or focal_; a sum such as '0.7*ciou+0.3*nwd'; a function; or 'my_module:my_function', not {whole!r}"
            + did_you_mean(text, [*BUILT_IN, *[f"{prefix}_{name}" for prefix in ROLES for name in BUILT_IN]])
        )
    return [with_prefix(prefix.lower(), part) for part in _parsed(rest, whole)]


def parsed(name: str) -> Kind:
    """From a name such as "0.5*wise_ciou + 0.5*inner_(my_module:my_iou)"."""
    parts = []
    for member in name.replace(" ", "").replace("e+", "e").replace("E+", "e").split("+"):  # no kind ends in e
        number, _, text = member.rpartition("*")
        digits, e, exponent = number.lower().partition("e")  # by hand, since torch.compile has to follow it
        is_number = digits.replace(".", "", 1).isdecimal() and (not e or exponent.removeprefix("-").isdecimal())
        weight = float(number) if is_number else math.nan
        if "*" in member and not 0 < weight < 1e15:
            raise ValueError(f"in kind {name!r}, {member!r} must be a number above 0 (below 1e15), then *, then a kind")
        weight = weight if number else 1.0
        parts += [Part(weight * part.weight, part.name, part.prefixes, part.base) for part in _parsed(text, name)]
    return joined(parts)


def _prefixed(prefix: str, kind: Any) -> Any:
    return joined([with_prefix(prefix, part) for part in parts_of(resolve(kind))]).function


def with_inner(kind: Any) -> Any:
    """The kind, a name or a function, with the IoU of both boxes scaled by the setting `ratio`. See `inner_ciou`.

    >>> with_inner("siou").name
    'inner_siou'
    """
    return _prefixed("inner", kind)


def with_focaler(kind: Any) -> Any:
    """The kind with its IoU stretched from the settings [`low`, `high`] to [0, 1]. See `focaler_ciou`."""
    return _prefixed("focaler", kind)


def with_wise(kind: Any) -> Any:
    """The kind times Wise-IoU v3's weight, with the settings `running_mean`, `alpha` and `delta`. See `wiou_v3`."""
    return _prefixed("wise", kind)


def with_focal(kind: Any) -> Any:
    """The kind times IoU ** `gamma`, as in Focal-EIoU. https://arxiv.org/abs/2101.08158"""
    return _prefixed("focal", kind)


def formula_named(name: str) -> Formula:
    """The inverse of `Formula.name`, for the built-in kinds and their combinations."""
    if name in FORMULAS:
        return FORMULAS[name]
    if ":" in name:
        raise ValueError(f"a graph can hold only the built-in kinds, not {name!r}")
    kind, *choices = name.split(CHOICES_MARK)
    found = resolve(kind)
    found.checked(dict(zip(found.choices, choices, strict=True)), found.filled)
    return Formula(found, tuple(choices))
