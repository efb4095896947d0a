"""Gives our loss to one branch of a criterion. YOLOv10 and YOLO26 have two branches, and other models have one.

A branch is fused as a whole. If the user has edited it, Ultralytics' own code runs, with only our terms inside it.
"""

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
from ...core.roles import ASSIGN
from ..compat import box_kind, dtype_of, is_oriented
from ..errors import UnsupportedError, edited_box_loss_error, likely_cause, mismatch_error
from ..options import ASSIGNER_NUMBERS, LossSettings
from . import edits, source, task_edits, verify
from .live import LiveLoss
from .step import Fusion
from .tasks import segment as tasks
from .terms import BceModule, box_loss_module

# What a criterion raises when we call it, if its internals are not as we know them.
_MISMATCH_ERRORS = (AttributeError, TypeError, KeyError, IndexError, ValueError, RuntimeError)


class Branch:
    """Called like `stock`, a v8DetectionLoss. It checks `stock` again at every call, so that no edit is missed."""

    small_box_rule: str | None  # the one with which the fused criterion agrees with `stock`, once that is known
    mismatch: str | None  # why there is none

    @torch.inference_mode(False)
    def __init__(self, stock: Any, live: LiveLoss) -> None:
        box_loss = getattr(stock, "bbox_loss", stock)
        if not (edits.is_stock(box_loss) and edits.is_plain(box_loss)):
            raise edited_box_loss_error(f"The criterion's box loss is a modified one, {edits.name_of(box_loss)}")
        try:
            self.stock_box_loss, self.box_term = stock.bbox_loss, box_loss_module(live, stock)
            self.fixed = {name: getattr(stock, name) for name in edits.FIXED_ATTRIBUTES}
        except AttributeError as error:
            raise mismatch_error(f"its box loss cannot be replaced ({error})") from error
        if live.settings.class_loss != "bce" and not edits.is_plain_bce(stock.bce):
            name = live.settings.class_loss
            raise UnsupportedError(f"The criterion's bce has been modified, and class_loss={name!r} would replace it")
        self.stock, self.live, self.class_term = stock, live, BceModule(live)
        self.strides = tuple(int(stride) for stride in stock.stride.tolist())
        self.code: list[int] = []  # the ids of Ultralytics' functions when `_read_source` last ran
        self.compared_dtypes: set[torch.dtype] = set()
        self.warnings: set[str] = set()
        self.last_fused: edits.Snapshot | None = None
        stock.bbox_loss = self.box_term
        if live.settings.class_loss != "bce":
            stock.bce = self.class_term
        self.stock_numbers = {
            name: getattr(stock.assigner, name, None) for name in ("topk2", *ASSIGNER_NUMBERS.values())
        }
        self._follow_assigner_options(None)
        self.is_fused()

    def _follow_assigner_options(self, earlier: LossSettings | None) -> None:
        """A one-to-one branch keeps its top k, since it must end with one anchor for each object."""
        now, assigner, first = self.live.settings, self.stock.assigner, self.stock_numbers
        if now.match_with is not None:
            raise UnsupportedError("match_with is for RT-DETR. A YOLO model has an assigner: use assign_with.")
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
        now, stock, self.last_fused = self.live.settings, self.stock, None
        self._follow_assigner_options(earlier)
        if any(getattr(now, name) != getattr(earlier, name) for name in ("class_loss", "class_gamma", "class_alpha")):
            stock.bce = nn.BCEWithLogitsLoss(reduction="none") if now.class_loss == "bce" else self.class_term
        if now.kind != earlier.kind:
            stock.bbox_loss = self.box_term
        elif stock.bbox_loss is not self.box_term:
            self._warn_once("the kind's settings have an effect only if your bbox_loss calls the one that it replaced.")

    def edits(self) -> list[str]:
        """What a user has changed beyond the numbers that the fused criterion reads."""
        stock, found = self.stock, [*self.replaced_code, *edits.edits(self.stock, self.fixed)]
        if stock.bbox_loss is not self.box_term:
            found.append(f"bbox_loss is {edits.name_of(stock.bbox_loss)}, in place of our kind")
        elif not (edits.is_plain(self.box_term) and self._has_stock_dfl()):
            found.append("bbox_loss has the user's hooks or dfl_loss")
        if self.live.settings.class_loss == "bce":
            found += [] if edits.is_plain_bce(stock.bce) else ["bce is the user's"]
        elif stock.bce is not self.class_term or not edits.is_plain(self.class_term):
            found.append(f"bce is the user's, in place of class_loss={self.live.settings.class_loss!r}")
        return found

    def numbers(self) -> dict[str, Any]:
        return edits.numbers(self.stock)

    @property
    def running_mean(self) -> torch.Tensor:
        return self.box_term.running_mean

    def _has_stock_dfl(self) -> bool:
        dfl, bins = self.box_term.dfl_loss, self.fixed["reg_max"]
        return bins == 1 if dfl is None else edits.is_stock(dfl) and edits.is_plain(dfl) and dfl.reg_max == bins

    def _unedited(self) -> Any:
        twin = copy.copy(self.stock)
        vars(twin).update(self.fixed, bbox_loss=self.stock_box_loss, bce=nn.BCEWithLogitsLoss(reduction="none"))
        return twin

    def _compare(self, comparison: Callable[..., Any], backend: str, *more: Any) -> tuple[Any, str]:
        """Runs a function of `verify`. Returns its result, and the cause to report if that is a mismatch."""
        try:
            return comparison(self._unedited(), self.strides, backend, *more), "the results differ"
        except (UnusableError, torch.OutOfMemoryError):
            raise
        except _MISMATCH_ERRORS as error:
            return None, f"{type(error).__name__}: {error}"

    def _uses_triton(self) -> bool:
        return backends.choose(self.live.settings.backend, self.box_term.running_mean.device).name == "triton"

    def _compare_kernels(self, dtype: torch.dtype) -> None:
        """Compares the Triton criterion with stock. Each dtype has its own kernels, and is known only in a step."""
        device = self.box_term.running_mean.device
        if gpu.is_capturing(device):
            return
        if self._uses_triton():
            backend, rules = self.live.settings.backend, [self.small_box_rule]
            attempt("the criterion", lambda: self._find_small_box_rule(backend, dtype, rules), device)
        self.compared_dtypes.add(dtype)

    def _find_small_box_rule(self, backend: str, *more: Any) -> None:
        self.small_box_rule, cause = self._compare(verify.small_box_rule, backend, *more)
        if self.small_box_rule is None:
            self.mismatch = f"the fused criterion does not match the installed one ({cause}). {likely_cause()}"

    def _read_source(self) -> None:
        """Starts the checks again, because this is the first call or one of Ultralytics' functions was replaced."""
        self.replaced_code = source.replaced_code(self.stock)
        self.unpublished_files = source.unpublished_files(self._unedited())
        self.small_box_rule = self.mismatch = None
        self.compared_dtypes.clear()
        self.task_agrees: dict[torch.dtype | None, bool] = {}  # None stands for the PyTorch code
        if names := source.unpublished_box_code(self.stock_box_loss):
            source.refuse_edited_box_code(names, self.replaced_code, self.live.settings.scope)
        # If the box term's source is known, a fork's criterion is not run for a test: that could change its state.
        self.box_term_agrees = bool(self.unpublished_files) and not names

    def _wants_fusion(self) -> bool:
        scope = self.live.settings.scope
        if scope != "auto":
            return scope == "criterion"
        if self.unpublished_files:
            self._warn_once(
                f"{' and '.join(self.unpublished_files)} may have been edited. To keep any edit, only the box term is "
                "replaced, which is slower. If you have not edited the detection loss or its assigner, set "
                "scope='criterion' to replace the whole criterion."
            )
            return False
        # On Apple's GPUs torch keeps a graph for each tensor shape, and our assigner makes new shapes at every step.
        return self.stock.device.type != "mps"

    def _can_fuse_task(self, dtype: torch.dtype | None) -> bool:
        """Whether the mask or keypoint losses are ours too. If not, Ultralytics' own run on our assignment."""
        backend, device = self.live.settings.backend, self.box_term.running_mean.device
        if self.unpublished_files or not tasks.is_faster(self.stock, backend, device):
            return False
        slower = "Ultralytics' own slower mask or keypoint loss is used."
        if found := list(task_edits.task_edits(self.stock)):
            self._warn_once(f"{'; '.join(found)}. To keep that, {slower}")
            return False

        def compare(key: torch.dtype | None, backend: str) -> None:
            agrees, cause = self._compare(verify.task_agrees, backend, self.small_box_rule, key or torch.float32)
            self.task_agrees[key] = bool(agrees)
            if not agrees:
                self._warn_once(f"this release computes masks or keypoints in another way ({cause}), so {slower}")

        if None not in self.task_agrees:
            compare(None, "reference" if self._uses_triton() else backend)
        needs_kernels = self.task_agrees[None] and dtype in self.compared_dtypes and self._uses_triton()
        if needs_kernels and dtype not in self.task_agrees and not gpu.is_capturing(device):
            attempt("the criterion", lambda: compare(dtype, backend), device)
        return all(self.task_agrees.values()) and tasks.is_faster(self.stock, backend, device)  # a kernel can fail

    def _check_box_term(self) -> None:
        self.box_term_agrees, cause = self._compare(verify.box_term_agrees, self.live.settings.backend)
        if self.box_term_agrees:
            return
        if self.replaced_code:
            raise edited_box_loss_error("; ".join(self.replaced_code))
        own = "ProbIoU" if is_oriented(self.stock) else "CIoU"
        raise mismatch_error(f"its box loss is not the {own} and DFL that ours replaces ({cause})")

    def _warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            LOGGER.warning(f"smoothciou: {message}")

    def is_fused(self, dtype: torch.dtype | None = None) -> bool:
        if self.last_fused and dtype in self.compared_dtypes and self.last_fused.is_current():
            return True
        self.last_fused = None
        code = [id(function) for _, _, function in edits.detection_code(self.stock)]
        code += [id(vars(owner)[name]) for owner, name in task_edits.task_code(self.stock)]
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
                self.fusion = tasks.TaskFusion if self._can_fuse_task(dtype) else Fusion
                task_parts = task_edits.task_modules(self.stock), task_edits.task_code(self.stock)
                self.last_fused = edits.Snapshot(self.stock, *task_parts)
                return True
        if self.live.settings.assign_with not in (None, box_kind(self.stock)):
            cause = "; ".join(changes) or self.mismatch or "only the box term is replaced: set scope='criterion'"
            raise UnsupportedError(f"assign_with needs our assigner, which cannot be used here ({cause})")
        if not self.box_term_agrees:
            self._check_box_term()
        if changes:
            self._warn_once(f"{'; '.join(changes)}. To keep that, Ultralytics' own slower criterion is used.")
        elif self.mismatch:
            self._warn_once(f"{self.mismatch} Your loss still runs, inside Ultralytics' own slower criterion.")
        return False

    def __call__(self, method: str, outputs: Any, batch: dict[str, Any]) -> Any:
        with self.live.step(outputs, batch):
            if self.is_fused(dtype_of(outputs)):
                terms, rule = self.live.terms(self.box_term.running_mean), str(self.small_box_rule)
                backend, ranking = self.live.settings.backend, self.live.rankings.get(ASSIGN)
                return self.fusion(self.stock, self.strides, rule, terms, backend, ranking)(outputs, batch)
            self.live.calls += self.stock.bbox_loss is not self.box_term  # the user's choice, not a missed call
            result = getattr(type(self.stock), method)(self.stock, outputs, batch)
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
