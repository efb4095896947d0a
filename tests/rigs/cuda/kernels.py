"""Takes each launch of our own kernels, checks its device and stream, and hands its PTX to the emulator.

Loading, verifying at first use, compiling, Triton's cache and both C launchers are the real ones.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from triton.compiler import CompiledKernel

from smoothciou_kernels.core.backends import native

from .. import builds
from ..ptx.emulator import FOLDER, Emulator
from . import graphs, runtime

_LAUNCH_FAILED = 719
_POINTER = ctypes.c_void_p


class Gpu(Emulator):
    def __init__(self) -> None:
        super().__init__()
        self.settings.approximation = os.environ.get("SMOOTHCIOU_TEST_APPROXIMATION", "exact")
        self.kernels: dict[int, tuple[str, str, int]] = {}  # Triton's PTX, name and device, by the driver's handle
        self.hooks: list[_POINTER] = []  # the C variables through which launches come here
        self._callbacks: list[Any] = []
        self._take_tritons_launches()
        self._take_the_extensions_launches()
        self.watch_storages()

    def _hook(self, library: ctypes.CDLL, launch: Callable[..., None], *types: Any) -> None:
        def on_launch(*arguments: Any) -> int:
            try:
                launch(*arguments)
            except BaseException as error:  # ctypes would only print it; a backend raises what its driver reports
                text = f"emulator: {type(error).__name__}: {error}"
                (ctypes.c_char * 900).in_dll(library, "last_error").value = text.encode()[:899]
                return _LAUNCH_FAILED
            return 0

        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types, ctypes.POINTER(_POINTER))(on_launch))
        self.hooks.append(_POINTER.in_dll(library, "on_launch"))
        self.hooks[-1].value = ctypes.cast(self._callbacks[-1], _POINTER).value

    def _take_tritons_launches(self) -> None:
        load = CompiledKernel._init_handles

        def load_and_note(kernel: Any) -> None:
            load(kernel)
            if kernel.function not in self.kernels:
                self.kernels[kernel.function] = kernel.asm["ptx"], kernel.name, torch.cuda.current_device()

        def launch(config: Any, function: int, stream: int | None, parameters: Any) -> None:
            ptx, name, device = self.kernels[function]
            if device != torch.cuda.current_device():
                raise RuntimeError(f"invalid resource handle: {name} was loaded on another GPU")
            self._launch(ptx, name, config[0:3], config[3:6], config[6], stream, parameters)

        CompiledKernel._init_handles = load_and_note
        sys.setdlopenflags(os.RTLD_LAZY)  # Triton names many more driver functions than it calls
        self._hook(runtime.library, launch, ctypes.POINTER(ctypes.c_uint), _POINTER, _POINTER)

    def _take_the_extensions_launches(self) -> None:
        real, emulated = native.import_extension, functools.cache(self._build_extension)
        native.import_extension = lambda name, needs: emulated() if name == "_cuda" else real(name, needs)

    def _build_extension(self) -> ModuleType:
        """nvcc's PTX of csrc/gpu.cu, behind g++'s build of the same file's host half."""
        nvcc = (str(runtime.CUDA_HOME / "bin" / "nvcc"), "-std=c++17", "-O3", "--prec-div=false")
        command = (*nvcc, "-Wno-deprecated-gpu-targets", f"-arch=compute_{runtime.ARCH}", "-ptx", "csrc/gpu.cu")
        ptx = builds.compiled("gpu.ptx", command).read_text()
        # With -Bsymbolic it calls its own cudaLaunchKernel, and not that of runtime.c.
        sources = ("csrc/gpu_module.cpp", "-x", "c++", "csrc/gpu.cu")
        command = (*builds.EXTENSION, "-Wl,-Bsymbolic", "-Itests/rigs/ptx", *sources)
        path = builds.compiled("_cuda.so", command, (*builds.SOURCES, FOLDER / "cuda_runtime.h"))
        module, library = builds.load(path), ctypes.CDLL(str(path))
        names = {ctypes.cast(library[name], _POINTER).value: name for name in re.findall(r"\.entry (\w+)", ptx)}

        def launch(kernel: int, blocks: int, threads: int, stream: int | None, parameters: Any) -> None:
            self._launch(ptx, names[kernel], (blocks, 1, 1), (threads, 1, 1), 0, stream, parameters)

        self._hook(library, launch, _POINTER, ctypes.c_uint, ctypes.c_uint, _POINTER)
        return module

    def _launch(
        self, ptx: str, name: str, grid: Sequence[int], block: Sequence[int], shared: int, stream: Any, pointers: Any
    ) -> None:
        sizes = [size for _, size in self.program(ptx, name, self.settings.fuse).parameters]
        values = [ctypes.string_at(pointers[index], size) for index, size in enumerate(sizes)]
        words = [int.from_bytes(value[at : at + 8], "little") for value in values for at in range(0, len(value), 8)]
        storages = self.storages_at(words)
        device = torch.device("cuda", torch.cuda.current_device())
        if strays := {str(storage.device) for storage in storages if storage.device != device}:
            raise RuntimeError(f"illegal address: {name} on {device} was given memory on {sorted(strays)}")
        if (stream or 0) != torch.cuda.current_stream().cuda_stream:
            raise RuntimeError(f"{name} was launched on a stream that is not the current one")

        def run(_kept_alive: Any = storages) -> None:
            self.run(ptx, name, grid, block, shared, values)

        if graphs.is_capturing():
            graphs.record(run)
        else:
            run()

    @contextlib.contextmanager
    def not_executing(self) -> Iterator[None]:
        """Our launches are counted and then dropped, so results are garbage. Let a backend verify itself first."""
        with mock.patch.object(self, "executes", False):
            yield


emulator = Gpu()
