"""The CPU kernel under ASan, UBSan and TSan. The emulator checks the GPU kernels' accesses at every launch."""

import shutil
import subprocess
import sys

import pytest
import torch

from .helpers import run_python
from .rigs import builds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def test_random_layouts_stay_in_bounds():
    """With 16 lanes, whatever the CPU has, so that the widest logic runs everywhere."""
    avx2 = ("-mavx2", "-mfma", "-mf16c") if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else ()
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g0", *avx2)
    defines = ("-DSMOOTHCIOU_LANES=16", "-DSMOOTHCIOU_ENTRY=sum_rows_portable", "-DSMOOTHCIOU_HAS_PORTABLE")
    sources = ("csrc/cpu_module.cpp", "csrc/cpu.cpp", "csrc/cpu_simd.cpp")
    env = {
        "SMOOTHCIOU_TEST_BUILD": str(builds.compiled("_cpu.so", (*builds.EXTENSION, *flags, *defines, *sources))),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    output = run_python("-m", "pytest", "-q", "-s", "tests/test_layouts.py", "-k", "portable or scalar", env=env)
    assert " passed" in output and "skipped" not in output


def test_no_data_races():
    command = (*builds.CXX, "-fsanitize=thread", "-g1", "tests/rigs/races.cpp", "csrc/cpu.cpp")
    program = builds.compiled("races", command, (*builds.SOURCES, builds.RIGS / "races.cpp"))
    # TSan cannot cope with the address randomisation of some kernels.
    result = subprocess.run(["setarch", "-R", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "agree\n"), result.stderr
