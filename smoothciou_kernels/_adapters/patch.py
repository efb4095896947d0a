"""A loss of ours in the place of a model's own: held against it first, and saved with the weights."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .attach import Attachment
from .chosen_loss import ChosenLoss

RUNNING_MEAN = "smoothciou_running_mean"
_TOLERANCE = 1e-4
# A loss on a made-up batch: its terms by name, and the predictions that they depend on.
Trial = Callable[[], tuple[Mapping[str, Tensor], Sequence[Tensor]]]


def known_name(model: object, package: str, names: Collection[str]) -> str:
    """The first of the model's classes that is one of `package`'s `names`."""
    for base in type(model).__mro__:
        if base.__name__ in names and base.__module__.startswith(f"{package}."):
            return base.__name__
    raise TypeError(
        f"cannot patch {type(model).__name__}: this takes {package}'s {', '.join(names)}. "
        "If it wraps one of those, patch that one."
    )


def _measure(trial: Trial) -> dict[str, Tensor]:
    terms, predictions = trial()
    grads = torch.autograd.grad(torch.stack(list(terms.values())).sum(), predictions, materialize_grads=True)
    return {**terms, **{f"gradient {number}": grad for number, grad in enumerate(grads)}}


def difference(ours: Trial, stock: Trial, device: torch.device) -> str | None:
    """How two losses differ, if they do."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), device:
        try:
            expected = _measure(stock)
        except Exception as error:  # it may be a user's, or a later release's, with other arguments
            return f"it raised {error!r}"
        found = _measure(ours)
    if found.keys() != expected.keys():
        return f"only one has {', '.join(sorted(found.keys() ^ expected.keys()))}"
    for name, values in expected.items():
        if not (found[name] - values).abs().max() <= _TOLERANCE * values.abs().max():
            return f"{name} differs"
    return None


class Patch(ABC):
    """Called as the model calls its own loss."""

    def __init__(self, model: Any, stock: Callable[..., Any], term: ChosenLoss) -> None:
        self.model, self.stock, self.term = model, stock, term
        self.attachment = Attachment(self, stock)
        self._differences: dict[tuple[Any, ...], str | None] = {}

    @classmethod
    def apply(cls, model: nn.Module, attribute: str, term: ChosenLoss) -> None:
        """Patching again changes the term, and follows replaced parts. A refusal leaves the model as it was."""
        current = getattr(model, attribute)
        is_new = not isinstance(current, Attachment)
        patch = cls(model, current, term) if is_new else current.ours
        patch.check_at_start(term)
        term.go_on_from(patch.term.running_mean)
        patch.term = term
        patch.attachment.warning_when_pickled = (
            None if term.is_own else f"A pickled model has its stock loss, not {term.name}: patch it after loading."
        )
        if is_new:
            setattr(model, attribute, patch.attachment)
            patch.attach()
        patch.watch_input()

    @abstractmethod
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    @abstractmethod
    def check_at_start(self, term: ChosenLoss) -> None: ...

    @abstractmethod
    def watch_input(self) -> None:
        """Starts to note the size of the images, unless the part that sees them is watched already."""

    def attach(self) -> None:
        self.model.register_state_dict_post_hook(Attachment(self._save))
        self.model.register_load_state_dict_pre_hook(Attachment(self._load))

    def fits(self, term: ChosenLoss, case: tuple[Any, ...], probe: Callable[[], str | None]) -> bool:
        """Whether ours can stand in for the model's loss. Each `case` is probed once."""
        is_new = case not in self._differences
        if is_new:
            self._differences[case] = probe()
        if (found := self._differences[case]) is None:
            return True
        problem = (
            f"The loss of this {type(self.model).__name__} is not the one that smoothciou_kernels reproduces "
            f"({found}): it has been modified, or this release computes another."
        )
        if not term.is_own:
            raise RuntimeError(f"{problem} So it cannot train with {term.name}.")
        if is_new:
            warnings.warn(f"{problem} The model keeps its own.", stacklevel=2)
        return False

    # A key of ours would make a stock model refuse the state dict. Its metadata is saved too, and is never checked.
    def _save(self, _model: nn.Module, _weights: Any, _prefix: str, metadata: dict[str, Any]) -> None:
        if self.term.running_mean is not None:
            metadata[RUNNING_MEAN] = self.term.running_mean

    def _load(self, _model: nn.Module, weights: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        stored = weights.pop(prefix + RUNNING_MEAN, metadata.get(RUNNING_MEAN))
        if self.term.running_mean is None:
            return
        if stored is None:
            warnings.warn(f"These weights hold no running mean for {self.term.name} to go on from.", stacklevel=2)
        else:
            self.term.running_mean = stored.to(torch.float32, copy=True)
