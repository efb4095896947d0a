"""Which loss a YOLO model trains with."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import torch

from .. import kinds
from ..codegen.identity import identities
from ..core.options import BACKENDS
from ..functional import box_loss
from ..modules import check_kind

SCOPES = ("auto", "criterion", "box")
# Ultralytics' defaults for (gamma, alpha).
CLASS_LOSSES = {"bce": (None, None), "focal": (1.5, 0.25), "varifocal": (2.0, 0.75)}
# What every loss takes, beside the settings of its kinds.
COMMON = ("kind", "backend", "scope", "contrast_below", "otherwise", "class_loss", "class_gamma", "class_alpha")
# These say how the loss is computed, not which loss it is, so a resumed run may change them.
MACHINERY = ("backend", "scope")
OTHERWISE = "otherwise_"
_FILLED = ("running_mean", "image_diagonal")
_MAX_GAMMA = 100

KindLike = str | Callable[..., Any]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _choice(name: str, value: object, choices: Any) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value.lower()


def _number(name: str, value: Any, most: float) -> float:
    if not (_is_number(value) and 0 <= value <= most):
        raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}")
    return float(value)


class _Term:
    """One kind and its settings, any of which may move from a first value to a last."""

    def __init__(self, kind: KindLike, given: dict[str, Any]) -> None:
        resolved = kinds.resolve(kind)
        self.name, self.function, self.built_in = resolved.name, resolved.function, resolved.built_in
        self.kind: KindLike = self.name if resolved.importable else self.function
        if taken := [name for name in resolved.defaults if name in COMMON or name.startswith(OTHERWISE)]:
            raise ValueError(f"{self.name} has a setting named {taken[0]}, which is one of patch's own: rename it")
        if "running_mean" in given and "running_mean" in resolved.defaults:
            raise ValueError("running_mean cannot be set: the criterion keeps it as it trains")
        first, last = dict(given), dict(given)
        for name in (name for name in resolved.numbers if name in given):
            ends = given[name] if isinstance(given[name], tuple | list) else [given[name]] * 2
            if len(ends) != 2 or not all(map(_is_number, ends)):
                raise ValueError(f"{name} must be a number or a pair (first, last), not {given[name]!r}")
            first[name], last[name] = ends
        first, last = (resolved.checked(end, filled=_FILLED) for end in (first, last))
        self.settings: dict[str, Any] = {}
        for name, value in first.items():
            if name in resolved.numbers and (name in given or name not in _FILLED):
                self.settings[name] = float(value) if value == last[name] else (value, last[name])
            elif isinstance(value, str | int | float | None) and name not in _FILLED:
                self.settings[name] = value
            elif name in given:
                raise ValueError(f"{name} must be a number, text or a bool, so that the run can record it, not {value}")
        check_kind(resolved, first)
        if any(isinstance(value, tuple | list) for value in given.values()):
            check_kind(resolved, last)

    def at(self, epoch: int, epochs: int) -> dict[str, Any]:
        progress = min(epoch / max(epochs - 1, 1), 1.0)
        return {
            name: value[0] * (1 - progress) + value[1] * progress if isinstance(value, tuple) else value
            for name, value in self.settings.items()
        }

    def _sample_settings(self) -> dict[str, Any]:
        filled = dict(zip(_FILLED, (0.5, 400.0), strict=True))
        defaults = kinds.resolve(self.function).defaults
        return {name: value for name, value in filled.items() if name in defaults} | self.at(0, 1)

    def identities(self) -> Iterator[str]:
        formula, numbers = kinds.resolve(self.function).bind(self._sample_settings())
        return identities(formula, [float(number) for number in numbers])

    def fingerprint(self) -> list[float]:
        settings = self._sample_settings()
        with torch.inference_mode(False), torch.enable_grad():
            # Near and far pairs of many shapes, from a sequence that no release of torch can change.
            spread = (torch.arange(1, 129, dtype=torch.float64, device="cpu").square() * 0.618034 % 1).view(2, 16, 4)
            target = 4 + 60 * spread[0]
            error = torch.logspace(-2, 0.5, 16, dtype=torch.float64, device="cpu")[:, None] * (2 * spread[1] - 1)
            pred = (target * error.exp()).requires_grad_()
            losses = box_loss(
                pred, target, box_format="cxcywh", kind=self.function, reduction="none", backend="reference", **settings
            )
            (slope,) = torch.autograd.grad(losses.sum(), pred)
        return torch.cat((losses.detach().view(4, 4).sum(1), slope.abs().sum(0))).tolist()

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name} ({listed})" if listed else self.name


class LossSettings:
    """The arguments of `patch`, checked and with their defaults filled in.

    A setting goes to `kind` and, under the contrast rule, to `otherwise` if that has it. `otherwise_<setting>` goes
    to `otherwise` alone.
    """

    def __init__(
        self,
        kind: KindLike = "smooth_ciou",
        *,
        backend: str = "auto",
        scope: str = "auto",
        contrast_below: float | None = None,
        otherwise: KindLike = "ciou",
        class_loss: str = "bce",
        class_gamma: float | None = None,
        class_alpha: float | None = None,
        **settings: Any,
    ) -> None:
        self.backend, self.scope = _choice("backend", backend, BACKENDS), _choice("scope", scope, SCOPES)
        self.class_loss = _choice("class_loss", class_loss, CLASS_LOSSES)
        gamma, alpha = CLASS_LOSSES[self.class_loss]
        if gamma is None and (class_gamma, class_alpha) != (None, None):
            raise ValueError("class_gamma and class_alpha need class_loss='focal' or 'varifocal'")
        self.class_gamma = gamma if class_gamma is None else _number("class_gamma", class_gamma, _MAX_GAMMA)
        self.class_alpha = alpha if class_alpha is None else _number("class_alpha", class_alpha, 1)
        self.contrast_below = None if contrast_below is None else _number("contrast_below", contrast_below, 1)

        own = {name: value for name, value in settings.items() if not name.startswith(OTHERWISE)}
        others = {name.removeprefix(OTHERWISE): value for name, value in settings.items() if name not in own}
        first, second = kinds.resolve(kind), kinds.resolve(otherwise)
        if contrast_below is None and (others or second.name != "ciou"):
            raise ValueError("otherwise and its settings need contrast_below, which says where each kind is used")
        shared = {name: value for name, value in own.items() if name in second.defaults and name not in others}
        self._main = _Term(kind, {name: own[name] for name in own if name in first.defaults or name not in shared})
        self._other = _Term(otherwise, shared | others)
        self.kind, self.otherwise, self.name = self._main.kind, self._other.kind, self._main.name
        self.scheduled = [name for name, value in self.options().items() if isinstance(value, list)]

    def at(self, epoch: int, epochs: int) -> dict[str, Any]:
        """The settings of `kind` in this epoch, counted from 0, but for those that the criterion fills in."""
        return self._main.at(epoch, epochs)

    def otherwise_at(self, epoch: int, epochs: int) -> dict[str, Any]:
        return self._other.at(epoch, epochs)

    @property
    def is_stock(self) -> bool:
        """Whether this is the loss that Ultralytics trains with."""
        return (self.kind, self.otherwise, self.class_loss) == ("ciou", "ciou", "bce")

    def options(self, *, named: bool = False) -> dict[str, Any]:
        """Arguments that make these settings again.

        They are plain data, but for a function that its name does not lead to. `named` gives its name even so.
        """
        options = {name: getattr(self, name) for name in COMMON if getattr(self, name) is not None}
        if named:
            options |= {"kind": self._main.name, "otherwise": self._other.name}
        if self.contrast_below is None:
            del options["otherwise"]
        settings = self._main.settings | {OTHERWISE + name: value for name, value in self._other.settings.items()}
        return options | {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}

    def differences(self) -> dict[str, Any]:
        """The options, beside `kind`, that are not the defaults."""
        gamma, alpha = CLASS_LOSSES[self.class_loss]
        defaults: dict[str, Any] = {"backend": "auto", "scope": "auto", "otherwise": "ciou", "class_loss": "bce"}
        defaults |= {"class_gamma": gamma, "class_alpha": alpha}
        for prefix, term in (("", self._main), (OTHERWISE, self._other)):
            defaults |= {prefix + name: value for name, value in kinds.resolve(term.kind).defaults.items()}
        options = self.options(named=True)
        return {name: value for name, value in options.items() if name != "kind" and value != defaults.get(name)}

    def replace(self, **changes: Any) -> "LossSettings":
        """A copy with these changes, and without the settings of whatever they take away."""
        options = self.options()
        if changes.get("contrast_below", self.contrast_below) is None:
            changes = {"otherwise": "ciou"} | changes
        gone = []
        for name, prefix, term in (("kind", "", self._main), ("otherwise", OTHERWISE, self._other)):
            has = kinds.resolve(changes.get(name, term.kind)).defaults
            gone += [prefix + setting for setting in term.settings if setting not in has]
        if str(changes.get("class_loss", self.class_loss)).lower() != self.class_loss:
            gone += ["class_gamma", "class_alpha"]
        # A setting that only `otherwise` has may be named without its prefix, and must win over the stored one.
        gone += [OTHERWISE + name for name in changes if name not in self._main.settings]
        return LossSettings(**{name: value for name, value in options.items() if name not in gone} | changes)

    def _own_terms(self) -> list[_Term]:
        return [term for term in (self._main, self._other) if not term.built_in]

    def identity(self) -> list[str]:
        """A digest of what each of the user's own functions computes. Empty for the built-in kinds."""
        return [next(term.identities()) for term in self._own_terms()]

    def has_identity(self, stored: list[str]) -> bool:
        terms = self._own_terms()
        return len(terms) == len(stored) and all(stored[at] in term.identities() for at, term in enumerate(terms))

    def fingerprint(self) -> list[float]:
        """What the user's own functions give on some fixed boxes. Records of version 1 have this, and no identity."""
        return [value for term in self._own_terms() for value in term.fingerprint()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LossSettings) and self.options() == other.options()

    def __hash__(self) -> int:
        return hash((self.name, self.class_loss, self.contrast_below))

    def __repr__(self) -> str:
        return f"LossSettings({', '.join(f'{name}={value!r}' for name, value in self.options().items())})"

    def __str__(self) -> str:
        text = str(self._main)
        if self.contrast_below is not None:
            text += f" where contrast is below {self.contrast_below}, otherwise {self._other}"
        if self.class_loss != "bce":
            text += f", with {self.class_loss} class loss (gamma={self.class_gamma}, alpha={self.class_alpha})"
        return text
