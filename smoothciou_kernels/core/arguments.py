"""Checks a call's tensors and settles their shapes, so that no kernel has to."""

import torch
from torch import Tensor

from .backends.interface import Inputs, compute_dtype
from .options import MAX_SETTING, Options, Scalar, checked_number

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


def _boxes(pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    for name, boxes in (("pred", pred), ("target", target)):
        _check_real(name, boxes)
        if boxes.dim() == 0 or boxes.shape[-1] != 4:
            raise ValueError(f"{name} must have shape (..., 4), not {tuple(boxes.shape)}")
    _check_device("target", target, pred)
    dtype = compute_dtype(pred, target)
    pred, target = (boxes if boxes.is_floating_point() else boxes.to(dtype) for boxes in (pred, target))
    if pred.shape == target.shape:
        return pred, target
    if any(a != b and a != 1 and b != 1 for a, b in zip(pred.shape[::-1], target.shape[::-1], strict=False)):
        raise ValueError(
            f"pred {tuple(pred.shape)} and target {tuple(target.shape)} must have equal or broadcastable shapes"
        )
    shape = torch.broadcast_shapes(pred.shape, target.shape)
    # Widened first, so that a broadcast gradient is summed before it is rounded.
    pred, target = (boxes if boxes.shape == shape else boxes.to(dtype).expand(shape) for boxes in (pred, target))
    return pred, target


def _weight(weight: Tensor, pred: Tensor) -> Tensor:
    if not (type(weight) is Tensor and weight.dtype in FACTORS and _is_dense(weight)):
        _check_real("weight", weight, torch.bool)
        weight = weight if weight.dtype in FACTORS else weight.int()
    _check_device("weight", weight, pred)
    rows = pred.shape[:-1]
    if weight.shape != (rows if weight.dim() < pred.dim() else (*rows, 1)):
        raise ValueError(
            f"weight must have one value a row, shape {tuple(rows)} or {(*rows, 1)}, not {tuple(weight.shape)}"
        )
    return weight


def _check_mask(mask: Tensor, pred: Tensor) -> None:
    _check_tensor("mask", mask, (torch.bool,), "dtype bool")
    _check_device("mask", mask, pred)
    if mask.shape != pred.shape[:-1]:
        raise ValueError(f"mask must have one value a row, shape {tuple(pred.shape[:-1])}, not {tuple(mask.shape)}")


def checked_scalar(name: str, value: Scalar, pred: Tensor | None = None) -> Scalar:
    if not isinstance(value, Tensor):
        return checked_number(name, value)
    _check_real(name, value)
    if value.dim() != 0:
        raise ValueError(f"{name} must be a number or a 0-d tensor, not of shape {tuple(value.shape)}")
    if pred is not None and not value.is_cpu:
        _check_device(name, value, pred)
    return value if value.dtype in FACTORS else value.int()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _are_ready(pred: Tensor, target: Tensor) -> bool:
    """Whether `_boxes` would change nothing: the usual case, told quickly."""
    if not (isinstance(pred, Tensor) and isinstance(target, Tensor) and _is_dense(pred) and _is_dense(target)):
        return False
    shape = pred.shape
    return (
        shape == target.shape
        and len(shape) > 0
        and shape[-1] == 4
        and pred.dtype in FLOATS
        and target.dtype in FLOATS
        and pred.device == target.device
    )


def settle(
    options: Options,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    lambda_dist: Scalar,
    eps_shape: Scalar,
    avg_factor: Scalar | None,
) -> Inputs:
    if not _are_ready(pred, target):
        pred, target = _boxes(pred, target)
    if weight is not None:
        weight = _weight(weight, pred)
    if mask is not None:
        _check_mask(mask, pred)
    if type(lambda_dist) is not float or not 0.0 <= lambda_dist <= MAX_SETTING:
        lambda_dist = checked_scalar("lambda_dist", lambda_dist, pred)
    if type(eps_shape) is not float or not 0.0 <= eps_shape <= MAX_SETTING:
        eps_shape = checked_scalar("eps_shape", eps_shape, pred)
    if avg_factor is not None:
        if options.reduction != "mean":
            raise ValueError(f"avg_factor needs reduction='mean', not {options.reduction!r}")
        avg_factor = checked_scalar("avg_factor", avg_factor, pred)
    return Inputs(pred, target, weight, mask, lambda_dist, eps_shape, avg_factor)
