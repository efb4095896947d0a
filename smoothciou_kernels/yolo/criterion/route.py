"""Decides how much of one branch of a criterion is ours, and why not more."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ...core import backends
from ..compat import SMALL_BOX_RULES
from ..errors import UnsupportedError, edited_box_loss_error, likely_cause, mismatch_error
from ..options import LossSettings
from . import verify
from .edits import extra_edits
from .source import Source
from .tasks import task_of

_SLOWER_EXTRA = "Ultralytics' own slower mask or keypoint loss is used."


class Part(IntEnum):
    """What we replace. Each includes those before it."""

    NOTHING = 0
    BOX = 1  # the box term
    DETECTION = 2  # the assigner, and the box, class and DFL losses
    EXTRA = 3  # the mask or keypoint losses


class Route(NamedTuple):
    part: Part
    reasons: tuple[str, ...] = ()  # why it is not more, as sentences for the log
    needs_assigner: bool = False  # for `assign_with`
    small_box_rule: str = SMALL_BOX_RULES[0]

    def down_to(self, part: Part, *reasons: str) -> "Route":
        if part < Part.DETECTION and self.needs_assigner:
            cause = " ".join(reasons) or "Only the box term is replaced: set scope='criterion'."
            raise UnsupportedError(f"assign_with needs our assigner, which cannot be used here. {cause}")
        return self._replace(part=part, reasons=reasons)


def decide(stock: Any, settings: LossSettings, edits: Sequence[str] = (), source: Source | None = None) -> Route:
    """Runs no loss, and changes nothing. It raises for a setting or an edit that no route can use.

    `stock` is a branch with Ultralytics' own box loss, and `edits` is what a user has changed in that branch.
    """
    task, source, device = task_of(stock), source or Source(stock), stock.device
    needs_assigner = settings.assign_with not in (None, task.own_kind)
    route = Route(Part.EXTRA if task.extra else Part.DETECTION, needs_assigner=needs_assigner)
    if settings.match_with is not None:
        raise UnsupportedError("match_with is for RT-DETR. A YOLO model has an assigner: use assign_with.")
    if needs_assigner and task.extra and task.extra.ranks(stock):
        raise UnsupportedError("this model cannot use assign_with, since its assigner also ranks by masks or keypoints")
    source.refuse_edited_box_term(settings.scope)

    if edits := [*source.detection.replaced, *edits]:
        return route.down_to(Part.BOX, f"{'; '.join(edits)}. To keep that, Ultralytics' own slower criterion is used.")
    if settings.scope == "box":
        return route.down_to(Part.BOX)
    if settings.scope == "auto" and source.unpublished:
        return route.down_to(
            Part.BOX,
            f"{' and '.join(source.unpublished)} may have been edited. To keep any edit, only the box term is "
            "replaced, which is slower. If you have not edited the detection loss or its assigner, set "
            "scope='criterion' to replace the whole criterion.",
        )
    if settings.scope == "auto" and device.type == "mps":
        # There torch keeps a graph for each tensor shape, and our assigner makes new shapes at every step.
        return route.down_to(Part.BOX, "On Apple's GPUs only the box term is replaced, so that memory does not grow.")

    backend = None if device.type == "cpu" else backends.choose(settings.backend, device).name
    if settings.scope == "auto" and backend == "reference" and task.needs_kernel and not needs_assigner:
        is_own = settings.has_only(task.own_kind)
        kept = "assigner and box loss are" if is_own else "assigner is"
        return route.down_to(Part.NOTHING if is_own else Part.BOX, f"Without Triton, Ultralytics' own {kept} faster.")
    if not task.extra or source.unpublished:
        return route.down_to(Part.DETECTION)
    if task.extra.needs_triton and backend not in (None, "triton"):
        return route.down_to(Part.DETECTION, "Without Triton, Ultralytics' own mask or keypoint loss is faster.")
    if edits := [*source.extra.replaced, *extra_edits(stock, task.extra)]:
        return route.down_to(Part.DETECTION, f"{'; '.join(edits)}. To keep that, {_SLOWER_EXTRA}")
    return route


def confirm(route: Route, stock: Any, source: Source) -> Route:
    """The most of this route that agrees with `stock` on a sample batch. Each comparison runs once for a source."""

    def mismatch(part: Part, rule: str | None = None) -> str | None:
        if (part, rule) not in source.mismatches:
            found = verify.fused(stock, rule, part is Part.EXTRA) if rule else verify.box_term(stock)
            source.mismatches[part, rule] = found
        return source.mismatches[part, rule]

    if route.part >= Part.DETECTION:
        if not (rule := next((rule for rule in SMALL_BOX_RULES if not mismatch(Part.DETECTION, rule)), None)):
            cause = mismatch(Part.DETECTION, SMALL_BOX_RULES[0])
            reason = f"The fused criterion does not match the installed one ({cause}). {likely_cause()}"
            route = route.down_to(Part.BOX, f"{reason} Your loss still runs, inside Ultralytics' own slower criterion.")
        elif route.part is Part.EXTRA and (cause := mismatch(Part.EXTRA, rule)):
            reason = f"This release computes masks or keypoints in another way ({cause}), so {_SLOWER_EXTRA}"
            route = route.down_to(Part.DETECTION, reason)
        route = route._replace(small_box_rule=rule or route.small_box_rule)
    # If the box term's source is known, a fork's criterion is not run for a test: that could change its state.
    if route.part is Part.BOX and (source.box.unknown or not source.unpublished) and (cause := mismatch(Part.BOX)):
        if source.detection.replaced:
            raise edited_box_loss_error("; ".join(source.detection.replaced))
        raise mismatch_error(f"its box loss is not the {task_of(stock).own_kind} and DFL that ours replaces ({cause})")
    return route
