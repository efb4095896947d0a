"""Gives our loss to one branch of a criterion. YOLOv10 and YOLO26 have two branches, and other models have one.

If a branch cannot be fused, as after an edit by the user, Ultralytics' own code runs, with only our terms inside it.
"""

import copy
import functools
from typing import Any

import torch
from torch import nn
from ultralytics.utils import LOGGER

from ..._adapters.attach import replaced
from ..._adapters.scanner import Snapshot, is_plain, name_of
from ...core import backends
from ...core.backends.interface import FailedError
from ...core.backends.verify import verified
from ...core.roles import ASSIGN
from ..compat import dtype_of
from ..errors import UnsupportedError, edited_box_loss_error, mismatch_error
from ..options import ASSIGNER_NUMBERS, LossSettings
from . import edits, verify
from .live import LiveLoss
from .route import Part, Route, confirm, decide
from .source import Source, code_of
from .step import Step
from .tasks import task_of
from .terms import BceModule


class Branch:
    """Called like `stock`, a v8DetectionLoss. It checks `stock` again at every call, so that no edit is missed."""

    _route: Route
    _source: Source | None = None
    _snapshot: Snapshot | None = None  # of the objects from which the route was decided

    @torch.inference_mode(False)
    def __init__(self, stock: Any, live: LiveLoss) -> None:
        box_loss = getattr(stock, "bbox_loss", stock)
        if not edits.is_stock(box_loss):
            raise edited_box_loss_error(f"The criterion's box loss is a modified one, {name_of(box_loss)}")
        try:
            self.stock_box_loss, self.box_term = stock.bbox_loss, task_of(stock).box_module(live, stock)
            self.fixed = {name: getattr(stock, name) for name in edits.FIXED_ATTRIBUTES}
        except AttributeError as error:
            raise mismatch_error(f"its box loss cannot be replaced ({error})") from error
        if live.settings.class_loss != "bce" and not edits.is_plain_bce(stock.bce):
            name = live.settings.class_loss
            raise UnsupportedError(f"The criterion's bce has been modified, and class_loss={name!r} would replace it")
        self.stock, self.live, self.class_term = stock, live, BceModule(live)
        self.strides = tuple(int(stride) for stride in stock.stride.tolist())
        self.warnings: set[str] = set()
        stock.bbox_loss = self.box_term
        if live.settings.class_loss != "bce":
            stock.bce = self.class_term
        self.stock_numbers = {
            name: getattr(stock.assigner, name, None) for name in ("topk2", *ASSIGNER_NUMBERS.values())
        }
        self._follow_assigner_options(None)
        self.route()
        self.first_extra_edits = self._extra_edits()  # they may be a fork's own, and then come back by themselves

    def _follow_assigner_options(self, earlier: LossSettings | None) -> None:
        """A one-to-one branch keeps its top k, since it must end with one anchor for each object."""
        now, assigner, first = self.live.settings, self.stock.assigner, self.stock_numbers
        for option, name in ASSIGNER_NUMBERS.items():
            value = getattr(now, option)
            if value != getattr(earlier, option, None) and not (
                name == "topk" and 1 in (first["topk"], first["topk2"])
            ):
                setattr(assigner, name, first[name] if value is None else value)
                if name == "topk" and first["topk2"] is not None:
                    assigner.topk2 = assigner.topk

    def follow_settings(self, earlier: LossSettings) -> None:
        """Applies new settings. If the user has also assigned a module for the same term, the later choice wins."""
        now, stock, self._snapshot = self.live.settings, self.stock, None
        self._follow_assigner_options(earlier)
        if any(getattr(now, name) != getattr(earlier, name) for name in ("class_loss", "class_gamma", "class_alpha")):
            stock.bce = nn.BCEWithLogitsLoss(reduction="none") if now.class_loss == "bce" else self.class_term
        if now.kind != earlier.kind:
            stock.bbox_loss = self.box_term
        elif stock.bbox_loss is not self.box_term:
            self._warn_once("the kind's settings have an effect only if your bbox_loss calls the one that it replaced.")

    def edits(self) -> list[str]:
        """What a user has changed beyond the numbers that the fused criterion reads."""
        detection = (self._source or Source(self._unedited())).detection.replaced
        return [*detection, *self._edits_of_objects(), *(self._extra_edits() - self.first_extra_edits)]

    def _extra_edits(self) -> set[str]:
        extra, source = task_of(self.stock).extra, self._source or Source(self._unedited())
        return {*source.extra.replaced, *edits.extra_edits(self.stock, extra)} if extra else set()

    def _edits_of_objects(self) -> list[str]:
        stock, found = self.stock, list(edits.edits(self.stock, self.fixed))
        if stock.bbox_loss is not self.box_term:
            found.append(f"bbox_loss is {name_of(stock.bbox_loss)}, in place of our kind")
        elif not (is_plain(self.box_term) and self._has_stock_dfl()):
            found.append("bbox_loss has the user's hooks or dfl_loss")
        if self.live.settings.class_loss == "bce":
            found += [] if edits.is_plain_bce(stock.bce) else ["bce is the user's"]
        elif stock.bce is not self.class_term or not is_plain(self.class_term):
            found.append(f"bce is the user's, in place of class_loss={self.live.settings.class_loss!r}")
        return found

    def numbers(self) -> dict[str, Any]:
        return edits.numbers(self.stock)

    @property
    def running_mean(self) -> torch.Tensor:
        return self.box_term.running_mean

    def _has_stock_dfl(self) -> bool:
        dfl, bins = self.box_term.dfl_loss, self.fixed["reg_max"]
        return bins == 1 if dfl is None else edits.is_stock(dfl) and dfl.reg_max == bins

    def _unedited(self) -> Any:
        twin = copy.copy(self.stock)
        vars(twin).update(self.fixed, bbox_loss=self.stock_box_loss, bce=nn.BCEWithLogitsLoss(reduction="none"))
        return twin

    def _warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            LOGGER.warning(f"smoothciou: {message}")

    def route(self) -> Route:
        source = self._source if self._source and self._source.is_current() else None
        if source and self._snapshot and self._snapshot.is_current():
            return self._route
        self._snapshot, unedited = None, self._unedited()
        source = self._source = source if source and source.code == code_of(unedited) else Source(unedited)
        self._route = confirm(decide(unedited, self.live.settings, self._edits_of_objects(), source), unedited, source)
        for reason in self._route.reasons:
            self._warn_once(reason)
        self._snapshot = edits.snapshot(self.stock)
        return self._route

    def is_fused(self) -> bool:
        return self.route().part >= Part.DETECTION

    def _compare_kernels(self, route: Route, dtype: torch.dtype) -> None:
        backend = self.live.settings.backend
        if found := verify.fused(self._unedited(), route.small_box_rule, route.part is Part.EXTRA, backend, dtype):
            raise FailedError(found)

    def _route_for(self, outputs: Any) -> Route:
        """Compares the Triton criterion with stock too. Each dtype has its own kernels, and is known only in a step."""
        route, stock, backend = self.route(), self.stock, self.live.settings.backend
        kernel = backends.choose(backend, self.running_mean.device)
        while route.part >= Part.DETECTION and kernel.name == "triton":
            dtype, shape = dtype_of(outputs), (self.strides, stock.nc, stock.reg_max, self.stock_numbers["topk2"])
            variant = "YOLO's criterion", dtype, type(stock), route, shape
            if verified(kernel, variant, functools.partial(self._compare_kernels, route, dtype), backend):
                break
            route = self._route = route.down_to(Part(route.part - 1), "A kernel has failed its check.")
        return route

    def __call__(self, method: str, outputs: Any, batch: dict[str, Any]) -> Any:
        live, stock = self.live, self.stock
        with live.step(outputs, batch):
            if (route := self._route_for(outputs)).part >= Part.DETECTION:
                terms, ranking = live.terms(self.running_mean), live.rankings.get(ASSIGN)
                step = Step(stock, self.strides, route.small_box_rule, terms, live.settings.backend, ranking)
                return task_of(stock).run(step, route.part is Part.EXTRA, outputs, batch)
            with replaced(vars(stock), **{"bbox_loss": self.stock_box_loss} if route.part is Part.NOTHING else {}):
                live.calls += stock.bbox_loss is not self.box_term  # a choice, not a missed call
                result = getattr(type(stock), method)(stock, outputs, batch)
            if self.stock.bce is self.class_term and not self.class_term.was_called:
                raise UnsupportedError(
                    f"class_loss={self.live.settings.class_loss!r} replaces the criterion's bce, which this "
                    "criterion does not call. Leave class_loss out to keep the criterion's own class loss."
                )
            return result


class BranchView:
    """A branch as users and Ultralytics see it: it has the stock criterion's attributes, but calling it runs ours."""

    _branch: Branch

    def __init__(self, branch: Branch) -> None:
        vars(self)["_branch"] = branch

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        return self._branch("__call__", outputs, batch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_branch":  # copy and pickle ask before there is one
            raise AttributeError(name)
        if name == "running_mean":
            return self._branch.running_mean
        value = getattr(self._branch.stock, name)
        ours = name == "loss" and name not in vars(self._branch.stock)
        return functools.partial(self._branch, "loss") if ours else value

    def __setattr__(self, name: str, value: Any) -> None:
        stock = self._branch.stock
        if self._branch.live.is_setting(name):
            raise AttributeError(f"{name} is a setting of the whole loss: assign it on the criterion itself")
        if not hasattr(stock, name):
            if name == "class_weights":
                raise AttributeError("this release of Ultralytics has no class_weights: give bce a weight instead")
            warn_of_unknown(name)
        setattr(stock, name, value)


def warn_of_unknown(name: str) -> None:
    LOGGER.warning(f"smoothciou: criterion.{name} is not a setting of ours or of Ultralytics. Is it misspelled?")
