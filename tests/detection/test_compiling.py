"""The criterion's kernels compile for GPUs that are not there. In a child process, since a compiler can abort."""

import re

import pytest
import torch

from bench import scenes
from smoothciou_kernels import kinds
from smoothciou_kernels.core.backends import verify
from smoothciou_kernels.detection import Assigner, Terms, detection_loss

from ..helpers import TARGETS, run_python
from .test_kinds import BY_CONTRAST, PAIRS, unusual_settings


def chain(pair):
    return kinds.iou(pair) + pair.dx1.abs() + pair.dy1.abs() + pair.dx2.abs() + pair.dy2.abs()


def step(terms, dtype=torch.float32, bins=16, assigner=Assigner(), is_oriented=False):  # noqa: B008
    head = scenes.untrained_head(2, 3, (64, 96), bins=bins, dtype=dtype, device="cuda")
    labels = scenes.random_labels(2, 3, 3)
    if is_oriented:
        head, labels = head._replace(angles=scenes.random_angles(head)), scenes.turned(labels)
    return lambda: detection_loss(head, labels, assigner, terms, backend="triton").sum().backward()


def steps_for(target):
    """Every kernel for each target. For sm_90 also every kind, and the other branches."""
    other = {"otherwise": chain, "class_weights": torch.ones(3).cuda(), "class_loss": "varifocal", **BY_CONTRAST}
    yield step(Terms("wiou_v3", running_mean=torch.ones(()).cuda(), update_mean=True, **other), torch.float16)
    if target in ("sm_90", "sm_120"):
        yield step(Terms(), torch.float16, assigner=Assigner(kind="probiou"), is_oriented=True)
    if target == "sm_90":
        yield step(Terms(class_loss="focal"), torch.bfloat16, 1, Assigner(7, 1.0, 2.5, True, None))
        for kind, otherwise in PAIRS:
            other = {"otherwise": otherwise, "otherwise_settings": unusual_settings(otherwise), **BY_CONTRAST}
            yield step(Terms(kind, **unusual_settings(kind), **other))


def main():
    from bench import machine_code

    from ..rigs.cuda import compile_for

    verify.attempt = lambda *_: None  # nothing runs here, so nothing could be verified
    for target in TARGETS:
        kernels = {kernel for work in steps_for(target) for kernel in compile_for(target, work)}
        spilled = sum(map(machine_code.spilled_bytes, kernels))
        float_atomics = sum(bool(re.search(r"atomic_rmw.*f(16|32|64)", kernel.asm["ttir"])) for kernel in kernels)
        print(target, len({kernel.name for kernel in kernels}), spilled, float_atomics, flush=True)


@pytest.mark.slow
def test_every_kernel_compiles_without_spills_or_float_atomics(emulator):
    output = run_python("-c", f"import tests.rigs.cuda; from {__name__} import main; main()")
    assert output.splitlines() == [f"{target} 8 0 0" for target in TARGETS]
