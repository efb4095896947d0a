"""What every backend takes and gives."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, float64

from ...kinds.pair import Scalar
from ..options import GEOMETRIES, Options


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class Inputs(NamedTuple):
    """Checked arguments: floating-point boxes of one shape, and a weight and a mask with one value a row."""

    pred: Tensor
    target: Tensor
    weight: Tensor | None
    mask: Tensor | None
    settings: tuple[Scalar, ...]  # the kind's numbers
    avg_factor: Scalar | None

    def tensors(self) -> list[Tensor]:
        *rows, settings, avg_factor = self
        return [value for value in (*rows, *settings, avg_factor) if isinstance(value, Tensor)]

    def learns_more_than_boxes(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors()[2:])

    def detached(self) -> "Inputs":
        values: list[Any] = [self.pred, self.target, self.weight, self.mask, self.avg_factor, *self.settings]
        pred, target, weight, mask, avg_factor, *settings = [_detached(value) for value in values]
        return Inputs(pred, target, weight, mask, tuple(settings), avg_factor)


class Wanted(NamedTuple):
    loss: bool
    pred: bool  # its gradient
    target: bool
    wide: bool = False  # pred's gradient in the loss's dtype, to be rounded later


LOSS = Wanted(True, False, False)
LOSS_AND_GRAD = Wanted(True, True, False)
LOSS_AND_WIDE_GRAD = Wanted(True, True, False, wide=True)
GRADIENTS = {(pred, target): Wanted(False, pred, target) for pred in (False, True) for target in (False, True)}
# The loss, the count of `counts_rows`, and the gradients of pred and target. None where not wanted.
Outputs = Sequence[Any]
# The loss, that count, the tensors to save, and a function from those and the upstream gradient to pred's gradient.
Replayed = tuple[Tensor, Tensor | None, list[Any], Callable[..., Tensor | None]]
# A name for messages, such as "the focal loss", and then all that selects the code that will run.
Variant = tuple[Any, ...]


class UnusableError(RuntimeError):
    """What was asked for cannot run here. The message gives the cause, and what to do."""


class FailedError(UnusableError):
    """It is installed, and crashed or gave a wrong result."""


class Kernel:
    """A backend on one device."""

    name: str
    detail: str
    device: torch.device
    is_on_gpu = False
    is_verified = False  # whether it has been compared with the reference

    @cached_property
    def failures(self) -> dict[Variant, str | None]:
        """Why each variant that has been tried has failed, or None if it has passed."""
        return {}

    def holds(self, scalar: Tensor) -> bool:
        """Whether it reads this 0-d tensor itself, which the host could not do without waiting."""
        return self.is_on_gpu and scalar.device == self.device

    def prepare(self, options: Options, settings: Sequence[Scalar]) -> "Launch":
        """Raises UnusableError for a formula that it cannot run."""
        raise NotImplementedError


class Launch:
    """A kernel that is ready for one set of options."""

    keeps_gradient = False  # whether computing it in forward, and scaling it in backward, is the quicker way
    replay: Any = None  # a quicker forward for the usual training call, which gives `Replayed` or None

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.kernel, self.options = kernel, options
        self.reduces, self.averages = options.reduction in ("sum", "mean"), options.reduction == "mean"
        self.numbers_in_box, _, self.is_oriented = GEOMETRIES[options.box_format]

    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        """Computes what is wanted of these `Inputs`, outside autograd. Gradients are multiplied by `upstream`."""
        raise NotImplementedError

    def scaled(self, kept: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        """If it `keeps_gradient`: that gradient times `upstream`, for boxes of `dtype`. It may overwrite `kept`."""
        raise NotImplementedError

    def default_divisor(self, rows: int, mask: Tensor | None, wanted: Wanted) -> Scalar | None:
        """Without `avg_factor`. None if the kernel counts for itself."""
        if not self.averages:
            return 1.0
        if mask is None:
            return float(rows)
        return None if counts_rows(self.options, mask, None, wanted) else torch.count_nonzero(mask)


def compute_dtype(pred: Tensor, target: Tensor) -> torch.dtype:
    return float64 if pred.dtype is float64 or target.dtype is float64 else float32


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def counts_rows(options: Options, mask: Tensor | None, avg_factor: Scalar | None, wanted: Wanted) -> bool:
    """A masked mean that is computed alone also gives its number of rows, which spares its backward a launch."""
    return mask is not None and avg_factor is None and options.reduction == "mean" and wanted == LOSS
