"""The CPU kernel under ASan, UBSan and TSan. The emulator checks the GPU kernels' accesses at every launch."""

import shutil
import subprocess
import sys

import pytest
import torch

from ..helpers import run_python
from ..rigs import builds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]
WIDEST = {"AVX2": (8, "-mavx2", "-mfma", "-mf16c"), "AVX512": (16, "-mavx512f", "-mavx512dq", "-mfma", "-mf16c")}


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def test_random_layouts_stay_in_bounds(tmp_path):
    """Memory is handled alike for every formula, and compiling all of them so would take minutes."""
    source = builds.copy_with_few_formulas(tmp_path / "csrc")
    lanes, *instructions = WIDEST.get(torch.backends.cpu.get_cpu_capability(), (4,))
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", *instructions)
    defines = (f"-DSMOOTHCIOU_LANES={lanes}", "-DSMOOTHCIOU_SET=portable", "-DSMOOTHCIOU_HAS_PORTABLE")
    sources = (source / name for name in ("cpu_module.cpp", "cpu.cpp", "cpu_simd.cpp"))
    subprocess.run([*builds.EXTENSION, *flags, *defines, *sources, "-o", tmp_path / "_cpu.so"], check=True)
    env = {
        "SMOOTHCIOU_TEST_BUILD": str(tmp_path / "_cpu.so"),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    files = "tests/core/test_layouts.py", "tests/test_overlap.py", "tests/test_nms.py"
    selection = "(portable or scalar) and (test_layouts or test_nms or shape_of_matrix and giou)"
    output = run_python("-m", "pytest", "-q", "-s", *files, "-k", selection, env=env)
    assert " passed" in output and "skipped" not in output


def test_no_data_races(tmp_path):
    source, program = builds.copy_with_few_formulas(tmp_path / "csrc"), tmp_path / "races"
    shutil.copy(builds.RIGS / "races.cpp", source)
    command = (*builds.CXX, "-fsanitize=thread", "-g1", source / "races.cpp", source / "cpu.cpp", "-o", program)
    subprocess.run(command, check=True)
    # TSan cannot cope with the address randomisation of some kernels.
    result = subprocess.run(["setarch", "-R", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "agree\n"), result.stderr
