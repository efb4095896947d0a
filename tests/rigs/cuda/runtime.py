"""Builds runtime.c and loads it before torch does, so that it hides NVIDIA's runtime and driver."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import builds

if "torch" in sys.modules:
    raise ImportError("import tests.rigs.cuda before torch; with pytest, pass `-p tests.rigs.cuda`")

ARCH = int(os.environ.get("SMOOTHCIOU_TEST_ARCH", "90"))
CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def _load() -> ctypes.CDLL:
    if not (CUDA_HOME / "include" / "cuda_runtime_api.h").exists():
        raise ImportError(f"tests.rigs.cuda needs the CUDA toolkit, which is not in {CUDA_HOME}: set CUDA_HOME")
    sources = ("tests/rigs/cuda/runtime.c", "tests/rigs/ptx/libcuda.c")
    command = ("cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{CUDA_HOME}/include", *sources)
    path = builds.compiled("libcuda.so.1", command, tuple(builds.ROOT / source for source in sources))
    with contextlib.suppress(FileExistsError):
        path.with_name("libcuda.so").symlink_to(path.name)  # Triton 3.4 links against this name
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    # Inductor's kernels reach the emulator too, if it compiles them in this process and lets Triton launch them.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0")
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL | os.RTLD_LAZY)


library = _load()
ctypes.c_int.in_dll(library, "architecture").value = ARCH
capturing = ctypes.c_int.in_dll(library, "capturing")
all_threads_drop_launches = ctypes.c_int.in_dll(library, "all_threads_drop_launches")


def syncs() -> int:
    """How often the host has waited for a device: for a value, for a size, or in a blocking copy."""
    return ctypes.c_long.in_dll(library, "syncs").value


@contextlib.contextmanager
def setting(variable: Any, value: int | None) -> Iterator[None]:
    """Gives a C variable another value for a while."""
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before
