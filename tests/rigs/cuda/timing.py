"""Leaves only the work that the host would do beside a real GPU, less the driver's cost of a launch."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from . import operators, runtime
from .kernels import emulator


@contextlib.contextmanager
def only_the_host() -> Iterator[None]:
    """torch's real CUDA kernels are back, and every launch, torch's or ours, ends in a driver that does nothing.

    Results are garbage, so call the work once before, to let its backend compile and verify itself. An op that reads a
    size from the device, or that calls cuBLAS, cannot run inside.
    """
    with contextlib.ExitStack() as stack:
        operators.restore()
        stack.callback(operators.replace)
        stack.enter_context(runtime.setting(runtime.all_threads_drop_launches, True))
        for hook in emulator.hooks:
            stack.enter_context(runtime.setting(hook, None))
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", torch._C.TensorBase.data_ptr))
        yield
