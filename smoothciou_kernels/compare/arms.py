"""An arm of a study: a loss, with the training arguments that it has to itself."""

from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from ultralytics.cfg import DEFAULT_CFG_DICT

from ..yolo.settings import NAMES, LossSettings

STOCK = "stock"
# These say how a loss is computed, not which loss it is.
MACHINERY = ("backend", "scope")


def _word(name: str, value: Any) -> str:
    ends = value if isinstance(value, tuple | list) else (value,)
    return f"{name}={'to'.join(str(end).removesuffix('.0') for end in ends)}"


def loss_name(loss: LossSettings | None) -> str:
    """The kind, and the settings that are not its defaults."""
    if loss is None:
        return STOCK
    defaults = asdict(LossSettings())
    changed = {name: value for name, value in asdict(loss).items() if value != defaults[name]}
    words = [_word(name, value) for name, value in changed.items() if name not in ("kind", *MACHINERY)]
    return ",".join([loss.kind, *words])


@dataclass(frozen=True)
class Arm:
    name: str
    loss: LossSettings | None  # None is Ultralytics untouched
    training: dict[str, Any]

    formula = None

    @property
    def folder_name(self) -> str:
        return quote(self.name, safe=",=+ ")


def make_arm(options: dict[str, Any], shared: dict[str, Any]) -> Arm:
    """`options` mixes the loss's and the training's. `shared` is the machinery that the study gives every loss."""
    training = {name: options[name] for name in sorted(options) if name in DEFAULT_CFG_DICT}
    settings = {name: value for name, value in options.items() if name not in training}
    if stray := set(settings) - set(NAMES):
        raise ValueError(f"a loss has no setting {', '.join(stray)}")
    loss = None if settings == {"kind": STOCK} else LossSettings(**shared | settings)
    name = ",".join([loss_name(loss), *(_word(*pair) for pair in training.items())])
    if loss and loss.kind != "smooth_ciou" and loss_name(loss) != loss.kind:
        raise ValueError(f"{name} has a setting of smooth_ciou, which would not change {loss.kind}")
    return Arm(name, loss, training)
