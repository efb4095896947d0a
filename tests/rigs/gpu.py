"""Takes both GPU backends down their real route on CPU tensors: their compiled PTX runs under an emulator.

Loading, the proof at first use, compilation, Triton's cache and both C launchers are the real ones. Linux only.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

from smoothciou_kernels.core import backends, compat, plan
from smoothciou_kernels.core.backends import gpu, native
from smoothciou_kernels.core.backends.interface import UnusableError
from smoothciou_kernels.core.backends.triton.launcher import INTERPRETED, Launcher

from . import builds
from .ptx.emulator import FOLDER, Emulator

TARGETS = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
STREAM = 0x5EED
_LAUNCH_FAILED = 719
_POINTER = ctypes.c_void_p


class Gpu(Emulator):
    """There is one in a process. `arch` says what it is just now."""

    def __init__(self) -> None:
        if INTERPRETED:
            raise RuntimeError("the emulator runs compiled kernels: unset TRITON_INTERPRET")
        super().__init__()
        self.arch: int | str = 90
        self.last_stream: int | None = None
        self.kernels: dict[int, tuple[str, str]] = {}  # PTX and name, by the driver's handle
        self.loaded: dict[int, dict[Any, Any]] = {}  # the backends, by architecture
        self.cuda_ptx: dict[int | str, str] = {}
        self.callbacks: list[Any] = []
        self._stand_in_for_the_driver()
        self.watch_storages()

    def _stand_in_for_the_driver(self) -> None:
        if torch.cuda.is_available():  # besides, torch must look for a driver before there seems to be one
            raise RuntimeError("the emulator needs a process that sees no GPU: set CUDA_VISIBLE_DEVICES=")
        source = FOLDER / "libcuda.c"
        command = ("cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", str(source.relative_to(builds.ROOT)))
        path = builds.compiled("libcuda.so.1", command, (source,))
        with contextlib.suppress(FileExistsError):
            path.with_name("libcuda.so").symlink_to(path.name)  # Triton 3.4 links against this name
        self.libcuda = ctypes.CDLL(str(path))
        self._hook(self.libcuda, self._on_triton_launch, ctypes.POINTER(ctypes.c_uint), _POINTER, _POINTER)
        os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
        sys.setdlopenflags(os.RTLD_LAZY)  # Triton names many more driver functions than it calls
        driver = CudaDriver()
        devices: dict[int | str, int] = {}  # Triton keeps its variants by device
        driver.get_current_device = lambda: devices.setdefault(self.arch, len(devices))
        driver.get_current_stream = lambda _: STREAM
        driver.get_current_target = lambda: (
            GPUTarget("hip", self.arch, 64) if isinstance(self.arch, str) else GPUTarget("cuda", self.arch, 32)
        )
        triton.runtime.driver.set_active(driver)
        load = CompiledKernel._init_handles

        def load_and_note(kernel: Any) -> None:
            load(kernel)
            if kernel.function not in self.kernels:
                self.kernels[kernel.function] = kernel.asm["ptx"], kernel.name

        CompiledKernel._init_handles = load_and_note

    def _hook(self, library: ctypes.CDLL, launch: Callable[..., None], *types: Any) -> None:
        def on_launch(*arguments: Any) -> int:
            try:
                launch(*arguments)
            except BaseException as error:  # ctypes would only print it; a backend raises what its driver reports
                text = f"emulator: {type(error).__name__}: {error}"
                (ctypes.c_char * 900).in_dll(library, "last_error").value = text.encode()[:899]
                return _LAUNCH_FAILED
            return 0

        self.callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types, ctypes.POINTER(_POINTER))(on_launch))
        _POINTER.in_dll(library, "on_launch").value = ctypes.cast(self.callbacks[-1], _POINTER).value

    def _on_triton_launch(self, config: Any, function: int, stream: int, parameters: Any) -> None:
        self.last_stream = stream
        self.run(*self.kernels[function], config[0:3], config[3:6], config[6], parameters)

    def extension(self, *_: str) -> ModuleType:
        """nvcc's PTX of csrc/gpu.cu, behind g++'s build of the same file's host half."""
        nvcc = shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin:{os.environ['PATH']}")
        if nvcc is None:
            raise UnusableError("the emulated extension needs nvcc")
        options = ("-std=c++17", "-O3", "--prec-div=false", "-Wno-deprecated-gpu-targets", f"-arch=compute_{self.arch}")
        self.cuda_ptx[self.arch] = ptx = builds.compiled("gpu.ptx", (nvcc, *options, "-ptx", "csrc/gpu.cu")).read_text()
        command = (*builds.EXTENSION, "-Itests/rigs/ptx", "csrc/gpu_module.cpp", "-x", "c++", "csrc/gpu.cu")
        path = builds.compiled("_cuda.so", command, (*builds.SOURCES, FOLDER / "cuda_runtime.h"))
        module, library = builds.load(path), ctypes.CDLL(str(path))
        names = {ctypes.cast(library[name], _POINTER).value: name for name in re.findall(r"\.entry (\w+)", ptx)}

        def launch(kernel: int, blocks: int, threads: int, stream: int, parameters: Any) -> None:
            self.last_stream = stream
            self.run(self.cuda_ptx[self.arch], names[kernel], (blocks, 1, 1), (threads, 1, 1), 0, parameters)

        self._hook(library, launch, _POINTER, ctypes.c_uint, ctypes.c_uint, _POINTER)
        return module

    @contextlib.contextmanager
    def active(self, arch: int = 90) -> Iterator["Gpu"]:
        """Inside, the CPU counts as a GPU of this architecture for every backend, "auto" included."""
        plan.plans.clear()
        with (
            mock.patch.object(self, "arch", arch),
            mock.patch.object(backends, "_loaded", self.loaded.setdefault(arch, {})),
            mock.patch.object(gpu, "index_of", lambda device: -arch if device.type == "cpu" else None),
            mock.patch.multiple(compat, current_device=lambda: -arch, current_stream=lambda _: STREAM),
            mock.patch.object(native, "import_extension", self.extension),
        ):
            try:
                yield self
            finally:
                plan.plans.clear()

    @contextlib.contextmanager
    def not_executing(self) -> Iterator[None]:
        """Launches are counted and then dropped, so results are garbage. Let a backend prove itself first."""
        with mock.patch.object(self, "executes", False):
            yield

    @contextlib.contextmanager
    def only_the_host(self) -> Iterator[None]:
        """For timing: Triton's launches end in a driver that does nothing."""
        hook = _POINTER.in_dll(self.libcuda, "on_launch")
        before, hook.value = hook.value, None
        with mock.patch.object(torch.Tensor, "data_ptr", torch._C.TensorBase.data_ptr):
            try:
                yield
            finally:
                hook.value = before

    def compile(self, work: Callable[[], object], target: str) -> list[Any]:
        """The compiled kernel of each Triton launch that `work` would make on a target such as "sm_120". None runs."""
        kernels = []
        backends.choose("triton", torch.device("cpu"))

        def compile_only(launcher: Launcher, _: int, blocks: int, warps: int, *groups: Any) -> None:
            keywords = launcher.for_triton(warps, dict(zip(launcher.names, sum(groups, ()), strict=True)))
            if isinstance(arch, str):
                keywords.pop("maxnreg", None)  # as under torch's ROCm build
            with compat.triton_compiling():
                kernels.append(launcher.function.warmup(grid=(blocks,), **keywords))

        arch = int(target.removeprefix("sm_")) if target.startswith("sm_") else target
        plan.plans.clear()  # or a launch would be replayed
        with mock.patch.object(self, "arch", arch), mock.patch.object(Launcher, "launch", compile_only):
            work()
        return kernels


the_gpu = functools.cache(Gpu)
_installed = contextlib.ExitStack()


def install(arch: int = 90) -> Gpu:
    """`active`, for the rest of the process or until the next `install`."""
    _installed.close()
    return _installed.enter_context(the_gpu().active(arch))
