"""Where a tensor's rows lie, for kernels that are given bare addresses. Strides count elements."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Beyond any offset into a storage, so an address above this cannot be one that counts from null.
SURELY_ALLOCATED = 1 << 40


class Layout(NamedTuple):
    """Rows that are not evenly spaced, as broadcast ones, lie in an (outer, middle, inner) array. Else `inner` is 0."""

    pred: tuple[int, int, int, int]  # between rows, columns, middle places and outer places
    target: tuple[int, int, int, int]
    inner: int = 0
    middle: int = 0


def packed_layout(numbers_in_box: int) -> Layout:
    return Layout((numbers_in_box, 1, 0, 0), (numbers_in_box, 1, 0, 0))


def is_readable(tensor: Tensor) -> bool:
    """Whether its memory holds its values, in order. torch may negate a tensor with a flag, which no kernel sees."""
    return tensor.is_contiguous() and not tensor.is_neg()


def readable(tensor: Tensor | None, any_strides: bool = False) -> Any:
    """The tensor as a kernel needs it, copied only if it must be. Keep the result alive until the launch."""
    if tensor is None or is_readable(tensor):
        return tensor
    _check_allocated(tensor)
    return tensor.resolve_neg() if any_strides else tensor.resolve_neg().contiguous()


def address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if address < SURELY_ALLOCATED:
        _check_allocated(tensor)
    return address


def _check_allocated(tensor: Tensor) -> None:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("a tensor given to the loss has no memory: was its storage freed?")


def _wrong_size(tensor: Tensor, rows: int) -> ValueError:
    """As after assigning to `.data` between forward and backward."""
    return ValueError(f"a tensor of shape {tuple(tensor.shape)} was changed after forward, where it had {rows} rows")


def lay_out(pred: Tensor, target: Tensor, size: int, packed: Layout) -> tuple[Tensor, Tensor, Layout]:
    """Boxes of `size` elements, copied only if no Layout describes them. Keep the results alive until the launch."""
    if target.numel() != size:
        raise _wrong_size(target, size // packed.pred[0])
    if is_readable(pred) and is_readable(target):
        return pred, target, packed
    if pred.shape != target.shape or pred.shape[-1] != packed.pred[0]:
        raise _wrong_size(target, size // packed.pred[0])
    pred, target = readable(pred, any_strides=True), readable(target, any_strides=True)
    levels: list[tuple[int, int, int]] = []  # from the innermost: a length, and both strides
    for length, step, target_step in reversed(list(zip(pred.shape[:-1], pred.stride(), target.stride(), strict=False))):
        inside, inside_step, inside_target_step = levels[-1] if levels else (0, 0, 0)
        if levels and (step, target_step) == (inside * inside_step, inside * inside_target_step):
            levels[-1] = (inside * length, inside_step, inside_target_step)
        elif length != 1:
            levels.append((length, step, target_step))
    if len(levels) > 3:
        return pred.contiguous(), target.contiguous(), packed
    inner, middle, outer = (*levels, (1, 0, 0), (1, 0, 0), (1, 0, 0))[:3]
    ours, theirs = ((inner[at], boxes.stride(-1), middle[at], outer[at]) for at, boxes in ((1, pred), (2, target)))
    return pred, target, Layout(ours, theirs, inner[0], middle[0]) if len(levels) > 1 else Layout(ours, theirs)


def empty_gradient(boxes: Tensor, rows: int, numbers: int, dtype: torch.dtype, empty: Callable[..., Tensor]) -> Tensor:
    """Contiguous. `empty` is the device's quick way to allocate."""
    return empty((rows, numbers), (numbers, 1), dtype) if boxes.ndim == 2 else boxes.new_empty(boxes.shape, dtype=dtype)


def as_column(tensor: Tensor, rows: int) -> tuple[Tensor, int]:
    """One value a row and their stride, copied only if they are not evenly spaced. Keep it alive until the launch."""
    if tensor.numel() != rows:
        raise _wrong_size(tensor, rows)
    if is_readable(tensor):
        return tensor, 1
    tensor = readable(tensor, any_strides=True).reshape(rows)
    return tensor, tensor.stride(0)
