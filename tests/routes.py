"""The backends, devices and builds that the suite runs over."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from smoothciou_kernels import box_loss
from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends import gpu, native
from smoothciou_kernels.core.backends.interface import FailedError, UnusableError

from .rigs import builds

INSTRUCTION_SETS = ("avx512", "avx2", "portable", "scalar")
GPU = ("triton-gpu", "native-gpu")
EMULATED = ("triton-ptx", "cuda-ptx")
ROUTES = ("reference", *INSTRUCTION_SETS, *EMULATED, *GPU)
# One of each backend, for tests of what lies above the kernels.
FUSED = ("native", "triton-ptx", *GPU)
BACKENDS = ("reference", *FUSED)
CPU = torch.device("cpu")


class Route(NamedTuple):
    name: str
    backend: str
    device: str

    def tensor(self, values, dtype=torch.float32, grad=False):
        return torch.as_tensor(values, dtype=dtype).detach().to(self.device, copy=True).requires_grad_(grad)

    def loss(self, pred, target, box_format="xyxy", **options):
        return box_loss(pred, target, box_format=box_format, backend=self.backend, **options)


def as_parameters(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPU)) for name in names]


def only_routes(*names):
    return pytest.mark.parametrize("route", as_parameters(names), indirect=True)


@contextlib.contextmanager
def emulated():
    """SMOOTHCIOU_TEST_ARCH picks another GPU, and SMOOTHCIOU_TEST_APPROXIMATION the worst errors that one may make."""
    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("the emulator needs Linux, and no real GPU")
    pytest.importorskip("triton", minversion="3.3")
    from .rigs.gpu import the_gpu
    from .rigs.ptx.emulator import Settings

    the_gpu().settings = Settings(approximation=os.environ.get("SMOOTHCIOU_TEST_APPROXIMATION", "exact"))
    with the_gpu().active(int(os.environ.get("SMOOTHCIOU_TEST_ARCH", "90"))) as emulator:
        yield emulator


def activated(name, stack):
    if name in GPU:
        return Route(name, name.removesuffix("-gpu"), "cuda")
    if name in ("reference", "native"):
        return Route(name, name, "cpu")
    if name == "triton-ptx":
        stack.enter_context(emulated())
        return Route(name, "triton", "cpu")
    if name == "cuda-ptx":
        stack.enter_context(emulated())
        try:
            kernel = backends.choose("native", CPU)
        except FailedError:
            raise
        except UnusableError as error:
            pytest.skip(str(error))
        # Small, so that ordinary tests reach the second launch and the loop.
        small = gpu.Tuning(block_rows=64, warps=2, single_block_rows=128, max_blocks=3)
        stack.enter_context(mock.patch.object(kernel, "tuning", small))
        return Route(name, "native", "cpu")
    sanitized = os.environ.get("SMOOTHCIOU_TEST_BUILD")
    module = builds.load(Path(sanitized)) if sanitized else importlib.import_module("smoothciou_kernels._cpu")
    if name not in module.instruction_sets():
        pytest.skip(f"this CPU or build has no {name}")
    kernel = native.CpuKernel(module, module.instruction_sets().index(name))
    kernel.is_proven = True
    stack.enter_context(mock.patch.dict(backends._loaded, {("native", CPU): kernel}))
    return Route(name, "native", "cpu")
