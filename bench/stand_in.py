"""Runs the Triton route on a machine without a GPU, as far as the CUDA driver, which is a stand-in.

Specialisation, compilation, caching and Triton's C launcher are the real ones. The tensors are on the CPU and
no kernel runs, so results are garbage. Linux only, and not with TRITON_INTERPRET=1.
"""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core.backends import gpu
from smoothciou_kernels.core.backends.triton import TritonKernel
from smoothciou_kernels.core.backends.triton.launcher import Launcher

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (90, 75, 80, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
STREAM = 0x5EED


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


class StandIn:
    def __init__(self) -> None:
        torch.cuda.is_available()  # torch must look for a driver before there seems to be one
        self.folder = tempfile.TemporaryDirectory()
        library, source = Path(self.folder.name, "libcuda.so.1"), Path(__file__).with_name("stand_in_libcuda.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        self.library = ctypes.CDLL(str(library))
        os.environ["TRITON_LIBCUDA_PATH"] = self.folder.name
        sys.setdlopenflags(os.RTLD_LAZY)  # Triton names many more driver functions than it calls
        self.target = "sm_90"
        driver = CudaDriver()
        # Triton keeps its variants by device, so each target gets an index.
        driver.get_current_device = lambda: list(TARGETS).index(self.target)
        driver.get_current_target = lambda: TARGETS[self.target]
        driver.get_current_stream = lambda _: STREAM
        triton.runtime.driver.set_active(driver)
        mock.patch.multiple(gpu, current_device=lambda: -1, current_stream=lambda _: STREAM).start()
        kernels._loaded["triton", torch.device("cpu")] = TritonKernel(-1)

    @property
    def launches(self) -> int:
        return ctypes.c_int64.in_dll(self.library, "launches").value

    def last_launch(self, work: Callable[[], object], parameters: int) -> tuple[LaunchConfig, list[int]]:
        """What the driver got for the last launch of `work`: its configuration and first 8-byte parameters."""
        kept = ctypes.c_int64.in_dll(self.library, "parameters_to_keep")
        kept.value = parameters
        work()
        kept.value = 0
        words = (ctypes.c_uint64 * parameters).in_dll(self.library, "last_parameters")
        return LaunchConfig.in_dll(self.library, "last_config"), list(words)

    def compile(self, work: Callable[[], object], target: str) -> list[Any]:
        """The compiled kernel of each launch that `work` would make on this GPU."""
        compiled = []

        def compile_only(launcher: Launcher, _: int, grid: Any, warps: int, *groups: Any) -> None:
            arguments = (argument for group in groups for argument in group)
            options = {"num_warps": warps, "enable_fp_fusion": launcher.fuse_multiply_add}
            compiled.append(launcher.function.warmup(*arguments, grid=grid, **options))

        with mock.patch.object(self, "target", target), mock.patch.object(Launcher, "__call__", compile_only):
            work()
        return compiled


@functools.cache
def install() -> StandIn:
    """From here on, backend="triton" takes CPU tensors down the GPU route."""
    return StandIn()
