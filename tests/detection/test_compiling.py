"""The criterion's kernels compile for GPUs that are not there. In a child process, since a compiler can abort."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import scenes
from smoothciou_kernels import kinds
from smoothciou_kernels.detection import Assigner, Terms, detection_loss

from .test_kinds import BY_CONTRAST, PAIRS, unusual_settings

TARGETS = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942")


def chain(pair):
    return kinds.iou(pair) + pair.dx1.abs() + pair.dy1.abs() + pair.dx2.abs() + pair.dy2.abs()


def step(terms, dtype=torch.float32, bins=16, assigner=Assigner()):  # noqa: B008
    head, labels = scenes.untrained_head(2, 3, (64, 96), bins=bins, dtype=dtype), scenes.random_labels(2, 3, 3)
    return lambda: detection_loss(head, labels, assigner, terms, backend="triton").sum().backward()


def steps_for(target):
    """Every kernel for each target. For sm_90 also every kind, and the other branches."""
    other = {"otherwise": chain, "class_weights": torch.ones(3), "class_loss": "varifocal", **BY_CONTRAST}
    yield step(Terms("wiou_v3", running_mean=torch.ones(()), update_mean=True, **other), torch.float16)
    if target == "sm_90":
        yield step(Terms(class_loss="focal"), torch.bfloat16, 1, Assigner(7, 1.0, 2.5, True, None))
        for kind, otherwise in PAIRS:
            other = {"otherwise": otherwise, "otherwise_settings": unusual_settings(otherwise), **BY_CONTRAST}
            yield step(Terms(kind, **unusual_settings(kind), **other))


def main():
    from bench import machine_code

    from ..rigs import gpu

    emulator = gpu.install()
    assert TARGETS == gpu.TARGETS
    next(steps_for("sm_90"))()  # the proofs, which have to run
    for target in TARGETS:
        kernels = {kernel for work in steps_for(target) for kernel in emulator.compile(work, target)}
        spilled = sum(map(machine_code.spilled_bytes, kernels))
        float_atomics = sum(bool(re.search(r"atomic_rmw.*f(16|32|64)", kernel.asm["ttir"])) for kernel in kernels)
        print(target, len({kernel.name for kernel in kernels}), spilled, float_atomics, flush=True)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver needs Linux")
def test_every_kernel_compiles_without_spills_or_float_atomics(monkeypatch):
    pytest.importorskip("triton", minversion="3.3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout + child.stderr[-3000:]
    assert child.stdout.splitlines() == [f"{target} 8 0 0" for target in TARGETS]
