"""A loss of ours in the place of a model's own: held against it first, and saved with the weights."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.box_term import BoxTerm
from ..core.kind_check import check_kind
from ..core.options import BACKENDS, check_choice
from .attach import Attachment
from .verify import Trial, mismatch, results_of

RUNNING_MEAN = "smoothciou_running_mean"


def known_name(model: object, package: str, names: Collection[str]) -> str:
    """The first of the model's classes that is one of `package`'s `names`."""
    for base in type(model).__mro__:
        if base.__name__ in names and base.__module__.startswith(f"{package}."):
            return base.__name__
    raise TypeError(
        f"cannot patch {type(model).__name__}: this takes {package}'s {', '.join(names)}. "
        "If it wraps one of those, patch that one."
    )


class Patch(ABC):
    """Called as the model calls its own loss."""

    term: BoxTerm
    backend: str
    is_own: bool  # the user chose no kind, so the model's own numbers are kept

    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        self.model, self.stock = model, stock
        self.attachment = Attachment(self, stock)
        self._mismatches: dict[tuple[Any, ...], str | None] = {}

    @classmethod
    def apply(
        cls, model: nn.Module, attribute: str, term: BoxTerm, backend: str, *, is_own: bool, mean: float | None = None
    ) -> None:
        """Patching again changes the term, and follows replaced parts. A refusal leaves the model as it was.

        `mean` is a running mean that was saved with the model.
        """
        check_choice("backend", backend, BACKENDS)
        check_kind(term)
        current = getattr(model, attribute)
        is_new = not isinstance(current, Attachment)
        patch = cls(model, current) if is_new else current.ours
        patch.check_at_start(None if is_own else term.kind.name)
        if not is_new and patch.term.running_mean is not None:
            mean = patch.term.running_mean
        # The mean is no buffer: that would enter the state dict, and model.half() would round it.
        patch.term, patch.backend, patch.is_own = term.with_own_mean(mean), backend, is_own
        patch.attachment.warning_when_pickled = (
            None if is_own else f"A pickled model has its stock loss, not {term.kind.name}: patch it after loading."
        )
        if is_new:
            setattr(model, attribute, patch.attachment)
            patch.attach()
        patch.watch_input()

    @property
    def chosen_kind(self) -> str | None:
        return None if self.is_own else self.term.kind.name

    def row_losses(self, pred: Tensor, target: Tensor, box_format: str, input_size: Sequence[int] | None) -> Tensor:
        """Call it once a step, since it moves the running mean."""
        if not (self.term.kind.built_in or pred.numel()):  # a user's function may take the maximum of its rows
            return pred.float().sum(-1)
        if self.term.needs_image_size and input_size is None:
            raise RuntimeError(
                f"{self.term.kind.name} needs the input's size, which the patch has not seen. If you replaced a part "
                "of the model, patch it again. If that does not help, give patch an image_diagonal."
            )
        # torchvision gives losses only in training mode, so validation there shows as no_grad().
        moves = self.model.training and torch.is_grad_enabled()
        term = self.term.for_batch(pred, target, box_format, self.backend, moves=moves)
        return term.on_image(math.hypot(*input_size or ()))(pred, target, box_format, "none", self.backend)

    @abstractmethod
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    @abstractmethod
    def check_at_start(self, chosen_kind: str | None) -> None: ...

    @abstractmethod
    def watch_input(self) -> None:
        """Starts to note the size of the images, unless the part that sees them is watched already."""

    def attach(self) -> None:
        self.model.register_state_dict_post_hook(Attachment(self._save))
        self.model.register_load_state_dict_pre_hook(Attachment(self._load))

    def fits(
        self, chosen_kind: str | None, case: tuple[Any, ...], ours: Trial, stock: Trial, device: torch.device
    ) -> bool:
        """Whether ours can stand in for the model's loss. The two are compared once for each `case`."""
        is_new = case not in self._mismatches
        if is_new:
            with device:
                try:
                    expected = results_of(stock, device)
                except Exception as error:  # it may be a user's, or a later release's, with other arguments
                    self._mismatches[case] = f"it raised {error!r}"
                else:
                    self._mismatches[case] = mismatch(results_of(ours, device), expected)
        if (found := self._mismatches[case]) is None:
            return True
        problem = (
            f"The loss of this {type(self.model).__name__} is not the one that smoothciou_kernels reproduces "
            f"({found}): it has been modified, or this release computes another."
        )
        if chosen_kind:
            raise RuntimeError(f"{problem} So it cannot train with {chosen_kind}.")
        if is_new:
            warnings.warn(f"{problem} The model keeps its own.", stacklevel=2)
        return False

    # A key of ours would make a stock model refuse the state dict. Its metadata is saved too, and is never checked.
    def _save(self, _model: nn.Module, _weights: Any, _prefix: str, metadata: dict[str, Any]) -> None:
        if self.term.running_mean is not None:
            metadata[RUNNING_MEAN] = self.term.running_mean.clone()

    def _load(self, _model: nn.Module, weights: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        stored = weights.pop(prefix + RUNNING_MEAN, metadata.get(RUNNING_MEAN))
        if self.term.running_mean is None:
            return
        if stored is None:
            warnings.warn(f"These weights hold no running mean for {self.term.kind.name} to go on from.", stacklevel=2)
        else:
            self.term = self.term.with_mean(stored.to(torch.float32, copy=True))
