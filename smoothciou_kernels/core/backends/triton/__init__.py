"""The Triton backend: turns a call into launches."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...options import Options, Scalar
from .. import gpu
from ..interface import LOSS_AND_GRAD, Kernel, Outputs, UnusableError, Wanted, allocate, as_rows, divisor_of
from .kernel import box_loss_kernel, finish_kernel
from .launcher import INTERPRETED

_ABSENT = (None, 0, 0)


def split_scalar(value: Scalar, boxes: Tensor) -> tuple[Tensor | None, float]:
    """A setting as the kernels take it: a pointer, or else a number."""
    if not isinstance(value, Tensor):
        return None, value
    if value.is_cpu != boxes.is_cpu or value.is_neg():
        return None, float(value.item())
    return value, 0.0


def writable(output: Tensor | None) -> Tensor | None:
    """The interpreter rounds to bfloat16 wrongly, so there the kernel writes float32 and torch rounds it."""
    if INTERPRETED and output is not None and output.dtype is torch.bfloat16:
        return torch.empty_like(output, dtype=torch.float32)
    return output


def write_back(output: Tensor | None, written: Tensor | None) -> None:
    if output is not written and output is not None and written is not None:
        output.copy_(written)


class TritonKernel(Kernel):
    name = "triton"
    detail = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")
    tuning = gpu.Tuning(block_rows=512, warps=8)

    def __init__(self, index: int) -> None:
        self.index = index

    def run(self, options: Options, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        pred, target, weight, mask, lambda_dist, eps_shape, avg_factor = inputs
        kind, box_format, diagonal, reduction, _ = options
        rows, reduce, tuning = pred.numel() // 4, reduction != "none", self.tuning
        outputs = loss, count, grad_pred, grad_target = allocate(options, inputs, wanted)
        divisor_tensor, divisor_number = split_scalar(divisor_of(options, rows, mask, avg_factor, wanted), pred)
        lambda_tensor, lambda_number = split_scalar(lambda_dist, pred)
        eps_tensor, eps_number = split_scalar(eps_shape, pred)
        pred, pred_row, pred_column = as_rows(pred, rows, 4)
        target, target_row, target_column = as_rows(target, rows, 4)
        weight, weight_stride, _ = _ABSENT if weight is None else as_rows(weight, rows, 1)
        mask, mask_stride, _ = _ABSENT if mask is None else as_rows(mask, rows, 1)
        upstream, upstream_stride, _ = _ABSENT if upstream is None else as_rows(upstream, 1 if reduce else rows, 1)

        blocks = tuning.blocks(rows, reduce and loss is not None)
        totals, counts = loss, count
        if blocks > 1 and reduce and loss is not None:
            totals = loss.new_empty(blocks)
            counts = None if count is None else loss.new_empty(blocks)
        grads = (writable(grad_pred), writable(grad_target)) if INTERPRETED else (grad_pred, grad_target)
        packed = (pred_row == 4 and pred_column == 1, target_row == 4 and target_column == 1)
        strides = (pred_row, pred_column, target_row, target_column, weight_stride, mask_stride, upstream_stride)
        box_loss_kernel(
            self.index,
            (blocks, 1, 1),
            tuning.warps,
            (pred, target, weight, mask, upstream, lambda_tensor, eps_tensor, divisor_tensor, totals, counts, *grads),
            (rows, *strides, lambda_number, eps_number, divisor_number),
            (kind, box_format, diagonal, reduce, *packed, tuning.block_rows),
        )
        if totals is not loss:
            self.finish((totals, counts, divisor_tensor, loss, count), blocks, divisor_number)
        if INTERPRETED:
            write_back(grad_pred, grads[0])
            write_back(grad_target, grads[1])
        return outputs

    def run_packed(
        self, options: Options, pred: Tensor, target: Tensor, rows: int, lambda_dist: float, eps_shape: float
    ) -> tuple[Tensor, Tensor]:
        kind, box_format, diagonal, reduction, _ = options
        tuning = self.tuning
        loss, grad, blocks = pred.new_empty(()), torch.empty_like(pred), tuning.blocks(rows, True)
        totals, divisor = loss if blocks == 1 else loss.new_empty(blocks), float(rows) if reduction == "mean" else 1.0
        box_loss_kernel(
            self.index,
            (blocks, 1, 1),
            tuning.warps,
            (pred, target, None, None, None, None, None, None, totals, None, grad, None),
            (rows, 4, 1, 4, 1, 0, 0, 0, lambda_dist, eps_shape, divisor),
            (kind, box_format, diagonal, True, True, True, tuning.block_rows),
        )
        if blocks > 1:
            self.finish((totals, None, None, loss, None), blocks, divisor)
        return loss, grad

    def finish(self, pointers: tuple[Tensor | None, ...], blocks: int, divisor: float) -> None:
        finish_kernel(self.index, (1, 1, 1), 16, pointers, (blocks, divisor), (self.tuning.max_blocks,))


def load(device: torch.device) -> Kernel:
    if INTERPRETED and device.type == "cpu":
        return TritonKernel(-1)
    if device.type != "cuda":
        raise UnusableError("Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported")
    kernel = TritonKernel(device.index)
    # Only a launch shows whether this GPU, its driver and the C compiler that Triton needs all work.
    options = Options("iou", "xyxy", "max", "sum", "triton")
    try:
        # The first call may come under torch.func or fake tensors, which must not be taken for Triton's failure.
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            boxes = torch.empty(0, 4, dtype=torch.float32, device=device)
            kernel.run(options, (boxes, boxes, None, None, 0.0, 0.0, None), None, LOSS_AND_GRAD)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UnusableError(f"Triton fails on this GPU ({type(error).__name__}: {error})") from error
    return kernel
