"""The native code, the real __global__ kernel among it, under ASan, UBSan and TSan."""

import os
import subprocess

import pytest
import torch

from . import builds
from .helpers import run_python

pytestmark = pytest.mark.slow


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def test_random_layouts_stay_in_bounds():
    avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    simd = (
        builds.lanes_file(8, (*builds.ADDRESS, "-mavx2", "-mfma", "-mf16c"))
        if avx2
        else builds.lanes_file(4, builds.ADDRESS)
    )
    env = {
        "SMOOTHCIOU_TEST_BUILDS": f"{simd}{os.pathsep}{builds.shim_file(builds.ADDRESS)}",
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    output = run_python("-m", "pytest", "-q", "-s", "tests/test_layouts.py", "-k", "lanes or shim", env=env)
    assert " passed" in output and "skipped" not in output


def test_no_data_races():
    sources = ("tests/shim/races.cpp", "csrc/cpu.cpp", "-x", "c++", "csrc/gpu.cu")
    program = builds.compiled("races", "-fsanitize=thread", "-g1", *sources)
    # TSan cannot cope with the address randomisation of some kernels.
    result = subprocess.run(["setarch", "-R", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "agree\n"), result.stderr
