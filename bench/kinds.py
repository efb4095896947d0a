"""Times every kind beside Smooth CIoU, and composed kinds beside their parts.

Contenders take turns, so that a drift of the machine does not blur their ratios.
"""

import argparse
from functools import partial
from typing import Any

import torch

from smoothciou_kernels import box_loss
from smoothciou_kernels.core.box_term import BoxTerm
from smoothciou_kernels.kinds import KINDS

from . import boxes, contenders, measure

# Each with the built-in kinds that compute its parts.
COMPOSED = {
    "0.7*ciou+0.3*nwd": ("ciou", "nwd"),
    "inner_siou": ("siou",),
    "focal_eiou": ("eiou",),
    "wise_inner_mpdiou": ("mpdiou",),
}


def losses(pred: torch.Tensor, target: torch.Tensor, seconds: float) -> list[dict[str, Any]]:
    def step(kind: str, settings: dict[str, Any]) -> None:
        (contenders.GAIN * box_loss(pred, target, box_format="cxcywh", kind=kind, **settings)).backward()
        pred.grad = None

    filled = {kind: BoxTerm.checked(kind, {}).on_samples() for kind in (*KINDS, *COMPOSED)}
    works = {
        kind: partial(step, kind, {n: term.settings[n] for n in term.kind.filled}) for kind, term in filled.items()
    }
    times, rows = measure.medians(works, pred.device, seconds), []
    print(f"\n{f'{len(pred):,} boxes':<28}{'median us':>12}{'over smooth_ciou':>18}{'over its parts':>16}")
    for kind, time in times.items():
        ratios = {"over_smooth_ciou": time / times["smooth_ciou"]}
        ratios["over_parts"] = time / sum(times[part] for part in COMPOSED.get(kind, (kind,)))
        print(f"  {kind:<26}{time:>12,.1f}" + "".join(f"{ratio:>16.2f}x" for ratio in ratios.values()))
        rows.append({"kind": kind, "rows": len(pred), "median_us": time, **ratios})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.kinds", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 1_000_000])
    measure.add_arguments(parser, seconds=0.2)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    pool, results = boxes.targets(None, torch.Generator().manual_seed(0)), []
    for rows in args.rows:
        pred, target, *_ = contenders.batches(contenders.Case(rows), pool, device)[0]
        results += losses(pred, target, args.seconds)
    print(f"\nWrote {measure.save(args.out, device, 'kinds', results)}")


if __name__ == "__main__":
    main()
