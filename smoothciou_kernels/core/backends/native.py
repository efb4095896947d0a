"""The C++/CUDA extension. It takes addresses, so this side owns layouts, the device and the stream."""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..options import CHOICES, VALID_OPTIONS, Options, Scalar
from . import gpu
from .interface import Kernel, Outputs, UnusableError, Wanted, allocate, as_rows, divisor_of

# In the order of DType in csrc/call.h.
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_OPTION_CODES = {
    options: tuple(choices.index(value) for choices, value in zip(CHOICES[:4], options, strict=False))
    for options in VALID_OPTIONS.values()
}
_Operand = tuple[int, int, int, int]
_ROWS_FOR_ONE_THREAD = 16384  # up to here, not worth asking torch how many there are
_empty_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def _input(tensor: Tensor, rows: int, columns: int, alive: list[Tensor]) -> _Operand:
    tensor, row_stride, column_stride = as_rows(tensor, rows, columns)
    alive.append(tensor)
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], row_stride, column_stride


def _output(tensor: Tensor, columns: int) -> _Operand:
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], columns, 1


def _scalar(value: Scalar, pred: Tensor) -> float | _Operand:
    if not isinstance(value, Tensor):
        return value
    if value.is_cpu != pred.is_cpu or value.is_neg():
        return float(value.item())
    return value.data_ptr(), _DTYPE_CODES[value.dtype], 0, 0


class NativeKernel(Kernel):
    name = "native"

    def run(self, options: Options, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        pred, target, weight, mask, lambda_dist, eps_shape, avg_factor = inputs
        rows = pred.numel() // 4
        outputs = loss, count, grad_pred, grad_target = allocate(options, inputs, wanted)
        divisor = divisor_of(options, rows, mask, avg_factor, wanted)
        per_row = options.reduction == "none"
        alive: list[Tensor] = []
        call = (
            *_OPTION_CODES[options],
            rows,
            _input(pred, rows, 4, alive),
            _input(target, rows, 4, alive),
            None if weight is None else _input(weight, rows, 1, alive),
            None if mask is None else _input(mask, rows, 1, alive),
            lambda_dist if type(lambda_dist) is float else _scalar(lambda_dist, pred),
            eps_shape if type(eps_shape) is float else _scalar(eps_shape, pred),
            divisor if type(divisor) is float else _scalar(divisor, pred),
            None if upstream is None else _input(upstream, rows, 1, alive) if per_row else _scalar(upstream, pred),
            None if loss is None else _output(loss, 1),
            None if count is None else _output(count, 1),
            None if grad_pred is None else _output(grad_pred, 4),
            None if grad_target is None else _output(grad_target, 4),
        )
        self.launch(call, pred, rows, loss is not None and not per_row)
        return outputs

    def run_packed(
        self, options: Options, pred: Tensor, target: Tensor, rows: int, lambda_dist: float, eps_shape: float
    ) -> tuple[Tensor, Tensor]:
        loss, grad = self.empty_outputs(pred)
        kind, box_format, diagonal, reduction = _OPTION_CODES[options]
        call = (
            kind, box_format, diagonal, reduction, rows,
            (pred.data_ptr(), 0, 4, 1), (target.data_ptr(), 0, 4, 1), None, None,
            lambda_dist, eps_shape, float(rows) if options.reduction == "mean" else 1.0, None,
            (loss.data_ptr(), 0, 1, 1), None, (grad.data_ptr(), 0, 4, 1), None,
        )  # fmt: skip
        self.launch(call, pred, rows, True)
        return loss, grad

    def empty_outputs(self, pred: Tensor) -> tuple[Tensor, Tensor]:
        return pred.new_empty(()), torch.empty_like(pred)

    def launch(self, call: tuple[Any, ...], pred: Tensor, rows: int, reduces: bool) -> None:
        raise NotImplementedError


class CpuKernel(NativeKernel):
    def __init__(self, module: ModuleType, instruction_set: int = 0) -> None:
        self.module, self.instruction_set = module, instruction_set
        self.detail = f"C++, {module.instruction_sets()[instruction_set]}"

    def empty_outputs(self, pred: Tensor) -> tuple[Tensor, Tensor]:
        """As Inductor's generated code allocates: without the dispatcher."""
        return _empty_cpu((), (), torch.float32), _empty_cpu(tuple(pred.shape), pred.stride(), torch.float32)

    def launch(self, call: tuple[Any, ...], pred: Tensor, rows: int, reduces: bool) -> None:
        self.module.run(*call, self.instruction_set, torch.get_num_threads() if rows > _ROWS_FOR_ONE_THREAD else 1)


class CudaKernel(NativeKernel):
    detail = "CUDA"
    tuning = gpu.Tuning(block_rows=512, warps=16)

    def __init__(self, module: ModuleType, index: int) -> None:
        self.module, self.index = module, index

    def launch(self, call: tuple[Any, ...], pred: Tensor, rows: int, reduces: bool) -> None:
        if gpu.current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.launch(call, pred, rows, reduces)
        blocks = self.tuning.blocks(rows, reduces)
        partials = pred.new_empty((blocks, 2), dtype=torch.float64) if reduces and blocks > 1 else None
        address = 0 if partials is None else partials.data_ptr()
        self.module.run(*call, self.index, gpu.current_stream(self.index), blocks, 32 * self.tuning.warps, address)
        return None


def _import(name: str, needs: str) -> ModuleType:
    name = f"smoothciou_kernels.{name}"
    try:
        return importlib.import_module(name)
    except ImportError as error:
        record = Path(__file__).parents[2] / "_build_failures.json"
        failure = json.loads(record.read_text()).get(name) if record.exists() else None
        cause = f"was not built ({failure})" if failure else f"does not load ({error})"
        raise UnusableError(
            f"the extension {cause}. To rebuild it, install {needs} and run "
            "`pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder"
        ) from error


def load(device: torch.device) -> Kernel:
    if device.type == "cpu":
        return CpuKernel(_import("_cpu", "a C++17 compiler"))
    if device.type != "cuda" or torch.version.hip:
        raise UnusableError("the extension runs on CPUs and NVIDIA GPUs only")
    module = _import("_cuda", "the CUDA toolkit")
    try:
        with torch.cuda.device(device):
            module.check(device.index)
    except RuntimeError as error:
        raise UnusableError(
            f"the extension does not load on this GPU ({error}). Rebuild it with a CUDA toolkit that the driver "
            "supports, naming the GPU in SMOOTHCIOU_CUDA_ARCHS"
        ) from error
    return CudaKernel(module, device.index)
