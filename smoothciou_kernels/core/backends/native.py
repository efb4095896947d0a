"""The C++/CUDA extension. It takes addresses, so this side owns layouts, the device and the stream."""

import functools
import hashlib
import importlib
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, float32, float64

from ...codegen import printing
from ...kinds.compose import BASE, Composed, Step
from ...kinds.definition import COMPILED, Formula
from ...kinds.pair import Scalar
from .. import compat
from ..options import BOX_FORMATS, OVERLAP, REDUCTIONS, Options
from . import gpu
from .interface import FailedError, Kernel, Launch, Outputs, UnusableError, Wanted
from .layout import address_of, as_column, empty_gradient, lay_out, packed_layout, readable

# In the order of DType in csrc/call.h.
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_ROWS_FOR_ONE_THREAD = 16384  # up to here, not worth asking torch how many there are
_MOST_STEPS = 16  # and as many settings, as in csrc/steps.h
Driver = tuple[tuple[int, ...], Tensor | None]  # its own arguments, and memory that they name
_PACKAGE = Path(__file__).parents[2]
_REBUILD = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder (with -e if it was so)"


def _scalar(tensor: Tensor, alive: list[Tensor]) -> tuple[int, int]:
    alive.append(readable(tensor))
    return address_of(alive[-1]), _CODES[tensor.dtype]


@functools.lru_cache(256)
def _packed_steps(formula: Formula) -> bytes:
    """As an array of Step in csrc/steps.h."""
    kind = formula.kind
    steps = (
        kind.steps if isinstance(kind, Composed) else [Step(BASE, kind, 1.0, {name: name for name in kind.defaults})]
    )
    if max(len(steps), len(kind.numbers)) > _MOST_STEPS:
        raise UnusableError(
            f"the extension takes at most {_MOST_STEPS} formulas and settings, and {kind.name} has more"
        )
    chosen, packed = dict(zip(kind.choices, formula.choices, strict=True)), b""
    for step in steps:
        number = COMPILED.index(Formula(step.kind, tuple(chosen[step.names[name]] for name in step.kind.choices)))
        places = bytes(kind.numbers.index(step.names[name]) for name in step.kind.numbers)
        packed += struct.pack("dbb14s", step.weight, step.role, number, places)
    return packed


