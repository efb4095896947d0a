"""The regression simulation of the DIoU paper (Zheng et al., AAAI 2020), for every kind that needs no unit."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from smoothciou_kernels import box_loss, box_loss_and_grad, kinds
from smoothciou_kernels.core.box_term import BoxTerm

from . import measure

ASPECTS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
RADIUS = 3
RINGS = 15
RATES = [0.1] * 160 + [0.01] * 20 + [0.001] * 20
LOSSES: dict[str, dict[str, Any]] = {
    **{name: {"kind": name} for name in kinds.KINDS if name not in ("mpdiou", "nwd")},  # these need a unit
    "smooth_ciou, enclosing": {"kind": "smooth_ciou", "diagonal": "enclosing"},
}


class Outcome(NamedTuple):
    by_step: list[float]  # the mean L1 error
    by_distance: list[float]  # the mean final one, in rings of starting distance; NaN where none starts
    share_above_1: float


def cases(points: int) -> tuple[Tensor, Tensor]:
    """Every start at every point, against every target, as cxcywh round the origin."""
    radius, turn = torch.rand(2, points, generator=torch.Generator().manual_seed(0))
    centres = torch.view_as_real(torch.polar(RADIUS * radius.sqrt(), 2 * math.pi * turn))
    point, area, aspect, target_aspect = torch.cartesian_prod(
        torch.arange(points).float(), torch.tensor(AREAS), torch.tensor(ASPECTS), torch.tensor(ASPECTS)
    ).unbind(1)
    start = torch.column_stack((centres[point.long()], (area * aspect).sqrt(), (area / aspect).sqrt()))
    return start, torch.column_stack((torch.zeros(len(start), 2), target_aspect.sqrt(), target_aspect.rsqrt()))


def regress(start: Tensor, target: Tensor, options: dict[str, Any]) -> Outcome:
    boxes, curve = start.clone(), []
    term = BoxTerm.checked(options["kind"], {name: options[name] for name in options.keys() - {"kind"}}).with_own_mean()
    for rate in tqdm(RATES, disable=None, leave=False):
        options = {"kind": term.kind, **term.for_batch(boxes, target, "cxcywh", "auto", moves=True).settings}
        _, grad = box_loss_and_grad(boxes, target, box_format="cxcywh", reduction="sum", **options)
        k = box_loss(boxes, target, box_format="cxcywh", kind="iou", reduction="none")
        boxes.addcmul_(grad, k.add_(1)[:, None], value=-rate)  # 2 - IoU
        curve.append(torch.sub(boxes, target, out=grad).abs_().sum() / len(boxes))
    final, ring = grad.sum(1), (start[:, :2].norm(dim=1) * RINGS / RADIUS).long().clamp(max=RINGS - 1)
    by_distance = ring.bincount(final, RINGS) / ring.bincount(minlength=RINGS)
    return Outcome(torch.stack(curve).tolist(), by_distance.tolist(), (final > 1).float().mean().item())


def plot(outcomes: dict[str, Outcome]) -> Figure:
    """A row for each loss, since this many lines could not be told apart."""
    figure, scale = Figure(figsize=(11, 1.3 + 0.28 * len(outcomes)), layout="constrained"), LogNorm(1e-3, 5, clip=True)
    by_step, by_distance = figure.subplots(1, 2, sharey=True)
    for axes, field, end in ((by_step, "by_step", len(RATES)), (by_distance, "by_distance", RADIUS)):
        errors, extent = [getattr(outcome, field) for outcome in outcomes.values()], (0, end, len(outcomes), 0)
        image = axes.imshow(errors, "viridis_r", scale, aspect="auto", interpolation="nearest", extent=extent)
        axes.hlines(range(1, len(outcomes)), 0, end, "white")
    by_step.set_yticks([row + 0.5 for row in range(len(outcomes))], outcomes)
    by_step.set(xlabel="step", title="Error as the boxes move")
    by_distance.set(xlabel="starting distance, in target sizes", title="Final error")
    figure.colorbar(image, ax=by_distance, label="mean L1 error")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.simulation", description=__doc__)
    parser.add_argument("--points", type=int, default=5000, help="starting points, each with 343 cases")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--out", type=Path, help="a folder to write simulation.json and simulation.png to")
    args = parser.parse_args(argv)
    if args.points < 1:
        parser.error("--points must be at least 1")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    device = measure.prepare(args)
    start, target = (boxes.to(device) for boxes in cases(args.points))
    print(f"{f'{len(start):,} cases':<24}{'mean final L1 error':>20}{'end above 1':>13}")
    outcomes = {}
    for name, options in LOSSES.items():
        outcome = outcomes[name] = regress(start, target, options)
        print(f"{name:<24}{outcome.by_step[-1]:>20.4f}{outcome.share_above_1:>13.1%}")
    if args.out:
        outcomes = dict(sorted(outcomes.items(), key=lambda item: item[1].by_step[-1]))
        results = {
            name: {"final_error": round(outcome.by_step[-1], 4), "share_above_1": round(outcome.share_above_1, 4)}
            for name, outcome in outcomes.items()
        }
        content = {"device": measure.device_name(device), "cases": len(start), "results": results}
        (args.out / "simulation.json").write_text(json.dumps(content, indent=1) + "\n")
        plot(outcomes).savefig(args.out / "simulation.png", dpi=100)
        print(f"Wrote simulation.json and simulation.png to {args.out}")


if __name__ == "__main__":
    main()
