"""An arm of a study: a loss, with the training arguments that it has to itself."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import kinds
from ...yolo.arguments import check_training, pairs, take_loss_options
from ...yolo.options import MACHINERY, LossSettings
from .recipe import WEIGHTS

STOCK = "stock"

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


def _word(name: str, value: Any, joint: str) -> str:
    if name in ("model", *WEIGHTS):
        value = Path(str(value)).name
    items = value if isinstance(value, tuple | list) else (value,)
    return f"{name}={joint.join(str(item).removesuffix('.0') for item in items)}"


def loss_name(loss: LossSettings | None) -> str:
    """The kind, and the settings that are not its defaults."""
    if loss is None:
        return STOCK
    changed = (_word(name, value, "to") for name, value in loss.differences().items() if name not in MACHINERY)
    return ",".join([loss.name, *changed])


def _parsed(text: str) -> dict[str, Any]:
    """Reads "ciou" or "lambda_dist=(5,2),eps_shape=0.3"."""
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    for before, part in pairwise(parts):
        if "=" in before and re.fullmatch(r"[-+.\d][-+.\de]*", part):
            name, _, first = before.partition("=")
            raise ValueError(f'a pair needs brackets, as in "loss={name}=({first},{part})"')
    given = dict(pairs([part if "=" in part else f"kind={part}" for part in parts]))
    if len(given) < len(parts):
        raise ValueError("it gives a setting twice: write one loss= for each loss")
    return given


def _own_kind(kind: Any, modules: list[ModuleType]) -> Any:
    """A bare name that is none of ours is looked for in the imported modules."""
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
    taken = loss.options() if loss else ()
    words = (_word("yolo_" * (key in taken) + key, training[key], "+") for key in sorted(training))
    return Arm(name or ",".join([loss_name(loss), *words]), loss, training)


def make_arms(
    losses: Mapping[str, Description] | Iterable[Description], shared: dict[str, Any], modules: list[ModuleType]
) -> list[Arm]:
    """A mapping names its arms. `shared` is the backend and scope that the study gives every loss."""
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
