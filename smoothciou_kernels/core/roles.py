"""The options of `patch` that name a kind, and whose settings go with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..kinds.registry import Kind, resolve
from .box_term import BoxTerm

DETR_KIND = "giou"  # the own box loss of every DETR


class Role(NamedTuple):
    """Where a kind is used. If the option is left out, the model's own kind is used there."""

    option: str
    prefix: str  # of the kind's settings
    must_rank: bool

    def take(self, settings: dict[str, Any], main: Kind) -> dict[str, Any]:
        """Removes this role's settings, and returns them without the prefix. `main` keeps those that it has."""
        names = [name for name in settings if name.startswith(self.prefix) and not main.takes(name)]
        return {name.removeprefix(self.prefix): settings.pop(name) for name in names}

    def term(self, kind: Any, settings: Mapping[str, Any]) -> BoxTerm | None:
        """The checked kind with its settings, which may be schedules. None if there is no kind."""
        if kind is None:
            if settings:
                name = self.prefix + next(iter(settings))
                raise ValueError(f"{name} is a setting of {self.option}, which has not been given")
            return None
        if self.must_rank:
            resolve(kind).check_ranks()
        return BoxTerm.checked(kind, settings, schedules=True)


KIND = Role("kind", "", False)
OTHERWISE = Role("otherwise", "otherwise_", False)
ASSIGN = Role("assign_with", "assign_", True)
MATCH = Role("match_with", "match_", True)
ROLES = (KIND, OTHERWISE, ASSIGN, MATCH)
KIND_OPTIONS = tuple(role.option for role in ROLES)
PREFIXES = tuple(role.prefix for role in ROLES if role.prefix)


def model_defaults(own_kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were left out, and whose default depends on the model. `own_kind` is the model's box loss."""
    defaults = {} if options.get("contrast_below") is None else {OTHERWISE.option: own_kind}
    for role in ROLES if own_kind == DETR_KIND else ():
        # Queries start far from their objects, where the usual distance term is nearly flat.
        kind = options.get(role.option, "smooth_ciou" if role is KIND else None)
        if kind is not None and resolve(kind).name == "smooth_ciou":
            defaults[role.prefix + "diagonal"] = "enclosing"
    return {name: value for name, value in defaults.items() if name not in options}


def query_terms(kind: Any, match_with: Any, settings: Mapping[str, Any]) -> tuple[BoxTerm, BoxTerm | None]:
    """A DETR's box loss, which is GIoU for a `kind` of None, and the kind in its matcher if it has been given one."""
    given = {KIND.option: kind, MATCH.option: match_with, **settings}
    given |= model_defaults(DETR_KIND, given)
    main = resolve(given.pop(KIND.option) or DETR_KIND)
    matcher = MATCH.term(given.pop(MATCH.option), MATCH.take(given, main))
    return BoxTerm.checked(main, given, schedules=True), matcher