class NativeLaunch(Launch):
    kernel: "NativeKernel"

    def __init__(self, kernel: "NativeKernel", options: Options) -> None:
        super().__init__(kernel, options)
        self.codes = BOX_FORMATS.index(options.box_format), (*REDUCTIONS, OVERLAP).index(options.reduction)
        self.steps, self.packed = _packed_steps(options.formula), packed_layout(self.numbers_in_box)
        self.keeps_gradient = self.reduces and not kernel.is_on_gpu

    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        """An operand is a number, or (address, dtype, stride). The locals keep any copy alive until the launch."""
        pred, target, weight, mask, settings, divisor = inputs
        kernel, size, pred_dtype, target_dtype = self.kernel, pred.numel(), pred.dtype, target.dtype
        if kernel.is_on_gpu and compat.current_device() != kernel.index:
            with torch.cuda.device(kernel.index):
                return self.run(inputs, upstream, wanted)
        dtype = float64 if pred_dtype is float64 or target_dtype is float64 else float32
        numbers = self.numbers_in_box
        rows = size // numbers
        pred, target, layout = lay_out(pred, target, size, self.packed)
        loss = count = grad_pred = grad_target = weights = masks = upstreams = None
        if divisor is None:
            divisor = self.default_divisor(rows, mask, wanted)
        if wanted.loss:
            loss = kernel.empty((), (), dtype) if self.reduces else pred.new_empty(pred.shape[:-1], dtype=dtype)
            count = kernel.empty((), (), dtype) if divisor is None else None
        if wanted.pred:
            grad_pred = empty_gradient(pred, rows, numbers, dtype if wanted.wide else pred_dtype, kernel.empty)
        if wanted.target:
            grad_target = empty_gradient(target, rows, numbers, target_dtype, kernel.empty)
        if weight is not None:
            weight, stride = as_column(weight, rows)
            weights = address_of(weight), _CODES[weight.dtype], stride
        if mask is not None:
            mask, stride = as_column(mask, rows)
            masks = address_of(mask), _CODES[mask.dtype], stride
        if upstream is not None:
            upstream, stride = as_column(upstream, 1 if self.reduces else rows)
            upstreams = address_of(upstream), _CODES[upstream.dtype], 0 if self.reduces else stride
        alive: list[Tensor] = []
        if type(divisor) is not float and divisor is not None:
            divisor = _scalar(divisor, alive)
        if kernel.is_on_gpu:
            settings = tuple([value if type(value) is float else _scalar(value, alive) for value in settings])
        driver, _partials = kernel.driver(
            pred, rows, self.reduces and wanted.loss, self.is_oriented or dtype is float64
        )
        kernel.module.run(
            options=self.codes,
            steps=self.steps,
            rows=rows,
            layout=None if layout is self.packed else (*layout.pred, *layout.target, layout.inner, layout.middle),
            pred=(address_of(pred), _CODES[pred_dtype]),
            target=(address_of(target), _CODES[target_dtype]),
            weight=weights,
            mask=masks,
            settings=settings,
            divisor=divisor,
            upstream=upstreams,
            loss=None if loss is None else loss.data_ptr(),
            count=None if count is None else count.data_ptr(),
            grad_pred=None if grad_pred is None else (grad_pred.data_ptr(), _CODES[grad_pred.dtype]),
            grad_target=None if grad_target is None else (grad_target.data_ptr(), _CODES[target_dtype]),
            driver=driver,
        )
        return loss, count, grad_pred, grad_target

    def scaled(self, kept: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        """To half precision in one pass, where torch would take two."""
        if dtype is float32 or kept.dtype is float64:
            return kept.mul_(upstream)
        kernel, rows = self.kernel, kept.numel() // self.numbers_in_box
        grad = empty_gradient(kept, rows, self.numbers_in_box, dtype, kernel.empty)
        kernel.module.scale(
            options=self.codes,
            kept=kept.data_ptr(),
            upstream=upstream.tolist(),
            grad_pred=(grad.data_ptr(), _CODES[dtype]),
            rows=rows,
            driver=kernel.driver(kept, rows, False, False)[0],
        )
        return grad


class NativeKernel(Kernel):
    name = "native"
    index = -1

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self.module, self.device = module, device
        self.empty = compat.empty_on(device.type)

    def prepare(self, options: Options, settings: Sequence[Scalar]) -> Launch:
        if not options.formula.kind.built_in:
            raise UnusableError(f"the extension holds only our own kinds, and {options.formula.kind.name} needs Triton")
        return NativeLaunch(self, options)

    def driver(self, boxes: Tensor, rows: int, reduces: bool, is_heavy: bool) -> Driver:
        raise NotImplementedError


class CpuKernel(NativeKernel):
    def __init__(self, module: ModuleType, instruction_set: int = 0) -> None:
        super().__init__(module, torch.device("cpu"))
        self.instruction_set = instruction_set
        self.detail = f"C++, {module.instruction_sets()[instruction_set]}"

    def driver(self, boxes: Tensor, rows: int, reduces: bool, is_heavy: bool) -> Driver:
        return (self.instruction_set, torch.get_num_threads() if rows > _ROWS_FOR_ONE_THREAD else 1), None


class CudaKernel(NativeKernel):
    detail = "CUDA"
    is_on_gpu = True
    tuning = gpu.Tuning(block_rows=512, warps=16)

    def __init__(self, module: ModuleType, device: torch.device, index: int) -> None:
        super().__init__(module, device)
        self.index = index

    def driver(self, boxes: Tensor, rows: int, reduces: bool, is_heavy: bool) -> Driver:
        blocks = self.tuning.blocks(rows, reduces, is_heavy)
        partials = boxes.new_empty((blocks, 2), dtype=torch.float64) if reduces and blocks > 1 else None
        address = 0 if partials is None else partials.data_ptr()
        return (self.index, compat.current_stream(self.index), blocks, 32 * self.tuning.warps, address), partials


def _is_stale(module: ModuleType) -> bool:
    """Whether it was built from other formulas or, in a checkout, from other sources than setup.py would take now."""
    if getattr(module, "kinds_digest", None) != printing.digest():
        return True
    folder = _PACKAGE.parent / "csrc"
    if not (folder / "kinds.h").exists():
        return False
    sources = sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cpp", ".cu"))
    return module.sources_digest != "sha" + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def import_extension(name: str, needs: str) -> ModuleType:
    name = f"smoothciou_kernels.{name}"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        record = _PACKAGE / "_build_failures.json"
        failure = json.loads(record.read_text()).get(name) if record.exists() else None
        cause = f"was not built ({failure})" if failure else f"does not load ({error})"
        raise UnusableError(f"the extension {cause}. To rebuild it, install {needs} and {_REBUILD}") from error
    if _is_stale(module):
        raise FailedError(
            "the extension is stale: it was built from other sources than these. If you edited a kind, run "
            f"`python -m smoothciou_kernels.kinds`. Then {_REBUILD}"
        )
    return module


def load(device: torch.device) -> Kernel:
    index = gpu.index_of(device)
    if index is None and device.type == "cpu":
        return CpuKernel(import_extension("_cpu", "a C++17 compiler"))
    if index is None or torch.version.hip:
        raise UnusableError("the extension runs on CPUs and NVIDIA GPUs only")
    module = import_extension("_cuda", "the CUDA toolkit")
    try:
        with torch.cuda.device(index):
            module.check(index)
    except RuntimeError as error:
        raise FailedError(
            f"the extension does not load on this GPU ({error}). Rebuild it with a CUDA toolkit that the driver "
            "supports, and that knows this GPU"
        ) from error
    return CudaKernel(module, device, index)
