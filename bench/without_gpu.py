"""Measures what decides a GPU's time and can be seen without one: host time, and the sm_90 machine code."""

from tests.rigs import cuda  # before torch

# isort: split
import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from smoothciou_kernels import SmoothCIoULoss, box_loss, box_loss_and_grad
from smoothciou_kernels.detection import Labels, detection_loss
from smoothciou_kernels.diagnostics.speed import eager as eager_smooth_ciou
from smoothciou_kernels.kinds import KINDS

from . import criterion, eager, machine_code, measure, scenes
from .contenders import SETTINGS
from .offline import keep_ultralytics_offline

GPU = torch.device("cuda", 0)
ROWS = 2000  # as in a real batch
# An H100 SXM: 132 multiprocessors issue for 128 threads a cycle at 1.755 GHz, and a copy moves 3 TB/s.
INSTRUCTIONS_A_BYTE = 132 * 128 * 1.755e9 / 3e12
BOXES_A_THREAD = 2


def instructions() -> list[dict[str, Any]]:
    rows = []
    print(
        f"{'sm_90, loss and gradient':<28}{'registers':>10}{'load bits':>11}"
        f"{'instructions a box':>20}{'memory-bound below':>20}"
    )
    for kind, dtype in [*((kind, torch.float32) for kind in KINDS), ("smooth_ciou", torch.float16)]:
        boxes = torch.ones(100, 4, dtype=dtype, device=GPU)
        options: dict[str, Any] = {"box_format": eager.BOX_FORMATS[kind], "kind": kind, **SETTINGS.get(kind, {})}
        work = partial(box_loss_and_grad, boxes, boxes, backend="triton", **options)
        code = machine_code.of_triton(cuda.compile_for("sm_90", work)[0])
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


def loss_steps() -> dict[str, measure.Work]:
    pred, target = (torch.rand(ROWS, 4).add(1).to(GPU) for _ in range(2))
    half, weight = pred.half().requires_grad_(), torch.rand(ROWS).to(GPU)
    total, mask = weight.sum(), weight > 0.5
    pred.requires_grad_()
    forwards: dict[str, Callable[[], torch.Tensor]] = {
        "sum()": pred.sum,
        "eager": partial(eager_smooth_ciou, pred, target),
    }
    for backend in ("triton", "native"):
        loss = partial(box_loss, box_format="cxcywh", backend=backend)
        forwards |= {
            f"{backend}, plain": partial(loss, pred, target),
            f"{backend}, half, weight, avg_factor": partial(loss, half, target, weight=weight, avg_factor=total),
            f"{backend}, weight, mask": partial(loss, pred, target, weight=weight, mask=mask),
            f"{backend}, SmoothCIoULoss": partial(SmoothCIoULoss(backend=backend), pred, target),
        }

    def step(forward: Callable[[], torch.Tensor]) -> None:
        forward().backward()
        pred.grad = half.grad = None

    return {name: partial(step, forward) for name, forward in forwards.items()}


def criterion_steps() -> dict[str, measure.Work]:
    """The host's work does not depend on the sizes, and the emulator's first run does, so they are small."""
    keep_ultralytics_offline()
    from smoothciou_kernels.yolo import make_criterion

    model, _ = criterion.network("yolo11n", 3, torch.device("cpu"))
    head, labels = scenes.untrained_head(2, 3, (64, 64), device=GPU), scenes.random_labels(2, 3, 3)
    on_gpu = Labels(*(part.to(GPU) for part in labels))
    return {
        "YOLO's criterion": criterion.criterion_step(make_criterion(model.to(GPU)), head, labels, as_dict=True),
        "detection_loss": lambda: torch.autograd.grad(detection_loss(head, on_gpu).sum(), head[:2]),
    }


def host_time(seconds: float) -> list[dict[str, Any]]:
    works = loss_steps() | criterion_steps()
    for work in 2 * list(works.values()):
        work()
    with cuda.only_the_host():
        timings = measure.take_turns(works, torch.device("cpu"), seconds)  # nothing to wait for
    rows = []
    print(f"\n{'host time, forward and backward':<44}{'median us':>10}{'over sum()':>12}")
    for name, timing in timings.items():
        ratio = timing.median_us / timings["sum()"].median_us
        print(f"  {name:<42}{timing.median_us:>10.1f}{ratio:>11.2f}x")
        rows.append({"case": name, **timing._asdict(), "over_sum": ratio})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.without_gpu", description=__doc__)
    measure.add_arguments(parser)
    parser.add_argument("--only-host", action="store_true", help="leave out the machine code")
    parser.set_defaults(device="cpu")  # the results belong to the host
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    results = host_time(args.seconds) + ([] if args.only_host else instructions())
    print(f"\nWrote {measure.save(args.out, device, 'without_gpu', results)}")


if __name__ == "__main__":
    main()
