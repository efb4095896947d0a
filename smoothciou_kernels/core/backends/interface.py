"""What every backend takes and gives, and the part of a launch that they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..options import Options, Scalar


class Inputs(NamedTuple):
    """Checked arguments: floating-point boxes of one shape, and a weight and a mask with one value a row."""

    pred: Tensor
    target: Tensor
    weight: Tensor | None
    mask: Tensor | None
    lambda_dist: Scalar
    eps_shape: Scalar
    avg_factor: Scalar | None

    def detached(self) -> "Inputs":
        values: list[Any] = [value.detach() if isinstance(value, Tensor) else value for value in self]
        return Inputs(*values)


# Whether to compute (the loss, the gradient of pred, the gradient of target).
Wanted = tuple[bool, ...]
LOSS = (True, False, False)
LOSS_AND_GRAD = (True, True, False)
# (loss, count, gradient of pred, gradient of target). `count`, the number of unmasked rows, comes with a
# masked mean that is computed alone, and spares its backward a launch.
Outputs = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# A tensor, and the elements between its rows and between its columns.
Strided = tuple[Tensor, int, int]


class UnusableError(RuntimeError):
    """What was asked for cannot run here. The message gives the cause and the cure."""


class Kernel:
    """A backend on one device."""

    name: str
    detail: str
    # `run` for packed.py's call, with less Python. It gives the loss and the gradient of pred.
    run_packed: Callable[..., tuple[Tensor, Tensor]] | None = None

    def run(self, options: Options, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        """Computes what is wanted, outside autograd. Gradients are multiplied by `upstream`."""
        raise NotImplementedError


def compute_dtype(pred: Tensor, target: Tensor) -> torch.dtype:
    return torch.float64 if pred.dtype is torch.float64 or target.dtype is torch.float64 else torch.float32


def allocate(options: Options, inputs: Sequence[Any], wanted: Wanted) -> Outputs:
    pred, target, _, mask, _, _, avg_factor = inputs
    want_loss, want_pred, want_target = wanted
    loss = count = None
    if want_loss:
        dtype = compute_dtype(pred, target)
        loss = pred.new_empty(pred.shape[:-1] if options.reduction == "none" else (), dtype=dtype)
        if mask is not None and avg_factor is None and options.reduction == "mean" and wanted == LOSS:
            count = torch.empty_like(loss)
    grad_pred = torch.empty_like(pred, memory_format=torch.contiguous_format) if want_pred else None
    grad_target = torch.empty_like(target, memory_format=torch.contiguous_format) if want_target else None
    return loss, count, grad_pred, grad_target


def divisor_of(options: Options, rows: int, mask: Tensor | None, avg_factor: Scalar | None, wanted: Wanted) -> Scalar:
    if avg_factor is not None:
        return avg_factor
    if options.reduction != "mean":
        return 1.0
    if mask is None or wanted == LOSS:  # with a mask, the kernel then counts for itself
        return float(rows)
    return torch.count_nonzero(mask)


def as_rows(tensor: Tensor, rows: int, columns: int) -> Strided:
    """The tensor as evenly spaced rows, copied only if it has none. Keep the result alive until the launch."""
    if tensor.numel() != rows * columns:  # as after assigning to `.data` between forward and backward
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} does not hold the loss's {rows} rows")
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor, columns, 1
    tensor = tensor.resolve_neg().reshape(rows, columns)
    row_stride, column_stride = tensor.stride()
    return tensor, row_stride, column_stride
