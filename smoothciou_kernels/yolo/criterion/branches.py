"""One branch of an Ultralytics criterion with our loss: fused as a whole, or term by term where it has been edited."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from ultralytics.utils import LOGGER

from ...core import backends
from ...core.backends import gpu
from ...core.backends.interface import UnusableError
from ...core.backends.verify import attempt
from ...detection import describe_backend
from ..compat import dtype_of
from ..errors import UnsupportedError, blame, misfit, two_box_losses
from ..options import LossSettings
from . import edits, verify
from . import source as releases
from .fused import Fusion
from .live import LiveLoss
from .terms import BboxLossModule, BceModule

# What calling a criterion the way we know it raises, once its internals have changed.
_MISFITS = (AttributeError, TypeError, KeyError, IndexError, ValueError, RuntimeError)
_NO_MISFITS = (UnusableError, torch.OutOfMemoryError)


class Branch:
    """Called like `stock`, a v8DetectionLoss. It looks at `stock` anew at every call, so that no edit is missed."""

    @torch.inference_mode(False)
    def __init__(self, stock: Any, live: LiveLoss) -> None:
        try:
            self.stock_box_loss, self.box_term = stock.bbox_loss, BboxLossModule(live, stock)
            self.fixed = {name: getattr(stock, name) for name in edits.FIXED_ATTRIBUTES}
        except AttributeError as error:
            if not edits.is_stock(getattr(stock, "bbox_loss", stock)):
                raise two_box_losses(f"The criterion's box loss is {_box_loss_name(stock)}") from error
            raise misfit(f"its box loss cannot be replaced ({error})") from error
        if not (edits.is_stock(stock.bbox_loss) and edits.is_plain(stock.bbox_loss)):
            raise two_box_losses(f"The criterion's box loss is a modified one, {_box_loss_name(stock)}")
        if live.settings.class_loss != "bce" and not edits.is_plain_bce(stock.bce):
            raise UnsupportedError(
                f"The criterion's bce has been modified, and class_loss={live.settings.class_loss!r} would take its "
                "place. Keep one of the two."
            )
        self.stock, self.live, self.class_term = stock, live, BceModule(live)
        self.strides = tuple(int(stride) for stride in stock.stride.tolist())
        self.code: list[int] = []
        self.replaced_code: list[str] = []
        self.unpublished_files: list[str] = []
        self.box_term_fits = False
        self.small_box_rule: str | None = None
        self.compared_dtypes: set[torch.dtype] = set()
        self.mismatch: str | None = None
        self.told: set[str] = set()
        self.last_fused: edits.Snapshot | None = None
        stock.bbox_loss = self.box_term
        if live.settings.class_loss != "bce":
            stock.bce = self.class_term
        self.is_fused()

    def follow_settings(self, earlier: LossSettings) -> None:
        """Of a setting and a module of the user's for the same term, the one that was assigned last is used."""
        now, stock, self.last_fused = self.live.settings, self.stock, None
        if any(getattr(now, name) != getattr(earlier, name) for name in ("class_loss", "class_gamma", "class_alpha")):
            stock.bce = nn.BCEWithLogitsLoss(reduction="none") if now.class_loss == "bce" else self.class_term
        if now.kind != earlier.kind:
            stock.bbox_loss = self.box_term
        elif stock.bbox_loss is not self.box_term:
            self._tell(
                f"the kind's settings count only if {_box_loss_name(stock)} calls the bbox_loss that it replaced."
            )

    def edits(self) -> list[str]:
        """What a user has changed beyond the numbers that the fused criterion reads."""
        stock, found = self.stock, [*self.replaced_code, *edits.edits(self.stock, self.fixed)]
        if stock.bbox_loss is not self.box_term:
            found.append(f"bbox_loss is {_box_loss_name(stock)}, in place of our kind")
        elif not (edits.is_plain(self.box_term) and self._has_stock_dfl()):
            found.append("bbox_loss has the user's hooks or dfl_loss")
        if self.live.settings.class_loss == "bce":
            found += [] if edits.is_plain_bce(stock.bce) else ["bce is the user's"]
        elif stock.bce is not self.class_term or not edits.is_plain(self.class_term):
            found.append(f"bce is the user's, in place of class_loss={self.live.settings.class_loss!r}")
        return found

    def _has_stock_dfl(self) -> bool:
        dfl, bins = self.box_term.dfl_loss, self.fixed["reg_max"]
        return bins == 1 if dfl is None else edits.is_stock(dfl) and edits.is_plain(dfl) and dfl.reg_max == bins

    def _unedited(self) -> Any:
        twin = copy.copy(self.stock)
        vars(twin).update(self.fixed, bbox_loss=self.stock_box_loss, bce=nn.BCEWithLogitsLoss(reduction="none"))
        return twin

    def _probed(self, question: Callable[..., Any], backend: str, *more: Any) -> tuple[Any, str]:
        """The probe's answer, and what went wrong if there is none."""
        try:
            return question(self._unedited(), self.strides, backend, *more), "the results differ"
        except _NO_MISFITS:
            raise
        except _MISFITS as error:
            return None, f"{type(error).__name__}: {error}"

    def _uses_triton(self) -> bool:
        return backends.choose(self.live.settings.backend, self.box_term.running_mean.device).name == "triton"

    def _compare_kernels(self, dtype: torch.dtype) -> None:
        """Compares the Triton criterion with stock. Only a step shows its dtype, and each dtype has its own kernels."""
        device = self.box_term.running_mean.device
        if gpu.is_capturing(device):
            return
        if self._uses_triton():
            backend, rules = self.live.settings.backend, [self.small_box_rule]
            describe_backend(backend, device, dtype=dtype)  # verifies the kernels, and warns or raises in this thread
            attempt("the criterion", lambda: self._find_small_box_rule(backend, dtype, rules), device)
        self.compared_dtypes.add(dtype)

    def _find_small_box_rule(self, backend: str, *more: Any) -> None:
        self.small_box_rule, cause = self._probed(verify.small_box_rule, backend, *more)
        if self.small_box_rule is None:
            self.mismatch = f"the fused criterion does not match the installed one ({cause}). {blame()}"

    def _read_source(self) -> None:
        """Refuses an edit of the box term, which no scope can keep."""
        self.replaced_code = edits.replaced_code(self.stock)
        self.unpublished_files = edits.unpublished_files(self._unedited())
        self.box_term_fits, self.small_box_rule, self.mismatch = False, None, None
        self.compared_dtypes.clear()
        names = " and ".join(edits.unpublished_box_code(self.stock_box_loss))
        if not names:
            # Its source is known, so a fork's criterion need not be run, which could move its counters or state.
            self.box_term_fits = bool(self.unpublished_files)
        elif self.replaced_code:
            raise two_box_losses("; ".join(self.replaced_code))
        elif not releases.is_newer_than_known():
            raise two_box_losses(f"The source of {names} in {releases.PACKAGE} has been edited")
        elif self.live.settings.scope == "auto":
            raise UnsupportedError(
                f"smoothciou_kernels replaces {names}, and cannot tell whether the source in {releases.PACKAGE} has "
                "been edited there. If it has not, set scope='box' or 'criterion'. If it has, undo the change and "
                "give your loss as kind=my_function."
            )

    def _wants_fusion(self) -> bool:
        scope = self.live.settings.scope
        if scope != "auto":
            return scope == "criterion"
        if self.unpublished_files:
            self._tell(
                f"cannot show that {' and '.join(self.unpublished_files)} is from a published release. So that any "
                "edit takes effect, only the box term is replaced, and the step is slower. If the detection loss and "
                "its assigner are not edited, set scope='criterion' to replace all of it."
            )
            return False
        # On Apple's GPUs torch keeps a graph for each tensor shape, and our assigner makes new shapes at every step.
        return self.stock.device.type != "mps"

    def _check_box_term(self) -> None:
        self.box_term_fits, cause = self._probed(verify.box_term_agrees, self.live.settings.backend)
        if self.box_term_fits:
            return
        if self.replaced_code:
            raise two_box_losses("; ".join(self.replaced_code))
        raise misfit(f"its box loss is not the CIoU and DFL that ours replaces ({cause})")

    def _tell(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            LOGGER.warning(f"smoothciou: {message}")

    def is_fused(self, dtype: torch.dtype | None = None) -> bool:
        if self.last_fused and dtype in self.compared_dtypes and self.last_fused.is_current():
            return True
        self.last_fused = None
        code = [id(function) for _, _, function in edits.detection_code(self.stock)]
        if code != self.code:
            self._read_source()
            self.code = code
        changes = self.edits()
        if not changes and self._wants_fusion():
            if self.small_box_rule is None and self.mismatch is None:
                self._find_small_box_rule("reference" if self._uses_triton() else self.live.settings.backend)
            if dtype is not None and dtype not in self.compared_dtypes and self.small_box_rule is not None:
                self._compare_kernels(dtype)
            if self.small_box_rule is not None:
                self.last_fused = edits.Snapshot(self.stock)
                return True
        if not self.box_term_fits:
            self._check_box_term()
        if changes:
            self._tell(f"{'; '.join(changes)}. That is used, in Ultralytics' own criterion, whose step is slower.")
        elif self.mismatch:
            self._tell(f"{self.mismatch} The loss is the one asked for, in Ultralytics' own slower criterion.")
        return False

    def __call__(self, method: str, outputs: Any, batch: dict[str, Any]) -> Any:
        with self.live.step(outputs, batch):
            if self.is_fused(dtype_of(outputs)):
                terms, rule = self.live.terms(self.box_term.running_mean), str(self.small_box_rule)
                return Fusion(self.stock, self.strides, rule, terms, self.live.settings.backend)(outputs, batch)
            self.live.calls += self.stock.bbox_loss is not self.box_term  # the user's choice, not a missed call
            result = getattr(type(self.stock), method)(self.stock, outputs, batch)
            if self.stock.bce is self.class_term and not self.class_term.was_called:
                raise UnsupportedError(
                    f"class_loss={self.live.settings.class_loss!r} takes the place of the criterion's bce, which this "
                    "criterion does not call. Leave class_loss out to keep the criterion's own class loss."
                )
            return result


def _box_loss_name(stock: Any) -> str:
    return edits.name_of(getattr(stock, "bbox_loss", stock))


class BranchView:
    """What a user and Ultralytics see of a branch: the attributes of its stock criterion, and our call."""

    _branch: Branch

    def __init__(self, branch: Branch) -> None:
        vars(self)["_branch"] = branch

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        return self._branch("__call__", outputs, batch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_branch":  # copy and pickle ask before there is one
            raise AttributeError(name)
        if name == "running_mean":
            return self._branch.box_term.running_mean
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
    LOGGER.warning(f"smoothciou: criterion.{name} is new, and no setting of ours or of Ultralytics' criterion.")
