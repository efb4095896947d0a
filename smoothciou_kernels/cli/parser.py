"""Every command takes arguments as `yolo` does: `key=value`, or a switch such as `resume`. A leading -- is optional."""

from collections.abc import Iterable
from typing import Any


def split_arguments(argv: list[str]) -> list[str]:
    """Returns one text for each argument. The shell splits `epochs = 3` and `classes=[0, 1]`, so they are joined."""
    joined: list[str] = []
    for part in argv:
        last = joined[-1] if joined else ""
        is_value = last.endswith("=") and "=" not in part
        if last and (is_value or part.startswith("=") or last.count("[") > last.count("]")):
            joined[-1] += part
        else:
            joined.append(part)
    if joined and joined[-1].count("[") > joined[-1].count("]"):
        raise ValueError(f"{joined[-1]!r} has a [ without its ]")
    return [argument.removeprefix("--").removesuffix(",") for argument in joined]


def one_each(pairs: Iterable[tuple[str, Any]], advice: str = "") -> dict[str, Any]:
    """Raises if a name has two different values. `advice` ends that message, and may hold {name} and {value}."""
    arguments: dict[str, Any] = {}
    for name, value in pairs:
        if arguments.setdefault(name, value) != value:
            ending = advice.format(name=name, value=value)
            raise ValueError(f"{name} is given twice, as {arguments[name]} and {value}{ending}")
    return arguments
