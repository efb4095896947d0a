"""Measures what decides a GPU's time and can be seen without one: host time, and the sm_90 machine code."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from smoothciou_kernels import SmoothCIoULoss, box_loss, box_loss_and_grad
from smoothciou_kernels.kinds import KINDS
from tests.rigs import gpu

from . import eager, machine_code, measure
from .contenders import GAIN, SETTINGS

# An H100 SXM: 132 multiprocessors issue for 128 threads a cycle at 1.755 GHz, and a copy moves 3 TB/s.
INSTRUCTIONS_A_BYTE = 132 * 128 * 1.755e9 / 3e12
BOXES_A_THREAD = 2


def instructions(rig: gpu.Gpu) -> list[dict[str, Any]]:
    rows = []
    print(
        f"{'sm_90, loss and gradient':<28}{'registers':>10}{'load bits':>11}"
        f"{'instructions a box':>20}{'memory-bound below':>20}"
    )
    for kind, dtype in [*((kind, torch.float32) for kind in KINDS), ("smooth_ciou", torch.float16)]:
        boxes = torch.ones(100, 4, dtype=dtype)
        options: dict[str, Any] = {"box_format": eager.BOX_FORMATS[kind], "kind": kind, **SETTINGS.get(kind, {})}
        work = partial(box_loss_and_grad, boxes, boxes, backend="triton", **options)
        code = machine_code.of_triton(rig.compile(work, "sm_90")[0])
        row = {
            "case": f"{kind}, {str(dtype).removeprefix('torch.')}",
            "registers": code.registers,
            "load_bits": min(code.access_bits("LDG")),
            "instructions_a_box": len(code.loop()) // BOXES_A_THREAD,
            "memory_bound_below": round(3 * boxes[0].nbytes * INSTRUCTIONS_A_BYTE),
        }
        assert not code.spilled_bytes
        print("  {:<26}{:>10}{:>11}{:>20}{:>20}".format(*row.values()))
        rows.append(row)
    return rows


def host_time(backend: str, seconds: float, timing_only: Callable[[], Any]) -> list[dict[str, Any]]:
    """Few rows, so that the CPU tensors themselves cost next to nothing."""
    pred, target, weight = torch.rand(100, 4).add(1).requires_grad_(), torch.rand(100, 4) + 1, torch.rand(100)
    half, total, mask = pred.detach().half().requires_grad_(), weight.sum(), weight > 0.5
    module = SmoothCIoULoss(backend=backend)
    forwards: dict[str, Callable[[], torch.Tensor]] = {
        "sum()": lambda: pred.sum(),
        "plain": lambda: box_loss(pred, target, box_format="cxcywh", backend=backend),
        "half, weight, avg_factor": lambda: box_loss(
            half, target, box_format="cxcywh", weight=weight, avg_factor=total, backend=backend
        ),
        "weight, mask": lambda: box_loss(pred, target, box_format="cxcywh", weight=weight, mask=mask, backend=backend),
        "SmoothCIoULoss": lambda: module(pred, target),
    }

    def step(forward: Callable[[], torch.Tensor]) -> None:
        (GAIN * forward()).backward()
        pred.grad = half.grad = None

    works = {name: partial(step, forward) for name, forward in forwards.items()}
    for work in works.values():
        work()
    with timing_only():
        timings = measure.take_turns(works, pred.device, seconds)
    rows = []
    print(f"\n{f'{backend}: host time, forward and backward':<44}{'median us':>10}{'over sum()':>12}")
    for name, timing in timings.items():
        ratio = timing.median_us / timings["sum()"].median_us
        print(f"  {name:<42}{timing.median_us:>10.1f}{ratio:>11.2f}x")
        rows.append({"case": f"{backend}, {name}", **timing._asdict(), "over_sum": ratio})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.without_gpu", description=__doc__)
    measure.add_arguments(parser)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    if torch.cuda.is_available():
        parser.error("this machine has a GPU: use python -m bench")
    results, rig = host_time("native", args.seconds, contextlib.nullcontext), gpu.install(90)
    results += host_time("triton", args.seconds, rig.only_the_host) + instructions(rig)
    print(f"\nWrote {measure.save(args.out, device, 'without_gpu', results)}")


if __name__ == "__main__":
    main()
