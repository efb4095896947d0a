"""The Triton backend: turns a call into launches."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from ....kinds.derivatives import derive
from ....kinds.pair import Scalar
from ....kinds.tracer import UnfusableError, trace
from ...options import Options
from .. import gpu, proof
from ..interface import FailedError, Kernel, Launch, Outputs, UnusableError, Wanted, compute_dtype
from ..layout import PACKED, Layout, as_column, lay_out
from . import formulas
from .kernel import box_loss_kernel, finish_kernel
from .launcher import INTERPRETED

# Of one function. Each takes a second to compile, so a constant that changes at every step must not go on doing so.
MOST_VERSIONS = 16
_STRIDES = ("row_stride", "column_stride", "middle_stride", "outer_stride")


def _layout_arguments(layout: Layout) -> dict[str, Any]:
    arguments: dict[str, Any] = {"inner": layout.inner, "middle": layout.middle, "NESTED": layout.inner > 0}
    for name, strides in (("pred", layout.pred), ("target", layout.target)):
        arguments |= {f"{name}_{what}": stride for what, stride in zip(_STRIDES, strides, strict=True)}
        arguments[f"{name.upper()}_PACKED"] = strides == PACKED.pred and not layout.inner
    return arguments


class TritonLaunch(Launch):
    kernel: "TritonKernel"

    def __init__(self, kernel: "TritonKernel", options: Options, function: Any) -> None:
        super().__init__(kernel, options)
        self.function = function  # the formula, for `geometry.pair_loss`
        self.arguments = {
            **dict.fromkeys(box_loss_kernel.pointers),
            **dict.fromkeys(("weight_stride", "mask_stride", "upstream_stride"), 0),
            **_layout_arguments(PACKED),
            **{"FORMULA": function, "BOX_FORMAT": options.box_format, "REDUCE": self.reduces},
        }

    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        pred, target, weight, mask, settings, divisor = inputs
        size, tuning, arguments = pred.numel(), self.kernel.tuning, self.arguments.copy()
        rows = size // 4
        pred, target, layout = lay_out(pred, target, size)
        if layout is not PACKED:
            arguments |= _layout_arguments(layout)
        if weight is not None:
            arguments["weight"], arguments["weight_stride"] = as_column(weight, rows)
        if mask is not None:
            arguments["mask"], arguments["mask_stride"] = as_column(mask, rows)
        if upstream is not None:
            arguments["upstream"], arguments["upstream_stride"] = as_column(upstream, 1 if self.reduces else rows)
        if divisor is None:
            divisor = self.default_divisor(rows, mask, wanted)
        arguments["pred"], arguments["target"], arguments["rows"] = pred, target, rows
        arguments["settings"], arguments["divisors"] = settings, (1.0 if divisor is None else divisor,)
        arguments["BLOCK"] = tuning.block_rows

        loss = count = grad_pred = grad_target = None
        if wanted.pred:
            arguments["grad_pred"] = grad_pred = _gradient(pred, layout)
        if wanted.target:
            arguments["grad_target"] = grad_target = _gradient(target, layout)
        if wanted.loss:
            shape = () if self.reduces else pred.shape[:-1]
            arguments["loss"] = loss = pred.new_empty(shape, dtype=compute_dtype(pred, target))
            arguments["count"] = count = torch.empty_like(loss) if divisor is None else None
        blocks = tuning.blocks(rows, self.reduces and wanted.loss)
        if blocks > 1 and self.reduces and loss is not None:
            self._reduce_in_two(blocks, arguments)
        else:
            box_loss_kernel(self.kernel.index, (blocks, 1, 1), tuning.warps, arguments)
        return loss, count, grad_pred, grad_target

    def _reduce_in_two(self, blocks: int, arguments: dict[str, Any]) -> None:
        index, tuning, loss, count = self.kernel.index, self.kernel.tuning, arguments["loss"], arguments["count"]
        totals, counts = loss.new_empty(blocks), None if count is None else loss.new_empty(blocks)
        box_loss_kernel(index, (blocks, 1, 1), tuning.warps, arguments | {"loss": totals, "count": counts})
        tensors = {"totals": totals, "counts": counts, "loss": loss, "count": count, "divisors": arguments["divisors"]}
        finish_kernel(
            index, (1, 1, 1), 16, tensors | {"blocks": blocks, "BLOCK": triton.next_power_of_2(tuning.max_blocks)}
        )


def _gradient(boxes: Tensor, layout: Layout) -> Tensor:
    return torch.empty_like(boxes) if layout is PACKED else boxes.new_empty(boxes.shape)


class TritonKernel(Kernel):
    name = "triton"
    detail = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")
    is_on_gpu = True
    tuning = gpu.Tuning(block_rows=512, warps=8)

    def __init__(self, device: torch.device, index: int) -> None:
        self.device, self.index = device, index
        self.own: dict[tuple[Any, ...], Any] = {}  # users' formulas by their trace, or why one failed
        self.versions: Counter[Any] = Counter()

    def prepare(self, options: Options, settings: Sequence[Scalar]) -> Launch:
        formula = options.formula
        function = formulas.built_in(formula) if formula.kind.built_in else self._own(options, settings)
        return TritonLaunch(self, options, function)

    def _own(self, options: Options, settings: Sequence[Scalar]) -> Any:
        """It is traced at every call: nothing else would see a change in whatever the function reads."""
        kind = options.formula.kind
        try:
            traced = trace(options.formula)
        except UnfusableError as error:
            raise UnusableError(f"{kind.name} uses {error}") from None
        found = self.own.get(key := (traced, *kind.ranges.values()))
        if isinstance(found, str):
            raise FailedError(found)
        if found is not None:
            return found
        code = getattr(kind.function, "__code__", None) or getattr(kind.function, "func", type(kind.function))
        if self.versions[code] >= MOST_VERSIONS:
            raise UnusableError(f"{kind.name} has changed {MOST_VERSIONS} times; make what changes one of its settings")
        self.versions[code] += 1
        try:
            function = formulas.device_function(kind.name, derive(kind, traced, {}))
            by_row = TritonLaunch(self, options._replace(reduction="none"), function)
            if proof.prove(f"the kernel of {kind.name}", by_row, settings):
                self.own[key] = function
        except (FailedError, RecursionError) as error:
            self.own[key] = f"{kind.name} is too long" if isinstance(error, RecursionError) else str(error)
            raise FailedError(self.own[key]) from error
        return function


def load(device: torch.device) -> Kernel:
    index = -1 if INTERPRETED and device.type == "cpu" else gpu.index_of(device)
    if index is None:
        raise UnusableError("Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported")
    return TritonKernel(device, index)
