"""Times the box loss, forward and backward, against eager PyTorch and the other peers."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from smoothciou_kernels import backends, box_loss_and_grad
from smoothciou_kernels.kinds import KINDS

from . import boxes, contenders, measure
from .contenders import Batch, Case
from .offline import keep_ultralytics_offline
from .plot import plot_op

MILLION = 1_000_000
QUICK = [Case(2_000), Case(20_000), Case(MILLION)]
FULL = [
    *(
        Case(rows, peers=rows in (2_000, 20_000, MILLION, 16 * MILLION))
        for rows in (100, 2_000, 20_000, MILLION, 16 * MILLION)
    ),
    *(Case(rows, dtype="float16", peers=rows == MILLION) for rows in (100, 2_000, MILLION, 16 * MILLION)),
    Case(134_400, masked=True, peers=True),
    *(Case(rows, kind) for kind in KINDS if kind != "smooth_ciou" for rows in (2_000, MILLION)),
]


def expected(case: Case, batch: Batch) -> tuple[Tensor, Tensor]:
    """From the float64 reference, in parts to bound its memory."""
    loss, grad = batch.pred.new_zeros((), dtype=torch.float64), torch.empty_like(batch.pred, dtype=torch.float32)
    step = 1 << (20 if batch.pred.is_cuda else 15)
    for start in range(0, case.rows, step):
        rows = slice(start, start + step)
        weight, mask = (None if values is None else values[rows] for values in batch[2:])
        part = Batch(batch.pred[rows].double(), batch.target[rows], weight, mask)
        value, grad[rows] = box_loss_and_grad(*part[:2], backend="reference", **contenders.options_of(case, part))
        loss += value
    return loss, grad


def check(name: str, found: tuple[Tensor, Tensor | None], wanted: tuple[Tensor, Tensor]) -> None:
    """Compares sums, as a baseline's rounding puts a few rows on the other side of a kink."""
    (loss, grad), (true_loss, true_grad) = found, wanted
    assert grad is not None
    loss_error = ((loss.detach() - true_loss) / true_loss).abs().item()
    grad = grad if "loss_and_grad" in name else grad.float() / contenders.GAIN
    grad_error = ((grad - true_grad).abs_().sum() / true_grad.abs().sum()).item()
    if not (loss_error < 1e-4 and grad_error < 1e-3):
        sys.exit(f"{name} is wrong: relative error {loss_error:.1e} in the loss and {grad_error:.1e} in the gradient")


def run_case(case: Case, pool: Tensor, device: torch.device, budget: float) -> list[dict[str, Any]]:
    copies = contenders.batches(case, pool, device)
    steps = contenders.peers(case, copies[0]) | contenders.ours(case, copies[0])
    works: dict[str, measure.Work] = {name: contenders.rotating(step, copies) for name, step in steps.items()}
    wanted, first_call = expected(case, copies[0]), {}
    for name, step in steps.items():
        first_call[name] = measure.seconds(works[name], device)
        check(f"{name} ({case})", step(copies[0]), wanted)
    works |= contenders.limits(copies)
    timings, moved = measure.take_turns(works, device, budget), contenders.bytes_moved(copies[0])
    return [
        {
            **{field: getattr(case, field) for field in ("kind", "rows", "dtype", "masked")},
            "contender": name,
            **timing._asdict(),
            "speedup": timings["eager"].median_us / timing.median_us,
            "gb_per_s": moved / timing.median_us / 1e3,
            "peak_mb": measure.memory(works[name], device).peak / 1e6,
            "first_call_ms": 1e3 * first_call[name] if name in first_call else None,
        }
        for name, timing in timings.items()
    ]


def table(case: Case, rows: list[dict[str, Any]]) -> str:
    lines = [
        f"\n{case!s:<48}{'median us':>12}{'quartiles':>24}{'speed-up':>10}{'GB/s':>9}{'peak MB':>10}{'first ms':>10}"
    ]
    for row in rows:
        quartiles = f"{row['low_us']:,.1f} - {row['high_us']:,.1f}"
        first = "" if row["first_call_ms"] is None else f"{row['first_call_ms']:,.1f}"
        lines.append(
            f"  {row['contender']:<46}{row['median_us']:>12,.1f} {quartiles:>23}{row['speedup']:>9.1f}x"
            f"{row['gb_per_s']:>9.2f}{row['peak_mb']:>10.2f}{first:>10}"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--full", action="store_true", help="every kind, size and peer; takes minutes")
    parser.add_argument("--rows", type=int, nargs="+", help="only these sizes")
    parser.add_argument("--boxes", type=Path, help="a CSV file of real boxes: columns x, y (top-left), w, h")
    measure.add_arguments(parser)
    args = parser.parse_args(argv)
    keep_ultralytics_offline()
    device = measure.prepare(args)
    if not contenders.fused_backends(device):
        sys.exit(f"no fused backend runs on {device}: {backends()}")
    try:
        pool = boxes.targets(args.boxes, torch.Generator().manual_seed(0))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    cases = FULL if args.full else QUICK
    if args.rows:
        cases = [case for rows in args.rows for case in [c for c in cases if c.rows == rows] or [Case(rows)]]

    results = []
    # The slow compiles come last, and results are written as they come, so a run that is cut short loses least.
    for case in tqdm(sorted(cases, key=lambda case: case.peers), unit="case", disable=None):
        rows = run_case(case, pool, device, args.seconds)
        tqdm.write(table(case, rows))
        results += rows
        path = measure.save(args.out, device, "op" if args.full else "op_quick", results)
        plot = path.with_suffix(".png" if args.full else ".quick.png")
        plot_op(results, measure.device_name(device), plot)
    print(f"\nWrote {path} and {plot}")


if __name__ == "__main__":
    main()
