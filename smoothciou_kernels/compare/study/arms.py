"""Makes and checks the arms of a study. An arm is one loss, with any training arguments of its own."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, islice
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import kinds
from ...core import backends
from ...core.backends.interface import UnusableError
from ...core.roles import KIND_OPTIONS
from ...yolo.arguments import check_training, take_loss_options
from ...yolo.options import EXECUTION_OPTIONS, LossSettings
from .descriptions import MOST_ARMS, Description, expand
from .digests import digest
from .recipe import WEIGHTS

STOCK = "stock"
# These decide what is scored, so they must be the same for all arms.
_SAME_FOR_ALL = ("data", "split", "task", "classes", "single_cls")
_LONGEST_FOLDER_NAME = 150  # in bytes; Windows allows 260 characters for a whole path
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Arm:
    given_name: str | None
    loss: LossSettings | None  # None is Ultralytics' own criterion
    training: dict[str, Any]
    options: dict[str, Any]  # of the loss, as they were given

    @property
    def name(self) -> str:
        return self.given_name or self.generated_name

    @property
    def generated_name(self) -> str:
        return ",".join([loss_name(self.loss), *_training_parts(self.loss, self.training)])

    @property
    def settings(self) -> str:
        """For the report: the kind with all its settings, any other option that is not a default, and `training`."""
        parts = [STOCK]
        if self.loss:
            shown, options = {*self.loss.term.settings, *self.loss.differences()}, self.loss.options(named=True)
            parts = [self.loss.name, *(_name_part(name, options[name], " to ") for name in options if name in shown)]
        return ", ".join([*parts, *_training_parts(self.loss, self.training)])


def folder_name(name: str) -> str:
    """A form of an arm's name that is a valid folder name on Linux, macOS and Windows."""
    safe = re.sub(r"[^\w,=+. -]|^[. ]|[. ]$", "_", name)
    if len(safe.encode()) > _LONGEST_FOLDER_NAME:
        safe = f"{safe.encode()[:100].decode(errors='ignore')}-{digest(name)}"
    return f"_{safe}" if _WINDOWS_DEVICE.match(safe) else safe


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


def _own_kind(kind: Any, modules: list[ModuleType]) -> Any:
    """Looks up a name that is not a built-in kind in the user's modules."""
    if not isinstance(kind, str) or kind.lower() in kinds.KINDS:
        return kind
    return next((getattr(module, kind) for module in modules if hasattr(module, kind)), kind)


def _arm(training: dict[str, Any], name: str | None, shared: dict[str, Any], modules: list[ModuleType]) -> Arm:
    stock = str(training.get("kind")).lower() == STOCK
    if stock:
        del training["kind"]
    training |= {role: _own_kind(training[role], modules) for role in KIND_OPTIONS if role in training}
    options = take_loss_options(training)
    if stock and options:
        raise ValueError(f"stock is Ultralytics' own loss, and has no setting {', '.join(options)}")
    check_training(training)
    loss = None if stock else LossSettings(**shared | options)
    return Arm(name, loss, training, shared | options)


@contextmanager
def blaming(loss: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, UnusableError) as error:
        raise ValueError(f"loss={loss}: {error}") from error


def _named_settings(description: Description, key: object) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Yields each arm's settings and name. In a sweep that has a name, the swept values are added to it."""
    with blaming(description):
        for fixed, swept in expand(description):
            if "name" in fixed and key is not None:
                raise ValueError(f"it is already named {key}: leave out name=")
            name = fixed.pop("name", key)
            parts = (_name_part(setting, getattr(value, "__name__", value), "to") for setting, value in swept.items())
            yield fixed | swept, None if name in (None, "") else ",".join([str(name), *parts])


def make_arms(
    losses: Mapping[str, Description] | Iterable[Description], shared: dict[str, Any], modules: list[ModuleType]
) -> list[Arm]:
    """Makes an arm of each loss or swept value. A mapping's keys are the names. All get the `shared` options."""
    if isinstance(losses, str) or callable(losses):
        losses = [losses]
    named = losses.items() if isinstance(losses, Mapping) else ((None, description) for description in losses)
    planned = ((description, *each) for key, description in named for each in _named_settings(description, key))
    if len(first := list(islice(planned, MOST_ARMS + 1))) > MOST_ARMS:
        raise ValueError(f"a study may have at most {MOST_ARMS} arms: sweep fewer values, or split the study")
    arms = []
    for description, settings, name in first:
        with blaming(description):
            arms.append(_arm(settings, name, shared, modules))
    return arms


def check_arms(arms: list[Arm]) -> None:
    """Raises if these arms cannot form one study."""
    if len(arms) < 2:
        raise ValueError(f"a study needs two or more different losses, not {[arm.name for arm in arms]}")
    for a, b in combinations(arms, 2):
        if folder_name(a.name).casefold() == folder_name(b.name).casefold():
            raise ValueError(f"{a.name} and {b.name} would share a folder: leave one out, or add name= to it")
    for arm in arms:
        if shared := [name for name in _SAME_FOR_ALL if name in arm.training]:
            raise ValueError(f"{arm.name} cannot have its own {shared[0]}=: all arms are scored on the same labels")
        if arm.loss and arm.loss.backend != "auto" and not (status := backends.backends()[arm.loss.backend]).usable:
            raise ValueError(f"backend={arm.loss.backend} cannot run: {status.reasons}")
