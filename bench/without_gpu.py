"""Measures what decides a GPU's time and can be seen without one: host time, and the sm_90 machine code."""

import argparse
from functools import partial
from typing import Any

import torch

from smoothciou_kernels import box_loss, box_loss_and_grad
from smoothciou_kernels.core.options import KINDS

from . import eager, machine_code, measure, stand_in

# An H100 SXM: 132 multiprocessors issue for 128 threads a cycle at 1.755 GHz, and a copy moves 3 TB/s.
INSTRUCTIONS_A_BYTE = 132 * 128 * 1.755e9 / 3e12
BOXES_A_THREAD = 2


def instructions(driver: stand_in.StandIn) -> list[dict[str, Any]]:
    rows = []
    print(
        f"{'sm_90, loss and gradient':<28}{'registers':>10}{'load bits':>11}"
        f"{'instructions a box':>20}{'memory-bound below':>20}"
    )
    for kind, dtype in [*((kind, torch.float32) for kind in KINDS), (KINDS[0], torch.float16)]:
        boxes = torch.ones(100, 4, dtype=dtype)
        work = partial(box_loss_and_grad, boxes, boxes, box_format=eager.BOX_FORMATS[kind], kind=kind, backend="triton")
        code = machine_code.of_triton(driver.compile(work, "sm_90")[0])
        row = {
            "case": f"{kind}, {str(dtype).removeprefix('torch.')}",
            "registers": code.registers,
            "load_bits": min(code.access_bits("LDG")),
            "instructions_a_box": len(code.loop()) // BOXES_A_THREAD,
            "memory_bound_below": round(3 * boxes[0].nbytes * INSTRUCTIONS_A_BYTE),
        }
        print("  {:<26}{:>10}{:>11}{:>20}{:>20}".format(*row.values()))
        rows.append(row)
    return rows


class _Idle(torch.autograd.Function):
    """The least that any op written in Python costs."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.grad = torch.empty_like(inputs[0])
        return inputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> torch.Tensor:
        grad, ctx.grad = ctx.grad, None
        return grad


def host_time(seconds: float) -> list[dict[str, Any]]:
    """Few rows, so that the CPU tensors themselves cost next to nothing."""
    pred, target, weight = torch.rand(100, 4, requires_grad=True), torch.rand(100, 4), torch.rand(100)
    loss = partial(box_loss, pred, target, box_format="cxcywh")
    extras: dict[str, Any] = {"weight": weight, "mask": weight > 0.5}
    forwards = {"floor: sum().backward()": pred.sum, "a Function that only allocates": partial(_Idle.apply, pred)}
    for backend in ("triton", "native"):
        forwards[backend] = partial(loss, backend=backend)
        forwards[f"{backend}, weight and mask"] = partial(loss, backend=backend, **extras)

    def step(forward: Any) -> None:
        forward().backward()
        pred.grad = None

    works = {name: partial(step, forward) for name, forward in forwards.items()}
    for work in works.values():
        work()
    timings = measure.take_turns(works, pred.device, seconds)
    floor = next(iter(timings.values())).median_us
    print(f"\n{'host time, forward and backward':<40}{'median us':>10}{'above the floor':>17}")
    for name, timing in timings.items():
        print(f"  {name:<38}{timing.median_us:>10.1f}{timing.median_us - floor:>17.1f}")
    return [{"case": name, **timing._asdict()} for name, timing in timings.items()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.without_gpu", description=__doc__)
    measure.add_arguments(parser)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    if torch.cuda.is_available():
        parser.error("this machine has a GPU: use python -m bench")
    results = instructions(stand_in.install()) + host_time(args.seconds)
    print(f"\nWrote {measure.save(args.out, device, 'without_gpu', results)}")


if __name__ == "__main__":
    main()
