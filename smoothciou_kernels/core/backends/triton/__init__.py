"""The Triton backend: turns a call into launches of `kernel`, which inlines a `geometry` and one of the `formulas`.

A real batch is bound by the host's time. So `launcher` skips Triton's own dispatch, and `replay` repeats a usual call.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor, float32, float64

from ....codegen.derivatives import derive
from ....codegen.tracer import UnfusableError, trace
from ....kinds.compose import Composed
from ....kinds.definition import Kind
from ....kinds.pair import Scalar
from ... import compat
from ...options import GEOMETRIES, OVERLAP, Options
from .. import gpu, verify
from ..interface import FailedError, Kernel, Launch, Outputs, UnusableError, Wanted
from ..layout import Layout, as_column, empty_gradient, lay_out, packed_layout
from . import formulas
from .kernel import box_loss_kernel, finish
from .launcher import INTERPRETED
from .replay import Replay

# Of one function. Each takes a second to compile, so a constant that changes at every step must not go on doing so.
MOST_VERSIONS = 16


def _layout_numbers(layout: Layout) -> tuple[int, ...]:
    return layout.inner, layout.middle, *layout.pred, *layout.target


class TritonLaunch(Launch):
    kernel: "TritonKernel"

    def __init__(self, kernel: "TritonKernel", options: Options, function: Any) -> None:
        super().__init__(kernel, options)
        self.function = function  # the formula, for `geometry.pair_loss`
        self.packed = packed_layout(self.numbers_in_box)
        self.packed_numbers, self.packed_constants = _layout_numbers(self.packed), self._constants(self.packed)
        if self.reduces:  # after the rows come the strides of weight, mask and upstream
            last_arguments = (1, 1, 0, *self.packed_numbers, *self.packed_constants)
            self.replay = Replay(kernel, self.averages, self.numbers_in_box, last_arguments)

    def _constants(self, layout: Layout) -> tuple[Any, ...]:
        nested, block = layout.inner > 0, self.kernel.tuning.block_rows
        if self.is_oriented:
            block //= 2  # a thread has the registers for one such pair at a time
        packed = (strides == self.packed.pred and not nested for strides in (layout.pred, layout.target))
        return (
            self.function,
            self.options.box_format,
            self.numbers_in_box,
            self.reduces,
            self.options.reduction == OVERLAP,
            *packed,
            nested,
            block,
        )

    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        kernel = self.kernel
        if not INTERPRETED and compat.current_device() != kernel.index:
            with torch.cuda.device(kernel.index):
                return self.run(inputs, upstream, wanted)
        pred, target, weight, mask, settings, divisor = inputs
        wants_loss, wants_pred, wants_target, _ = wanted
        size, tuning, numbers = pred.numel(), kernel.tuning, self.numbers_in_box
        rows = size // numbers
        pred, target, layout = lay_out(pred, target, size, self.packed)
        weight_stride = mask_stride = upstream_stride = 0
        if weight is not None:
            weight, weight_stride = as_column(weight, rows)
        if mask is not None:
            mask, mask_stride = as_column(mask, rows)
        if upstream is not None:
            upstream, upstream_stride = as_column(upstream, 1 if self.reduces else rows)
        if divisor is None:
            divisor = self.default_divisor(rows, mask, wanted)
        divisors = (1.0 if divisor is None else divisor,)

        loss = count = totals = counts = grad_pred = grad_target = None
        reduces = wants_loss and self.reduces
        dtype = float64 if pred.dtype is float64 or target.dtype is float64 else float32
        blocks = tuning.blocks(rows, reduces, self.is_oriented or dtype is float64)
        if wants_pred:
            grad_pred = empty_gradient(pred, rows, numbers, pred.dtype, kernel.empty)
        if wants_target:
            grad_target = empty_gradient(target, rows, numbers, target.dtype, kernel.empty)
        if wants_loss:
            loss = kernel.empty((), (), dtype) if reduces else pred.new_empty(pred.shape[:-1], dtype=dtype)
            totals = kernel.empty((blocks,), (1,), dtype) if reduces and blocks > 1 else loss
            if divisor is None:
                count = kernel.empty((), (), dtype)
                counts = kernel.empty((blocks,), (1,), dtype) if blocks > 1 else count

        is_packed = layout is self.packed
        direct = box_loss_kernel.launch(
            kernel.index,
            blocks,
            tuning.warps,
            (pred, target, weight, mask, upstream, totals, counts, grad_pred, grad_target),
            (divisors, settings),
            (rows, weight_stride, mask_stride, upstream_stride)
            + (self.packed_numbers if is_packed else _layout_numbers(layout)),
            self.packed_constants if is_packed else self._constants(layout),
        )
        if direct and is_packed and self.replay:
            self.replay.remember(pred, target, weight, wanted, direct)
        if reduces and blocks > 1:
            finish(kernel.index, blocks, tuning.max_blocks, (totals, counts, loss, count), divisors[0])
        return loss, count, grad_pred, grad_target


class TritonKernel(Kernel):
    name = "triton"
    detail = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")
    is_on_gpu = True
    tuning = gpu.Tuning(block_rows=512, warps=8)

    def __init__(self, device: torch.device, index: int) -> None:
        self.device, self.index = device, index
        self.empty = compat.empty_on(device.type)
        self.own: dict[tuple[Any, ...], Any] = {}  # users' formulas by their trace; None if one is too long
        self.versions: Counter[Any] = Counter()

    def prepare(self, options: Options, settings: Sequence[Scalar]) -> Launch:
        formula, is_oriented = options.formula, GEOMETRIES[options.box_format].is_oriented
        if formula.kind.built_in:
            return TritonLaunch(self, options, formulas.built_in(formula, is_oriented))
        return TritonLaunch(self, options, self._own(options, settings, is_oriented))

    def _own(self, options: Options, settings: Sequence[Scalar], is_oriented: bool) -> Any:
        """It is traced at every call: nothing else would see a change in whatever the function reads."""
        kind = options.formula.kind
        try:
            traced = trace(options.formula, is_oriented=is_oriented)
        except UnfusableError as error:
            raise UnusableError(f"{kind.name} uses {error}") from None
        variant = f"the kernel of {kind.name}", traced, *kind.ranges.values()
        if variant not in self.own:
            self._admit(kind)
            try:
                self.own[variant] = formulas.device_function(kind.name, derive(kind, traced, {}))
            except RecursionError:
                self.own[variant] = None
        if (function := self.own[variant]) is None:
            raise FailedError(f"{kind.name} is too long")
        by_row = TritonLaunch(self, options._replace(reduction="none"), function)
        verify.require(self, variant, lambda: verify.compare_launch(by_row, settings))
        return function

    def _admit(self, kind: Kind) -> None:
        """Counts a new version of a user's function, unless it must not be compiled."""
        if not INTERPRETED and compat.triton_may_abort():
            raise UnusableError(f"{self.detail} could abort while it compiles {kind.name} for this GPU")
        code: Any = kind.name if isinstance(kind, Composed) else None
        code = code or getattr(kind.function, "__code__", None) or getattr(kind.function, "func", type(kind.function))
        if self.versions[code] >= MOST_VERSIONS:
            raise UnusableError(f"{kind.name} has changed {MOST_VERSIONS} times; make what changes one of its settings")
        self.versions[code] += 1


def load(device: torch.device) -> Kernel:
    index = -1 if INTERPRETED and device.type == "cpu" else gpu.index_of(device)
    if index is None:
        raise UnusableError("Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported")
    return TritonKernel(device, index)
