"""Reads and checks the arms of a study. An arm is one loss, with any training arguments of its own."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import kinds
from ...core import backends
from ...yolo.arguments import check_training, read_pair, take_loss_options
from ...yolo.options import EXECUTION_OPTIONS, LossSettings
from .recipe import WEIGHTS

STOCK = "stock"
# These decide what is scored, so they must be the same for all arms.
_SAME_FOR_ALL = ("data", "split", "task", "classes", "single_cls")

# "ciou,box=10", a user's own kind, or {"kind": "ciou", "box": 10}.
Description = str | Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Arm:
    name: str
    loss: LossSettings | None  # None is Ultralytics' own criterion
    training: dict[str, Any]

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w,=+. -]|^[. ]|[. ]$", "_", self.name)

    @property
    def settings(self) -> str:
        """For the report: the kind with all its settings, any other option that is not a default, and `training`."""
        parts = [STOCK]
        if self.loss:
            shown, options = {*self.loss.term.settings, *self.loss.differences()}, self.loss.options(named=True)
            parts = [self.loss.name, *(_name_part(name, options[name], " to ") for name in options if name in shown)]
        return ", ".join([*parts, *_training_parts(self.loss, self.training)])


def _name_part(name: str, value: Any, separator: str) -> str:
    if name in ("model", *WEIGHTS):
        value = Path(str(value)).name
    items = value if isinstance(value, tuple | list) else (value,)
    return f"{name}={separator.join(str(item).removesuffix('.0') for item in items)}"


def _training_parts(loss: LossSettings | None, training: dict[str, Any]) -> list[str]:
    taken = loss.options() if loss else ()
    return [_name_part(f"yolo_{key}" if key in taken else key, training[key], "+") for key in sorted(training)]


def loss_name(loss: LossSettings | None) -> str:
    """The kind and its settings that are not defaults, such as "nwd,constant=20". Stored studies depend on it."""
    if loss is None:
        return STOCK
    changed = (
        _name_part(name, value, "to") for name, value in loss.differences().items() if name not in EXECUTION_OPTIONS
    )
    return ",".join([loss.name, *changed])


def _parsed(text: str) -> dict[str, Any]:
    """Parses text such as "ciou" or "lambda_dist=(5,2),eps_shape=0.3"."""
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    for before, part in pairwise(parts):
        if "=" in before and re.fullmatch(r"[-+.\d][-+.\de]*", part):
            name, _, first = before.partition("=")
            raise ValueError(f'a pair needs brackets, as in "loss={name}=({first},{part})"')
    given = dict(read_pair(part if "=" in part else f"kind={part}") for part in parts)
    if len(given) < len(parts):
        raise ValueError("it gives a setting twice: write one loss= for each loss")
    return given


def _own_kind(kind: Any, modules: list[ModuleType]) -> Any:
    """Looks up a name that is not a built-in kind in the user's modules."""
    if not isinstance(kind, str) or kind.lower() in kinds.KINDS:
        return kind
    return next((getattr(module, kind) for module in modules if hasattr(module, kind)), kind)


def _arm(description: Description, name: str | None, shared: dict[str, Any], modules: list[ModuleType]) -> Arm:
    if isinstance(description, str):
        training = _parsed(description)
    else:
        training = dict(description) if isinstance(description, Mapping) else {"kind": description}
    stock = str(training.get("kind")).lower() == STOCK
    if stock:
        del training["kind"]
    training |= {role: _own_kind(training[role], modules) for role in ("kind", "otherwise") if role in training}
    options = take_loss_options(training)
    if stock and options:
        raise ValueError(f"stock is Ultralytics' own loss, and has no setting {', '.join(options)}")
    check_training(training)
    loss = None if stock else LossSettings(**shared | options)
    return Arm(name or ",".join([loss_name(loss), *_training_parts(loss, training)]), loss, training)


def make_arms(
    losses: Mapping[str, Description] | Iterable[Description], shared: dict[str, Any], modules: list[ModuleType]
) -> list[Arm]:
    """Makes an arm of each loss. The keys of a mapping are their names. Every loss gets the `shared` options."""
    if isinstance(losses, str) or callable(losses):
        losses = [losses]
    named = losses.items() if isinstance(losses, Mapping) else [(None, description) for description in losses]
    arms = []
    for name, description in named:
        try:
            arms.append(_arm(description, None if name is None else str(name), shared, modules))
        except (TypeError, ValueError) as error:
            raise ValueError(f"loss={description}: {error}") from error
    return arms


def check_arms(arms: list[Arm]) -> None:
    """Raises if these arms cannot form one study."""
    names = [arm.name for arm in arms]
    if len(arms) < 2 or any((a.loss, a.training) == (b.loss, b.training) for a, b in combinations(arms, 2)):
        raise ValueError(f"a study needs two or more different losses, not {names}")
    if len({arm.folder_name.casefold() for arm in arms}) < len(arms):
        raise ValueError(
            f"two of {names} would share a folder, because a generated name leaves out `backend`, `scope` and the "
            "folders of files. Rename a file, or name the arms with a dict in Python."
        )
    for arm in arms:
        if shared := [name for name in _SAME_FOR_ALL if name in arm.training]:
            raise ValueError(f"{arm.name} cannot have its own {shared[0]}=: all arms are scored on the same labels")
        if arm.loss and arm.loss.backend != "auto" and not (status := backends.backends()[arm.loss.backend]).usable:
            raise ValueError(f"backend={arm.loss.backend} cannot run: {status.reasons}")
