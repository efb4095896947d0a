"""Attaches our loss to one model, in such a way that the model's checkpoints still open without this package."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_choice
from ..core.box_term import BoxTerm
from ..core.kind_check import check_kind
from ..core.options import BACKENDS
from .scanner import Scan
from .verify import Trial, compare

RUNNING_MEAN = "smoothciou_running_mean"
# A hook that does nothing. A function of ours would need this package to unpickle.
_EMPTY_HOOK = nullcontext().__exit__


@contextmanager
def replaced(names: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Gives these names other values for a while. `names` is `os.environ`, or the `vars()` of an object."""
    earlier = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        names.update(earlier)
        for name in values.keys() - earlier.keys():
            names.pop(name, None)


class Attachment:
    """A method or hook that calls `ours`. A deep copy of the model keeps it, and a pickle holds `stock` instead."""

    def __init__(self, ours: Callable[..., Any], stock: Callable[..., Any] = _EMPTY_HOOK) -> None:
        self.ours, self.stock = ours, stock
        self.warning_when_pickled: str | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.ours(*arguments, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        twin = memo[id(self)] = Attachment(_EMPTY_HOOK)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if self.warning_when_pickled:
            warnings.warn(self.warning_when_pickled, stacklevel=2)
        return partial, (self.stock,)


class Patch(ABC):
    """Replaces the method that computes a model's loss. A subclass's `__call__` takes that method's arguments."""

    term: BoxTerm
    backend: str
    chosen: str | None  # names the loss that the user chose; None keeps the model's own loss and numbers
    progress = 0.0  # of training, from 0 to 1, for scheduled settings

    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        self.model, self.stock = model, stock
        self.attachment = Attachment(self, stock)
        self._mismatches: dict[tuple[Any, ...], str | None] = {}
        self._scans: dict[Hashable, Scan | None] = {}
        self._warned: set[str] = set()

    @classmethod
    def apply(
        cls,
        model: nn.Module,
        method: str,
        term: BoxTerm,
        backend: str,
        chosen: str | None,
        saved_mean: Any = None,
        **checks: Any,
    ) -> Any:
        """Patches the model, or updates the patch that it has, and returns the patch. An error changes nothing."""
        check_choice("backend", backend, BACKENDS)
        check_kind(term)
        current = getattr(model, method)
        is_new = not isinstance(current, Attachment)
        patch = cls(model, current) if is_new else current.ours
        patch.verify_loss(chosen, **checks)
        if not is_new and patch.term.running_mean is not None:
            saved_mean = patch.term.running_mean
        # The mean is not a buffer: a buffer would enter the state dict, and model.half() would round it.
        patch.term, patch.backend, patch.chosen = term.with_own_mean(saved_mean), backend, chosen
        warning = f"A pickled model has its stock loss, not {chosen}. Patch it again after loading."
        patch.attachment.warning_when_pickled = warning if chosen else None
        if is_new:
            setattr(model, method, patch.attachment)
            patch.attach()
        patch.watch_input()
        return patch

    @abstractmethod
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    @abstractmethod
    def verify_loss(self, chosen: str | None) -> object: ...

    @abstractmethod
    def watch_input(self) -> None:
        """Starts to record the size of the images, unless that is being done already."""

    def attach(self) -> None:
        self.model.register_state_dict_post_hook(Attachment(self._save))
        self.model.register_load_state_dict_pre_hook(Attachment(self._load))

    def edits(self, part: Hashable, scan: Callable[[], Scan]) -> list[str]:
        """The edits of one part of the library's loss. It is scanned again, and compared again, after any change."""
        if not ((last := self._scans.get(part)) and last.is_current()):
            if part in self._scans:
                self._mismatches.clear()
            self._scans[part] = last = scan()
        return last.edits

    def mismatch(self, case: tuple[Any, ...], ours: Trial, stock: Trial, device: Any = "cpu") -> str | None:
        """How our loss differs from the model's, if it does. The two are compared once for each `case`."""
        if case not in self._mismatches:
            self._mismatches[case] = compare(ours, stock, torch.device(device))
        return self._mismatches[case]

    def verify(
        self,
        chosen: str | None,
        case: tuple[Any, ...],
        ours: Trial,
        stock: Trial,
        device: Any = "cpu",
        edits: Sequence[str] = (),
    ) -> bool:
        """Whether there is neither an edit nor a mismatch. If not, this warns, or raises if a loss was `chosen`."""
        if not (found := "; ".join(edits) or self.mismatch(case, ours, stock, device)):
            return True
        problem = (
            f"The loss of this {type(self.model).__name__} differs from smoothciou_kernels' version of it ({found}). "
            "Either it was modified, or this release of its library is not supported."
        )
        if chosen:
            raise RuntimeError(f"{problem} So the model cannot train with {chosen}.")
        if found not in self._warned:
            warnings.warn(f"{problem} The model keeps its own loss.", stacklevel=2)
            self._warned.add(found)
        return False

    def box_losses(self, pred: Tensor, target: Tensor, box_format: str, input_size: Sequence[int] | None) -> Tensor:
        """The loss of each pair of boxes, in pixels. Call it once in a step, since it updates the running mean."""
        if not (self.term.kind.built_in or pred.numel()):  # a user's function may take the maximum of its rows
            return pred.float().sum(-1)
        # torchvision returns losses only in training mode, so its users validate under no_grad().
        moves = self.model.training and torch.is_grad_enabled()
        term = self.term.for_batch(pred, target, box_format, self.backend, moves=moves)
        return self.for_step(term, input_size)(pred, target, box_format, "none", self.backend)

    def for_step(self, term: BoxTerm, input_size: Sequence[int] | None) -> BoxTerm:
        """Fills in the scheduled settings, and the size of the images."""
        if term.needs_image_size and input_size is None:
            raise RuntimeError(
                f"{term.kind.name} needs the size of the input images, and the patch could not see it. If you "
                "replaced a part of the model, call patch again. Otherwise pass image_diagonal to patch."
            )
        return term.at(self.progress).on_image(math.hypot(*input_size or ()))

    # A stock model would refuse a state dict with a key of ours. The metadata is saved too, and is never checked.
    def _save(self, _model: nn.Module, _weights: Any, _prefix: str, metadata: dict[str, Any]) -> None:
        if self.term.running_mean is not None:
            metadata[RUNNING_MEAN] = self.term.running_mean.clone()

    def _load(self, _model: nn.Module, weights: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        stored = weights.pop(prefix + RUNNING_MEAN, metadata.get(RUNNING_MEAN))
        if stored is not None:
            self.term = self.term.with_mean(stored.to(torch.float32, copy=True))
        elif self.term.running_mean is not None:
            warnings.warn("These weights have no running mean, so the current one is kept.", stacklevel=2)
