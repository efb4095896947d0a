"""Refuses a name that is not among the choices, and suggests the nearest. It imports no torch."""

import difflib
from collections.abc import Collection, Iterable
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
