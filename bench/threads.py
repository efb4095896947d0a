"""Times `box_loss_and_grad` on the CPU with one thread and with several."""

import argparse
from functools import partial

import torch

from smoothciou_kernels import box_loss_and_grad

from . import boxes, contenders, measure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.threads", description=__doc__)
    parser.add_argument("--rows", type=int, default=16_000_000)
    measure.add_arguments(parser, seconds=1.5)
    parser.set_defaults(device="cpu", threads=2)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    pool = boxes.targets(None, torch.Generator().manual_seed(0))
    pred, target, *_ = contenders.batches(contenders.Case(args.rows), pool, device)[0]

    def work(threads: int) -> None:
        torch.set_num_threads(threads)
        box_loss_and_grad(pred, target, box_format="cxcywh", backend="native")

    timings = measure.take_turns({str(n): partial(work, n) for n in (1, args.threads)}, device, args.seconds)
    for threads, timing in timings.items():
        speedup = timings["1"].median_us / timing.median_us
        print(f"{threads} thread(s): {1e3 * timing.median_us / args.rows:.1f} ns a box, {speedup:.2f}x")
    results = [{"threads": int(threads), "rows": args.rows, **timing._asdict()} for threads, timing in timings.items()]
    print(f"Wrote {measure.save(args.out, device, 'scaling', results)}")


if __name__ == "__main__":
    main()
