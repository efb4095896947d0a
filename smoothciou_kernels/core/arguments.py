"""Checks a call's tensors, and gives them the shapes and dtypes that the kernels expect."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..kinds.definition import check_ranges, checked_scalar
from ..kinds.pair import AT_LEAST_0, Scalar
from .backends.interface import Inputs, Kernel, compute_dtype
from .options import GEOMETRIES, Options

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# What the kernels read as a weight or a setting. Other integers are converted first.
FACTORS = (*FLOATS, torch.int64, torch.int32, torch.bool)


def _check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], wanted: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not _is_dense(value):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have {wanted}, not {value.dtype}")


def _check_real(name: str, value: object, *also: torch.dtype) -> None:
    _check_tensor(name, value, (*FLOATS, *INTEGERS, *also), "dtype float16, bfloat16, float32, float64 or an integer")


def _check_device(name: str, value: Tensor, pred: Tensor) -> None:
    if value.device != pred.device:
        raise ValueError(f"{name} is on {value.device} and pred on {pred.device}: move them to one device")


def made_exact(boxes: Any, can_read: bool) -> Any:
    """Integers as floats. float32 would round those beyond 2 ** 24, but Apple's GPUs have nothing wider."""
    if not (isinstance(boxes, Tensor) and boxes.dtype in INTEGERS and _is_dense(boxes)):
        return boxes
    is_small = boxes.element_size() < 4 or (can_read and boxes.is_cpu and boxes.clamp(-(2**24), 2**24).equal(boxes))
    return boxes.float() if is_small or boxes.is_mps else boxes.double()


def _boxes(pred: Tensor, target: Tensor, box_format: str) -> tuple[Tensor, Tensor]:
    numbers = GEOMETRIES[box_format].numbers
    for name, boxes in (("pred", pred), ("target", target)):
        _check_real(name, boxes)
        if boxes.dim() == 0 or boxes.shape[-1] != numbers:
            raise ValueError(f"{name} must have shape (..., {numbers}), not {tuple(boxes.shape)}, in {box_format!r}")
    _check_device("target", target, pred)
    if pred.shape == target.shape:
        return pred, target
    lengths = list(zip_longest(pred.shape[::-1], target.shape[::-1], fillvalue=1))[::-1]
    if any(a != b and a != 1 and b != 1 for a, b in lengths):
        raise ValueError(
            f"pred {tuple(pred.shape)} and target {tuple(target.shape)} must have equal or broadcastable shapes"
        )
    shape, dtype = tuple([b if a == 1 else a for a, b in lengths]), compute_dtype(pred, target)
    # Converted first, so that a broadcast gradient is summed before it is rounded.
    pred, target = (boxes if boxes.shape == shape else boxes.to(dtype).expand(shape) for boxes in (pred, target))
    return pred, target


def _weight(weight: Tensor, pred: Tensor) -> Tensor:
    _check_real("weight", weight, torch.bool)
    _check_device("weight", weight, pred)
    rows = pred.shape[:-1]
    if weight.shape != (rows if weight.dim() < pred.dim() else (*rows, 1)):
        raise ValueError(
            f"weight must have one value a row, shape {tuple(rows)} or {(*rows, 1)}, not {tuple(weight.shape)}"
        )
    return weight if weight.dtype in FACTORS else weight.int()


def _check_mask(mask: Tensor, pred: Tensor) -> None:
    _check_tensor("mask", mask, (torch.bool,), "dtype bool")
    _check_device("mask", mask, pred)
    if mask.shape != pred.shape[:-1]:
        raise ValueError(f"mask must have one value a row, shape {tuple(pred.shape[:-1])}, not {tuple(mask.shape)}")


def placed_scalar(name: str, value: Scalar, pred: Tensor) -> Scalar:
    """A number, or a 0-d tensor that a kernel can read."""
    value = checked_scalar(name, value)
    if not isinstance(value, Tensor):
        return value
    _check_real(name, value)
    if not value.is_cpu:
        _check_device(name, value, pred)
    return value if value.dtype in FACTORS else value.int()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def normalize(
    options: Options,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    settings: Sequence[Scalar],
    avg_factor: Scalar | None,
) -> Inputs:
    pred, target = _boxes(pred, target, options.box_format)
    if weight is not None:
        weight = _weight(weight, pred)
    if mask is not None:
        _check_mask(mask, pred)
    placed = [placed_scalar(name, value, pred) for name, value in options.formula.named(settings).items()]
    if avg_factor is not None:
        if options.reduction != "mean":
            raise ValueError(f"avg_factor needs reduction='mean', not {options.reduction!r}")
        avg_factor = placed_scalar("avg_factor", avg_factor, pred)
        check_ranges({"avg_factor": AT_LEAST_0}, {"avg_factor": avg_factor})
    return Inputs(pred, target, weight, mask, tuple(placed), avg_factor)


def read_scalars(options: Options, inputs: Inputs, kernel: Kernel) -> Inputs:
    """Turns the 0-d tensors that are free to read into checked numbers. The others give NaN if out of range."""
    ranges = options.formula.kind.ranges | {"avg_factor": AT_LEAST_0}
    values: dict[str, Any] = options.formula.named(inputs.settings) | {"avg_factor": inputs.avg_factor}
    for name, value in values.items():
        if isinstance(value, Tensor) and value.is_cpu and not kernel.holds(value):
            values[name] = float(value.tolist())  # type: ignore[arg-type]
    # A NaN, as in a step that diverged, is no mistake in the call, and makes the loss NaN.
    check_ranges(ranges, {name: value for name, value in values.items() if type(value) is float and value == value})
    avg_factor = values.pop("avg_factor")
    return inputs._replace(settings=tuple(values.values()), avg_factor=avg_factor)
