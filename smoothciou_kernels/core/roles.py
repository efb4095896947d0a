"""The options of `patch` that name a kind, and whose settings go with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..kinds.registry import Kind, resolve
from .box_term import BoxTerm

ANCHORS, QUERIES = "anchors", "queries"  # what a model pairs with the objects. A DETR has queries.


class Role(NamedTuple):
    """Where a kind is used. If the option is left out, the model's own kind is used there."""

    option: str
    prefix: str  # of the kind's settings
    must_rank: bool
    models: tuple[str, ...]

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


KIND = Role("kind", "", False, (ANCHORS, QUERIES))
OTHERWISE = Role("otherwise", "otherwise_", False, (ANCHORS,))
ASSIGN = Role("assign_with", "assign_", True, (ANCHORS,))
MATCH = Role("match_with", "match_", True, (QUERIES,))
ROLES = (KIND, OTHERWISE, ASSIGN, MATCH)
KIND_OPTIONS = tuple(role.option for role in ROLES)
PREFIXES = tuple(role.prefix for role in ROLES if role.prefix)


def with_defaults(options: Mapping[str, Any], own_kind: str, model: str) -> dict[str, Any]:
    """Adds the options whose default depends on the model. `model` is ANCHORS or QUERIES."""
    defaults = {} if options.get("contrast_below") is None else {OTHERWISE.option: own_kind}
    for role in ROLES if model == QUERIES else ():
        # Queries start far from their objects, where the usual distance term is nearly flat.
        if options.get(role.option) is not None and resolve(options[role.option]).name == "smooth_ciou":
            defaults[role.prefix + "diagonal"] = "enclosing"
    return defaults | dict(options)


def query_terms(kind: Any, match_with: Any, settings: Mapping[str, Any]) -> tuple[BoxTerm, BoxTerm | None]:
    """A DETR's box loss, which is GIoU for a `kind` of None, and the kind in its matcher if it has been given one."""
    given = with_defaults({KIND.option: kind, MATCH.option: match_with, **settings}, "giou", QUERIES)
    main = resolve(given.pop(KIND.option) or "giou")
    matcher = MATCH.term(given.pop(MATCH.option), MATCH.take(given, main))
    return BoxTerm.checked(main, given, schedules=True), matcher
