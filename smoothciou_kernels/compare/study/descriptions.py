"""Reads the user's description of an arm, such as "nwd,constant=20,name=small", and expands its sweeps."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, pairwise, product
from typing import Any

from ...yolo.arguments import read_pair

SWEEP = "sweep_"
MOST_ARMS = 100

# "ciou,box=10", a user's own kind, or {"kind": "ciou", "box": 10}.
Description = str | Callable[..., Any] | Mapping[str, Any]


def _parsed(text: str) -> dict[str, Any]:
    """Parses text such as "ciou" or "lambda_dist=(5,2),eps_shape=0.3"."""
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    for before, part in pairwise(parts):
        name, _, first = before.partition("=")
        is_number = re.fullmatch(r"[-+.\d][-+.\de]*", part)
        if name.startswith(SWEEP) and (is_number or ("/" not in first and "=" not in part)):
            raise ValueError(f"a sweep's values are separated by slashes, as in {name}={first}/{part}")
        if first and is_number:
            raise ValueError(f'a pair needs brackets, as in "loss={name}=({first},{part})"')
    given = dict(read_pair(part if "=" in part else f"kind={part}") for part in parts)
    if len(given) < len(parts):
        raise ValueError("it gives a setting twice: write one loss= for each loss")
    if names := [part.removeprefix("name=") for part in parts if part.startswith("name=")]:
        given["name"] = names[0]  # it stays text, even if it is "none"
    return given


def _sweep_values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str):
        return [read_pair(f"{name}={text}")[1] for text in values.split("/")]
    values = list(islice(values, MOST_ARMS + 1)) if isinstance(values, Iterable) else [values]
    if not values:
        raise ValueError(f"{name} has no values")
    return values


def expand(description: Description) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields the fixed settings and the swept ones, once for each combination of swept values."""
    if isinstance(description, str):
        fixed = _parsed(description)
    else:
        fixed = dict(description) if isinstance(description, Mapping) else {"kind": description}
    names = [name for name in fixed if name.startswith(SWEEP)]
    sweeps = {name.removeprefix(SWEEP): _sweep_values(name, fixed.pop(name)) for name in names}
    if both := sorted(sweeps.keys() & fixed.keys()):
        raise ValueError(f"it gives {both[0]} both a value and a sweep: leave one out")
    for values in product(*sweeps.values()):
        yield dict(fixed), dict(zip(sweeps, values, strict=True))
