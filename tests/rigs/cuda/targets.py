"""Compiles our Triton kernels for any GPU, without running them."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from smoothciou_kernels.core import backends, compat, plan
from smoothciou_kernels.core.backends.triton.launcher import Launcher


def compile_for(target: str, work: Callable[[], object]) -> list[Any]:
    """The compiled kernel of each launch that `work` would make on cuda:0, for a target such as "sm_90" or "gfx942"."""
    is_amd = target.startswith("gfx")
    gpu = GPUTarget("hip", target, 64) if is_amd else GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    kernels = []

    def compile_only(launcher: Launcher, _: int, blocks: int, warps: int, *groups: Any) -> None:
        keywords = launcher.for_triton(warps, dict(zip(launcher.names, sum(groups, ()), strict=True)))
        if is_amd:
            keywords.pop("maxnreg", None)  # as under torch's ROCm build
        # Triton keeps its variants by device, so each target counts as a device of its own.
        other_gpu = {"get_current_target": lambda: gpu, "get_current_device": lambda: target}
        with mock.patch.multiple(driver.active, **other_gpu, get_current_stream=lambda _: 0), compat.triton_compiling():
            kernels.append(launcher.function.warmup(grid=(blocks,), **keywords))

    backends.choose("triton", torch.device("cuda", 0))
    plan.plans.clear()  # or a launch would be replayed
    with mock.patch.object(Launcher, "launch", compile_only):
        work()
    return kernels
