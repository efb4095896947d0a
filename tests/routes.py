"""The backends, devices and builds that the suite runs over."""

import importlib
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from bench.counting import is_on_the_rig
from smoothciou_kernels import box_loss
from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends import gpu, native

from .rigs import builds

INSTRUCTION_SETS = ("avx512", "avx2", "portable", "scalar")
GPU = ("triton-gpu", "native-gpu")
ROUTES = ("reference", *INSTRUCTION_SETS, *GPU)
# One of each backend, for tests of what lies above the kernels.
FUSED = ("native", *GPU)
BACKENDS = ("reference", *FUSED)
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


class Route(NamedTuple):
    name: str
    backend: str
    device: str

    @property
    def is_emulated(self):
        return self.device == "cuda" and is_on_the_rig()

    def tensor(self, values, dtype=torch.float32, grad=False):
        return torch.as_tensor(values, dtype=dtype).detach().to(self.device, copy=True).requires_grad_(grad)

    def loss(self, pred, target, box_format="xyxy", **options):
        return box_loss(pred, target, box_format=box_format, backend=self.backend, **options)


def as_parameters(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPU)) for name in names]


def only_routes(*names):
    return pytest.mark.parametrize("route", as_parameters(names), indirect=True)


def activated(name, stack):
    if name == "native-gpu" and is_on_the_rig():
        # Small, so that tests with few rows reach the second launch and the loop.
        small = gpu.Tuning(block_rows=64, warps=2, single_block_rows=128, single_block_heavy_rows=64, max_blocks=3)
        stack.enter_context(mock.patch.object(native.CudaKernel, "tuning", small))
    if name in GPU:
        return Route(name, name.removesuffix("-gpu"), "cuda")
    if name in ("reference", "native"):
        return Route(name, name, "cpu")
    sanitized = os.environ.get("SMOOTHCIOU_TEST_BUILD")
    module = builds.load(Path(sanitized)) if sanitized else importlib.import_module("smoothciou_kernels._cpu")
    if name not in module.instruction_sets():
        pytest.skip(f"this CPU or build has no {name}")
    kernel = native.CpuKernel(module, module.instruction_sets().index(name))
    kernel.is_verified = True
    stack.enter_context(mock.patch.dict(backends._loaded, {("native", CPU): kernel}))
    return Route(name, "native", "cpu")
