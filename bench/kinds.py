"""Times every kind beside Smooth CIoU, all in turns, so that a drift of the machine does not blur their ratios."""

import argparse

import torch

from smoothciou_kernels.kinds import KINDS

from . import boxes, contenders, measure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.kinds", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 1_000_000])
    measure.add_arguments(parser, seconds=0.2)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    pool, backend, results = (
        boxes.targets(None, torch.Generator().manual_seed(0)),
        contenders.fused_backends(device)[0],
        [],
    )
    for rows in args.rows:
        cases = {kind: contenders.Case(rows, kind) for kind in KINDS}
        batches = {kind: contenders.batches(case, pool, device)[:1] for kind, case in cases.items()}
        works = {
            kind: contenders.rotating(contenders.ours(case, batches[kind][0])[backend], batches[kind])
            for kind, case in cases.items()
        }
        for work in works.values():
            work()
        timings = measure.take_turns(works, device, args.seconds)
        print(f"\n{f'{rows:,} boxes, {backend}':<28}{'median us':>12}{'over smooth_ciou':>18}")
        for kind, timing in timings.items():
            ratio = timing.median_us / timings["smooth_ciou"].median_us
            print(f"  {kind:<26}{timing.median_us:>12,.1f}{ratio:>17.2f}x")
            results.append({"kind": kind, "rows": rows, **timing._asdict(), "over_smooth_ciou": ratio})
    print(f"\nWrote {measure.save(args.out, device, 'kinds', results)}")


if __name__ == "__main__":
    main()
