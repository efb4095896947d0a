"""The options of `patch`, which say which loss a YOLO model trains with."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, cast

import torch

from .. import kinds
from .._checks import check_choice, check_count, checked_number, did_you_mean
from ..codegen.identity import identities
from ..core.box_term import BoxTerm
from ..core.kind_check import check_kind
from ..core.options import BACKENDS
from ..core.roles import ASSIGN, KIND, MATCH, OTHERWISE, Role, model_defaults
from ..detection.dense.terms import class_term
from .errors import UnsupportedError

SCOPES = ("auto", "criterion", "box")
# For each of the assigner's numbers, its attribute in Ultralytics' assigner.
ASSIGNER_NUMBERS = {"assign_top_k": "topk", "assign_alpha": "alpha", "assign_beta": "beta"}
# What every loss takes, beside the settings of its kinds.
COMMON = (
    *("kind", "backend", "scope", "contrast_below", "otherwise", "class_loss", "class_gamma", "class_alpha"),
    *("assign_with", "match_with", *ASSIGNER_NUMBERS),
)
# These say how the loss is computed, not which loss it is, so a resumed run may change them.
EXECUTION_OPTIONS = ("backend", "scope")
# The assigner's numbers take the names assign_alpha and so on. A ranking function's own alpha is assign_with_alpha.
_TAKEN = {f"with_{name}": name for name in ("top_k", "alpha", "beta")}

KindLike = str | Callable[..., Any]


def option_name(role: Role, setting: str) -> str:
    """The option of `patch` for a setting of the kind in this role."""
    return f"{role.option}_{setting}" if role is ASSIGN and setting in _TAKEN.values() else role.prefix + setting


def _check_names(in_roles: dict[Role, kinds.Kind]) -> None:
    names = [*COMMON, *(option_name(role, name) for role, kind in in_roles.items() for name in kind.defaults)]
    if taken := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{taken[0]} names a setting of your function, and another option of patch: rename it")


def _check_spelling(role: Role, kind: kinds.Kind | None, given: dict[str, Any]) -> None:
    """A misspelt option of `patch` arrives as a kind's setting."""
    settings = [*kind.defaults, *kind.shared] if kind else []
    choices = [*(name.removeprefix(role.prefix) for name in COMMON if name.startswith(role.prefix)), *settings]
    for name in given:
        if name not in settings and did_you_mean(name, choices):
            hint = did_you_mean(role.prefix + name, [role.prefix + choice for choice in choices])
            whose = f"kind {kind.name} has no setting {name}, and " if kind else ""
            raise ValueError(f"{whose}patch has no option {role.prefix}{name}{hint}")


def _recordable_term(role: Role, kind: kinds.Kind, given: dict[str, Any]) -> BoxTerm:
    """Checks the kind and its settings, which must be plain data so that a checkpoint can store them."""
    for name, value in kind.spelled_out(given).items():
        if name in kind.numbers:
            ends = value if isinstance(value, tuple | list) else [value]
            if not all(isinstance(end, Real | None) and not isinstance(end, bool) for end in ends):
                raise ValueError(f"{name} must be a number or a pair (first, last), not {value!r}")
        elif name in kind.defaults and not (isinstance(value, str | Real | None) or kind.choices.get(name)):
            raise ValueError(f"{name} must be a number, text or a bool, so that the run can record it, not {value}")
    try:
        term = cast(BoxTerm, role.term(kind, given))
    except TypeError as error:
        raise ValueError(error) from error
    if term.running_mean is not None:
        raise ValueError("running_mean cannot be set: the criterion keeps it as it trains")
    term.settings |= {name: float(value) for name in kind.numbers if torch.is_tensor(value := term.settings.get(name))}
    check_kind(term)
    return term


def _recorded_settings(role: Role, term: BoxTerm) -> dict[str, Any]:
    """The term's settings, without any default that is not plain data."""
    settings = term.settings | {name: list(ends) for name, ends in term.scheduled.items()}
    plain = (
        name for name, value in settings.items() if name in term.kind.numbers or isinstance(value, str | Real | None)
    )
    return {option_name(role, name): settings[name] for name in plain}


def _progress(epoch: int, epochs: int) -> float:
    return min(epoch / max(epochs - 1, 1), 1.0)


