"""The kernels for masks and keypoints compile for GPUs that are not there. In a child, since a compiler can abort.

The test takes the oldest and the newest GPU. For all: python -m tests.rigs.cuda tests.detection.test_compiling_tasks
"""

import re
import sys
from unittest import mock

import pytest
import torch

from ..helpers import TARGETS, run_python


def main(targets):
    from bench import machine_code
    from smoothciou_kernels.core import backends
    from smoothciou_kernels.core.backends import verify
    from smoothciou_kernels.diagnostics.checks import masks_and_keypoints

    from ..rigs.cuda import compile_for

    def work():
        device = torch.device("cuda", 0)
        backends.choose("triton", device).failures.clear()
        with mock.patch.object(verify, "require_close"):  # the samples launch every kernel, but nothing runs here
            masks_and_keypoints("triton", device)

    for target in targets:
        kernels = set(compile_for(target, work))
        spilling = [kernel.name for kernel in kernels if machine_code.spilled_bytes(kernel)]
        float_atomics = [kernel.name for kernel in kernels if re.search(r"atomic_rmw.*f(16|32|64)", kernel.asm["ttir"])]
        print(target, len({kernel.name for kernel in kernels}), spilling, float_atomics, flush=True)


@pytest.mark.slow
def test_every_kernel_compiles_without_spills_or_float_atomics(emulator):
    output = run_python("-m", "tests.rigs.cuda", __name__, "sm_75", "sm_120")
    assert output.splitlines() == ["sm_75 14 [] []", "sm_120 14 [] []"]


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
