"""The backends, devices and builds that the suite runs over."""

import functools
import importlib
import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from smoothciou_kernels import box_loss
from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core.backends import gpu, native

from . import builds

INSTRUCTION_SETS = ("avx512", "avx2", "portable", "scalar")
GPU = ("triton-gpu", "native-gpu")
ROUTES = ("reference", "interpreter", *INSTRUCTION_SETS, "16-lanes", "cuda-shim", *GPU)
# One of each backend, for tests of what lies above the kernels.
FUSED = ("native", "interpreter", *GPU)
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


def only_routes(*names):
    params = [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPU)) for name in names]
    return pytest.mark.parametrize("route", params, indirect=True)


@functools.cache
def _built(name):
    """SMOOTHCIOU_TEST_BUILDS names sanitized builds to use instead."""
    given = os.environ.get("SMOOTHCIOU_TEST_BUILDS")
    if given:
        return builds.load(Path(given.split(os.pathsep)[name == "cuda-shim"]))
    return builds.load(builds.shim_file() if name == "cuda-shim" else builds.lanes_file(16))


def activate(name, monkeypatch):
    if name in GPU:
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        return Route(name, name.removesuffix("-gpu"), "cuda")
    if name in ("reference", "native"):
        return Route(name, name, "cpu")
    if name == "interpreter":
        if not importlib.util.find_spec("triton") or os.environ["TRITON_INTERPRET"] != "1":
            pytest.skip("needs Triton, with TRITON_INTERPRET=1")
        return Route(name, "triton", "cpu")
    if name == "cuda-shim":
        monkeypatch.setattr(gpu, "current_device", lambda: 0)
        monkeypatch.setattr(gpu, "current_stream", lambda _: 0)
        kernel = native.CudaKernel(_built(name), 0)
        # Small, since a lane is a thread, and so that ordinary tests reach the second launch and the loop.
        kernel.tuning = gpu.Tuning(block_rows=64, warps=2, single_block_rows=128, max_blocks=3)
    elif name == "16-lanes":
        kernel = native.CpuKernel(_built(name))
    else:
        module = importlib.import_module("smoothciou_kernels._cpu")
        if name not in module.instruction_sets():
            pytest.skip(f"this CPU or build has no {name}")
        kernel = native.CpuKernel(module, module.instruction_sets().index(name))
    monkeypatch.setitem(kernels._loaded, ("native", CPU), kernel)
    return Route(name, "native", "cpu")
