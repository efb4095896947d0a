"""Repeats the usual training call with the least work on the host, which is what bounds a real batch on a GPU.

The usual call has contiguous tensors, reduces them, and wants the gradient of pred alone. Its backward reuses the
arguments of its forward.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float64

from ... import compat
from ..interface import GRADIENTS, LOSS, Replayed, Wanted, compute_dtype
from ..layout import address_of, is_readable
from .kernel import finish
from .launcher import DirectLaunch, number_parts

_PRED_GRADIENT = GRADIENTS[True, False]


class Replay:
    """Belongs to one plan. `TritonLaunch.run` makes the first calls, and reports which variants they compiled."""

    def __init__(self, kernel: Any, averages: bool, numbers_in_box: int, last_arguments: tuple[Any, ...]) -> None:
        self.index, self.empty, self.tuning = kernel.index, kernel.empty, kernel.tuning
        self.averages, self.numbers_in_box, self.last_arguments = averages, numbers_in_box, last_arguments
        self.dtypes: tuple[Any, ...] = ()
        self.forward: DirectLaunch | None = None
        self.backward: DirectLaunch | None = None
        self.settings: tuple[Any, ...] = ()  # the last that were all numbers, and how the kernel takes them
        self.parts: tuple[Any, ...] = ()

    def remember(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, wanted: Wanted, direct: DirectLaunch
    ) -> None:
        """Dtypes can differ from the plan's: broadcasting converts boxes, and `.data` can change before backward."""
        dtypes = pred.dtype, target.dtype, None if weight is None else weight.dtype
        if wanted == LOSS and dtypes != self.dtypes:
            self.forward, self.backward = direct, None
            self.dtypes, self.loss_dtype = dtypes, compute_dtype(pred, target)
            self.is_heavy = self.numbers_in_box > 4 or self.loss_dtype is float64
        elif wanted == _PRED_GRADIENT and dtypes == self.dtypes:
            self.backward = direct

    def __call__(self, inputs: Sequence[Any]) -> Replayed | None:
        """Launches forward, or returns None if this is not the usual call."""
        pred, target, weight, mask, settings, divisor = inputs
        forward, backward, index, empty, shape = self.forward, self.backward, self.index, self.empty, pred.shape
        numbers = self.numbers_in_box
        rows = pred.numel() // numbers
        if not (forward and backward and rows and compat.current_device() == index):
            return None
        dtype = pred.dtype
        if dtype is not self.dtypes[0] or target.dtype is not self.dtypes[1]:
            return None
        saved = [pred, target, weight, mask]
        if settings is self.settings:
            parts = self.parts
        else:
            parts = tuple([number_parts(value) if type(value) is float else _keep(value, saved) for value in settings])
            if len(saved) == 4:
                self.settings, self.parts = settings, parts
        count, count_at = None, 0
        if divisor is None and self.averages and mask is not None:
            count, divisor = empty((), (), self.loss_dtype), 1.0
            count_at = count.data_ptr()
        elif divisor is None:
            divisor = float(rows) if self.averages else 1.0
        divisors = (number_parts(divisor) if type(divisor) is float else _keep(divisor, saved),)
        addresses = []
        for tensor in saved:
            if tensor is None:
                addresses.append(0)
            elif is_readable(tensor):
                addresses.append(address_of(tensor))
            else:
                return None
        if (addresses[0] | addresses[1]) & 15:
            return None
        loss, read, rest = empty((), (), self.loss_dtype), addresses[:4], (parts, rows, *self.last_arguments)
        blocks, totals, counts = self.tuning.blocks(rows, True, self.is_heavy), loss, count
        if blocks > 1:
            totals = empty((blocks,), (1,), self.loss_dtype)
            counts = empty((blocks,), (1,), self.loss_dtype) if count_at else None
        sums = totals.data_ptr(), 0 if counts is None else counts.data_ptr()
        if not forward(blocks, index, (*read, 0, *sums, 0, 0, divisors, *rest)):
            return None
        if blocks > 1:
            finish(index, blocks, self.tuning.max_blocks, (totals, counts, loss, count), divisor)

        def gradient(unpacked: Sequence[Any], upstream: Tensor) -> Tensor | None:
            """None if a saved tensor has moved, as under checkpointing."""
            now = [0 if tensor is None else tensor.data_ptr() for tensor in unpacked]
            if now != addresses or not is_readable(upstream):
                return None
            grad = empty((rows, numbers), (numbers, 1), dtype) if len(shape) == 2 else unpacked[0].new_empty(shape)
            by = ((count_at,),) if count_at else divisors
            arguments = (*read, address_of(upstream), 0, 0, grad.data_ptr(), 0, by, *rest)
            return grad if backward(self.tuning.blocks(rows, False), index, arguments) else None

        return loss, count, saved, gradient


def _keep(scalar: Tensor, saved: list[Any]) -> tuple[int]:
    saved.append(scalar)
    return (scalar.data_ptr(),)
