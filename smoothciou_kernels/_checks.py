"""Refuses a wrong name or number, and suggests the nearest name. It imports no torch."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any


def did_you_mean(value: object, choices: Iterable[Any]) -> str:
    """An ending for an error message, which is empty if no choice is close.

    >>> "there is no format 'XYXYY'" + did_you_mean("XYXYY", ["xyxy", "xywh"])
    "there is no format 'XYXYY'. Did you mean 'xyxy'?"
    """
    names = {name.lower(): name for name in choices if isinstance(name, str)}
    closest = difflib.get_close_matches(str(value).lower(), names, 1)
    return f". Did you mean {names[closest[0]]!r}?" if closest else ""


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        listed = ", ".join([repr(choice) for choice in choices])
        raise ValueError(f"{name} must be one of {listed}, not {value!r}{did_you_mean(value, choices)}")


def checked_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    number = float(value) if isinstance(value, float | Real) and not isinstance(value, bool) else math.nan
    if not (least <= number <= most and math.isfinite(number)):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a finite number {limits}, not {value!r}")
    return number


def check_count(name: str, value: object, most: float = math.inf) -> None:
    if isinstance(value, bool) or not (isinstance(value, int) and 1 <= value <= most):
        limits = "above 0" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}")