def _given_as(kind: kinds.Kind) -> KindLike:
    return kind.name if kind.importable else kind.function


class LossSettings:
    """The arguments of `patch`, checked and with their defaults filled in.

    A setting goes to `kind`, and also to the kind `otherwise` if that has it. `otherwise_<setting>` goes only there.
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
        self.backend, self.scope = str(backend).lower(), str(scope).lower()
        check_choice("backend", self.backend, BACKENDS)
        check_choice("scope", self.scope, SCOPES)
        self.class_loss, gamma, alpha = class_term.checked_class_loss(class_loss, class_gamma, class_alpha)
        self.class_gamma = None if self.class_loss == "bce" else gamma
        self.class_alpha = None if self.class_loss == "bce" else alpha
        self.contrast_below = None if contrast_below is None else checked_number("contrast_below", contrast_below, 0, 1)

        first, second = kinds.resolve(kind), kinds.resolve(otherwise)
        self.assign_top_k, self.assign_alpha, self.assign_beta = (settings.pop(name, None) for name in ASSIGNER_NUMBERS)
        if self.assign_top_k is not None:
            check_count("assign_top_k", self.assign_top_k)
        if self.assign_alpha is not None:
            checked_number("assign_alpha", self.assign_alpha)
        if self.assign_beta is not None and checked_number("assign_beta", self.assign_beta) == 0:
            raise ValueError("assign_beta must be above 0")
        named = {role: settings.pop(role.option, None) for role in (ASSIGN, MATCH)}
        ranking = {role: kinds.resolve(kind) for role, kind in named.items() if kind is not None}
        _check_names({KIND: first, OTHERWISE: second, **ranking})
        self.rankings: dict[Role, BoxTerm] = {}
        for role in named:
            given = {_TAKEN.get(name, name): value for name, value in role.take(settings, first).items()}
            _check_spelling(role, ranking.get(role), given)
            if term := _recordable_term(role, ranking[role], given) if role in ranking else role.term(None, given):
                self.rankings[role] = term
        self.ranking = ranking.get(ASSIGN)
        self.assign_with, self.match_with = (_given_as(ranking[role]) if role in ranking else None for role in named)

        others, own = OTHERWISE.take(settings, first), settings
        if contrast_below is None and (others or second.name != "ciou"):
            raise ValueError("otherwise and its settings need contrast_below, which says where each kind is used")
        shared = {name: value for name, value in own.items() if second.takes(name) and name not in others}
        for_first = {name: own[name] for name in own if first.takes(name) or name not in shared}
        _check_spelling(KIND, first, for_first)
        self.term = _recordable_term(KIND, first, for_first)
        self.other_term = _recordable_term(OTHERWISE, second, shared | others)
        self.kind, self.otherwise = _given_as(first), _given_as(second)
        self.name = first.name
        self.scheduled = [name for name, value in self.options().items() if isinstance(value, list)]

    @classmethod
    def for_model(cls, own_kind: str, options: dict[str, Any]) -> "LossSettings":
        """With the defaults of a model whose own box loss is `own_kind`."""
        return cls(**options | model_defaults(own_kind, options))

    def terms_at(self, epoch: int, epochs: int) -> list[BoxTerm]:
        """The term of `kind` in this epoch, counted from 0, and with `contrast_below` that of `otherwise`."""
        terms = [self.term] if self.contrast_below is None else [self.term, self.other_term]
        return [term.at(_progress(epoch, epochs)) for term in terms]

    def rankings_at(self, epoch: int, epochs: int) -> dict[Role, BoxTerm]:
        return {role: term.at(_progress(epoch, epochs)) for role, term in self.rankings.items()}

    @property
    def terms(self) -> dict[Role, BoxTerm]:
        return {KIND: self.term, OTHERWISE: self.other_term, **self.rankings}

    @property
    def _ranking_options(self) -> dict[str, Any]:
        options = self.options(named=True)
        return {name: options[name] for name in options if name.startswith((ASSIGN.prefix, MATCH.prefix))}

    def has_only(self, kind: str) -> bool:
        return self.kind == kind and (self.contrast_below is None or self.otherwise == kind)

    def is_stock(self, own_kind: str) -> bool:
        """Whether this is the loss that Ultralytics trains with, for a model whose own box loss is `own_kind`."""
        return self.has_only(own_kind) and self.class_loss == "bce" and not self._ranking_options

    def check_for_rt_detr(self) -> None:
        names = ("contrast_below", "assign_with", *ASSIGNER_NUMBERS)
        unused = [name for name in names if getattr(self, name) is not None]
        unused += [
            name for name, bad in (("class_loss", self.class_loss != "bce"), ("scope", self.scope == "box")) if bad
        ]
        if unused:
            raise UnsupportedError(f"RT-DETR cannot use {unused[0]}={getattr(self, unused[0])!r}, which is for YOLO")

    def options(self, *, named: bool = False) -> dict[str, Any]:
        """The options of `patch` that give these settings.

        They are plain data, except for a function that cannot be imported by name. With `named`, that is a name too.
        """
        options = {name: getattr(self, name) for name in COMMON if getattr(self, name) is not None}
        if named:
            options |= {role.option: term.kind.name for role, term in self.terms.items()}
        if self.contrast_below is None:
            del options["otherwise"]
        for role, term in self.terms.items():
            options |= _recorded_settings(role, term)
        return options

    def differences(self) -> dict[str, Any]:
        """The options, beside `kind`, that are not the defaults."""
        gamma, alpha = class_term.DEFAULTS[self.class_loss]
        defaults: dict[str, Any] = {"backend": "auto", "scope": "auto", "otherwise": "ciou", "class_loss": "bce"}
        defaults |= {"class_gamma": gamma, "class_alpha": alpha}
        for role, term in self.terms.items():
            defaults |= {option_name(role, name): value for name, value in term.kind.defaults.items()}
        options = self.options(named=True)
        return {name: value for name, value in options.items() if name != "kind" and value != defaults.get(name)}

    def replace(self, own_kind: str = "ciou", /, **changes: Any) -> "LossSettings":
        """A copy with these changes. Settings that no longer apply, such as those of a replaced kind, are dropped."""
        options = self.options()
        if changes.get("contrast_below", self.contrast_below) is None:
            changes = {"otherwise": "ciou"} | changes
        gone = []
        for role, term in self.terms.items():
            kind = changes.get(role.option, term.kind)
            has = {} if kind is None else kinds.resolve(kind).defaults
            gone += [option_name(role, setting) for setting in term.settings if setting not in has]
            gone += [
                option_name(role, each)
                for name, shared in term.kind.shared.items()
                if option_name(role, name) in changes
                for each in shared
            ]
        if str(changes.get("class_loss", self.class_loss)).lower() != self.class_loss:
            gone += ["class_gamma", "class_alpha"]
        # A setting that only `otherwise` has may be named without its prefix, and must win over the stored one.
        gone += [OTHERWISE.prefix + name for name in changes if name not in self.term.settings]
        return self.for_model(own_kind, {name: options[name] for name in options if name not in gone} | changes)

    def own_terms(self) -> list[BoxTerm]:
        """The terms whose kind is a user's function, ready to run on sample boxes."""
        terms = *self.terms_at(0, 1), *self.rankings_at(0, 1).values()
        return [term.on_samples() for term in terms if not term.kind.built_in]

    def _identities(self) -> list[Iterator[str]]:
        bound = (term.kind.bind(term.settings) for term in self.own_terms())
        return [identities(formula, [float(number) for number in numbers]) for formula, numbers in bound]

    def identity(self) -> list[str]:
        """A digest of what each of the user's own functions computes. Empty for the built-in kinds."""
        return [next(digests) for digests in self._identities()]

    def has_identity(self, stored: list[str]) -> bool:
        found = self._identities()
        return len(found) == len(stored) and all(stored[at] in digests for at, digests in enumerate(found))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LossSettings) and self.options() == other.options()

    def __str__(self) -> str:
        text = str(self.term)
        if self.contrast_below is not None:
            text += f" where contrast is below {self.contrast_below}, otherwise {self.other_term}"
        if self.class_loss != "bce":
            text += f", with {self.class_loss} class loss (gamma={self.class_gamma}, alpha={self.class_alpha})"
        text += "".join(f", {name}={value}" for name, value in self._ranking_options.items())
        return text
