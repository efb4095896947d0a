"""Test builds of csrc/: on the CUDA shim, under sanitizers, and with 16 lanes on any CPU."""

import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[1]
SHIM = ROOT / "tests" / "shim"
ADDRESS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")


def compiled(name, *arguments):
    """Kept under build/ until a source or a flag changes."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    sources = b"".join(path.read_bytes() for path in sorted([*(ROOT / "csrc").iterdir(), *SHIM.iterdir()]))
    output = ROOT / "build" / "tests" / hashlib.sha256(sources + repr(arguments).encode()).hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if not output.exists():
            command = ["g++", "-std=c++20", "-O1", "-pthread", "-Wno-psabi", "-Icsrc", f"-I{SHIM}", *arguments]
            subprocess.run([*command, "-o", f"{output}.part"], cwd=ROOT, check=True)
            Path(f"{output}.part").rename(output)
    return output


def _module_file(name, *arguments):
    include = f"-I{sysconfig.get_paths()['include']}"
    return compiled(f"{name}.so", "-shared", "-fPIC", "-fvisibility=hidden", include, *arguments)


def shim_file(flags=()):
    return _module_file("_cuda", *flags, "csrc/gpu_module.cpp", "-x", "c++", "csrc/gpu.cu")


def lanes_file(lanes, flags=()):
    """The CPU module with one SIMD build, of this many lanes, in the place of the portable one."""
    defines = (f"-DSMOOTHCIOU_LANES={lanes}", "-DSMOOTHCIOU_ENTRY=sum_rows_portable", "-DSMOOTHCIOU_HAS_PORTABLE")
    return _module_file("_cpu", *flags, *defines, "csrc/cpu_module.cpp", "csrc/cpu.cpp", "csrc/cpu_simd.cpp")


@functools.cache
def load(path):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
