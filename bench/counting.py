"""Counts the launches, host syncs and bytes that a piece of work costs, or would cost, on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .measure import memory

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "scalar_tensor"}
_SYNCS = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal"}


class Counts(NamedTuple):
    launches: int  # Triton's, and one for each PyTorch op that computes something
    syncs: int  # ops that need a value from the device
    allocated: int


class _Ops(TorchDispatchMode):
    launches = syncs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        masked = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        self.syncs += name in _SYNCS or masked
        self.launches += not (func.is_view or name in _NO_LAUNCH or name == "_local_scalar_dense")
        return func(*args, **(kwargs or {}))


def count(work: Callable[[], object], driver: Any = None) -> Counts:
    """Runs `work` twice on CPU tensors. `driver` is the stand-in, if Triton's launches are among them."""
    before = driver.launches if driver else 0
    # The counter is hidden from the op, which would take its route for tracers.
    with (
        _Ops() as ops,
        mock.patch("torch._C._len_torch_dispatch_stack", int),
        mock.patch("smoothciou_kernels.core.packed._len_torch_dispatch_stack", int),
    ):
        work()
    launches = ops.launches + (driver.launches - before if driver else 0)
    return Counts(launches, ops.syncs, memory(work, torch.device("cpu")).allocated)
