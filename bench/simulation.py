"""The regression simulation of the DIoU paper (Zheng et al., AAAI 2020), on the fused op."""

import argparse
import math
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from smoothciou_kernels import box_loss, box_loss_and_grad

from . import measure

ASPECTS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
RATES = [0.1] * 160 + [0.01] * 20 + [0.001] * 20
LOSSES: dict[str, dict[str, Any]] = {
    "iou": {"kind": "iou"},
    "ciou": {"kind": "ciou"},
    "smooth_ciou": {},
    "smooth_ciou, enclosing": {"diagonal": "enclosing"},
}


def cases(points: int) -> tuple[Tensor, Tensor]:
    """Every start at every point, against every target, as cxcywh round the origin."""
    radius, turn = torch.rand(2, points, generator=torch.Generator().manual_seed(0))
    centres = torch.view_as_real(torch.polar(3 * radius.sqrt(), 2 * math.pi * turn))
    point, area, aspect, target_aspect = torch.cartesian_prod(
        torch.arange(points).float(), torch.tensor(AREAS), torch.tensor(ASPECTS), torch.tensor(ASPECTS)
    ).unbind(1)
    start = torch.column_stack((centres[point.long()], (area * aspect).sqrt(), (area / aspect).sqrt()))
    return start, torch.column_stack((torch.zeros(len(start), 2), target_aspect.sqrt(), target_aspect.rsqrt()))


def regress(start: Tensor, target: Tensor, options: dict[str, Any]) -> tuple[list[float], Tensor]:
    """The mean L1 error after each step, and each case's final one."""
    boxes, curve = start.clone(), []
    for rate in tqdm(RATES, disable=None, leave=False):
        _, grad = box_loss_and_grad(boxes, target, box_format="cxcywh", reduction="sum", **options)
        k = box_loss(boxes, target, box_format="cxcywh", kind="iou", reduction="none")
        boxes.addcmul_(grad, k.add_(1)[:, None], value=-rate)  # 2 - IoU
        curve.append(torch.sub(boxes, target, out=grad).abs_().sum() / len(boxes))
    return torch.stack(curve).tolist(), grad.sum(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.simulation", description=__doc__)
    parser.add_argument("--points", type=int, default=5000)
    measure.add_arguments(parser)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    start, target = (boxes.to(device) for boxes in cases(args.points))
    figure, results = Figure(figsize=(11, 4), layout="constrained"), []
    by_step, by_distance = figure.subplots(1, 2, sharey=True)
    ring = (start[:, :2].norm(dim=1) * 5).long().clamp(max=14)
    for name, options in LOSSES.items():
        curve, final = regress(start, target, options)
        stalled = (final > 1).float().mean().item()
        print(f"{name:<24} mean final L1 error {curve[-1]:.4f}; {stalled:.1%} of {len(start):,} cases end above 1")
        results.append({"loss": name, "cases": len(start), "final_error": curve[-1], "share_above_1": stalled})
        by_step.semilogy(range(1, len(curve) + 1), curve, label=name)
        by_distance.plot((torch.arange(15) + 0.5) / 5, (ring.bincount(final, 15) / ring.bincount(minlength=15)).cpu())
    by_step.set(xlabel="step", ylabel="mean L1 error", title="Error as the boxes move")
    by_distance.set(xlabel="starting distance from the target", title="Final error")
    by_step.legend()
    path = measure.save(args.out, device, "simulation", results)
    figure.savefig(path.with_name("simulation.png"), dpi=100)
    print(f"Wrote {path} and {path.with_name('simulation.png')}")


if __name__ == "__main__":
    main()
