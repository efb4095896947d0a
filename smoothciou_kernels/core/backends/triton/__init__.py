"""The Triton backend: turns a call into launches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor, float32, float64

from ....kinds.derivatives import derive
from ....kinds.pair import Scalar
from ....kinds.tracer import UnfusableError, trace
from ... import compat
from ...options import Options
from .. import gpu, proof
from ..interface import FailedError, Kernel, Launch, Outputs, UnusableError, Wanted
from ..layout import PACKED, Layout, as_column, empty_gradient, lay_out
from . import formulas
from .kernel import box_loss_kernel, finish_kernel
from .launcher import INTERPRETED, Replay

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
        self.fixed = {
            **dict.fromkeys(box_loss_kernel.pointers),
            **dict.fromkeys(("weight_stride", "mask_stride", "upstream_stride"), 0),
            **{"FORMULA": function, "BOX_FORMAT": options.box_format, "REDUCE": self.reduces},
        }
        self.replays: dict[tuple[Any, ...], Replay | None] = {}

    def run(self, inputs: Sequence[Any], upstream: Tensor | None, wanted: Wanted) -> Outputs:
        kernel = self.kernel
        if not INTERPRETED and compat.current_device() != kernel.index:
            with torch.cuda.device(kernel.index):
                return self.run(inputs, upstream, wanted)
        pred, target, weight, mask, settings, divisor = inputs
        size, pred_dtype, target_dtype, weight_dtype = pred.numel(), pred.dtype, target.dtype, None
        rows = size // 4
        pred, target, layout = lay_out(pred, target, size)
        tensors, numbers = {"pred": pred, "target": target}, {"rows": rows}
        if weight is not None:
            tensors["weight"], numbers["weight_stride"] = as_column(weight, rows)
            weight_dtype = weight.dtype
        if mask is not None:
            tensors["mask"], numbers["mask_stride"] = as_column(mask, rows)
        if upstream is not None:
            tensors["upstream"], numbers["upstream_stride"] = as_column(upstream, 1 if self.reduces else rows)
        if divisor is None:
            divisor = self.default_divisor(rows, mask, wanted)
        tuples = {"divisors": (1.0 if divisor is None else divisor,), "settings": settings}

        loss = count = grad_pred = grad_target = None
        reduces = wanted.loss and self.reduces
        blocks = kernel.tuning.blocks(rows, reduces)
        if wanted.pred:
            tensors["grad_pred"] = grad_pred = empty_gradient(pred, rows, pred_dtype, kernel.empty)
        if wanted.target:
            tensors["grad_target"] = grad_target = empty_gradient(target, rows, target_dtype, kernel.empty)
        if wanted.loss:
            dtype = float64 if pred_dtype is float64 or target_dtype is float64 else float32
            loss = kernel.empty((), (), dtype) if reduces else pred.new_empty(pred.shape[:-1], dtype=dtype)
            tensors["loss"] = loss.new_empty(blocks) if reduces and blocks > 1 else loss
            if divisor is None:
                count = kernel.empty((), (), dtype)
                tensors["count"] = count.new_empty(blocks) if blocks > 1 else count

        # The plan has fixed all else that picks a variant. Dtypes can still be swapped between forward and backward.
        # A packed variant reads none of the layout's numbers.
        key = (wanted, pred_dtype, target_dtype, weight_dtype) if layout is PACKED else ()
        replay = self.replays.get(key)
        if not (replay and replay((blocks, 1, 1), tensors, tuples, numbers)):
            fixed = self.fixed | _layout_arguments(layout) | {"BLOCK": kernel.tuning.block_rows}
            replay = box_loss_kernel(
                kernel.index, (blocks, 1, 1), kernel.tuning.warps, fixed | tensors | tuples | numbers
            )
            if key and replay:
                self.replays[key] = replay
        if reduces and blocks > 1:
            partials = {"totals": tensors["loss"], "counts": tensors.get("count"), "blocks": blocks}
            results = {"loss": loss, "count": count, "divisors": tuples["divisors"]}
            finish_kernel(kernel.index, (1, 1, 1), 16, partials | results | {"BLOCK": kernel.tuning.max_blocks})
        return loss, count, grad_pred, grad_target


class TritonKernel(Kernel):
    name = "triton"
    detail = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")
    is_on_gpu = True
    tuning = gpu.Tuning(block_rows=512, warps=8)

    def __init__(self, device: torch.device, index: int) -> None:
        self.device, self.index = device, index
        self.empty = compat.empty_on(device.type)
        self.own: dict[tuple[Any, ...], Any] = {}  # users' formulas by their trace, or why one failed
        self.versions: defaultdict[Any, set[Any]] = defaultdict(set)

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
        if not INTERPRETED and compat.triton_may_abort():
            raise UnusableError(f"{self.detail} could abort while it compiles {kind.name} for this GPU")
        code = getattr(kind.function, "__code__", None) or getattr(kind.function, "func", type(kind.function))
        if len(self.versions[code] - {key}) >= MOST_VERSIONS:
            raise UnusableError(f"{kind.name} has changed {MOST_VERSIONS} times; make what changes one of its settings")
        self.versions[code].add(key)
        try:
            function = formulas.device_function(kind.name, derive(kind, traced, {}))
            by_row = TritonLaunch(self, options._replace(reduction="none"), function)
            if proof.prove(f"the kernel of {kind.name}", by_row, settings):
                self.own[key] = function
        except (FailedError, RecursionError) as error:
            cause = f"{kind.name} is too long" if isinstance(error, RecursionError) else str(error)
            if not gpu.is_capturing(self.device):
                self.own[key] = cause
            raise FailedError(cause) from error
        return function


def load(device: torch.device) -> Kernel:
    index = -1 if INTERPRETED and device.type == "cpu" else gpu.index_of(device)
    if index is None:
        raise UnusableError("Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported")
    return TritonKernel(device, index)
