"""Times oriented boxes, forward and backward: beside the same formula in eager PyTorch, and beside upright boxes."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smoothciou_kernels import box_loss

from . import boxes, contenders, eager, measure

MOST_EAGER_ROWS = 100_000


def _shared_area(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor, own: Tensor, target: Tensor) -> Tensor:
    """Our method, on all four edges at once. Autograd differentiates it, which is quick but wrong on parallel edges."""
    along, across = own.new_tensor([[[1], [1], [-1], [-1]], [[-1], [1], [1], [-1]]]) * own[:, None] / 2
    (half_w, half_h), xs, ys = target / 2, x + cos * along - sin * across, y + sin * along + cos * across
    next_xs, next_ys = xs.roll(-1, 0), ys.roll(-1, 0)
    x_per_y, y0 = (next_xs - xs) / (next_ys - ys + 1e-12), ys.clamp(-half_h, half_h)
    y1 = y0.roll(-1, 0)
    x0, x1 = xs + (y0 - ys) * x_per_y, next_xs + (y1 - next_ys) * x_per_y
    c0, c1 = x0.clamp(-half_w, half_w), x1.clamp(-half_w, half_w)
    return ((y1 - y0) * (c0 + c1 + (c1 - c0) / (x1 - x0 + 1e-12) * (x1 - c1 + x0 - c0))).sum(0) / 2


def eager_losses(pred: Tensor, target: Tensor, kind: str) -> Tensor:
    if kind == "probiou":
        return eager.row_losses(pred.unbind(1), target.unbind(1), kind, "cxcywh_rad")
    (x, y, a, b, angle), (X, Y, W, H, axis) = pred.unbind(1), target.unbind(1)
    x, y, axis_cos, axis_sin, turn = x - X, y - Y, axis.cos(), axis.sin(), angle - axis
    dx, dy, cos, sin = axis_cos * x + axis_sin * y, axis_cos * y - axis_sin * x, turn.cos(), turn.sin()
    shared = _shared_area(dx, dy, cos, sin, torch.stack((a, b)), torch.stack((W, H)))
    k = 1 - shared / (a * b + W * H - shared)
    if kind == "iou":
        return k
    w, h = torch.hypot(cos * a, sin * b), torch.hypot(sin * a, cos * b)
    distance = 1 - torch.exp(-3 * (dx**2 + dy**2) / (torch.max(w, W) ** 2 + torch.max(h, H) ** 2))
    r2 = torch.log(w * H / (h * W)) ** 2
    v = r2 / (1 + 0.1 * r2)
    return k + distance + v * v / (k + v + 1e-7)


def _step(loss: Callable[[Tensor, Tensor], Tensor], pred: Tensor, target: Tensor) -> None:
    (contenders.GAIN * loss(pred, target)).backward()
    pred.grad = None


def _eager_mean(kind: str, pred: Tensor, target: Tensor) -> Tensor:
    return eager_losses(pred, target, kind).mean()


def compare(rows: int, kind: str, device: torch.device, seconds: float) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    target = boxes.targets(None, generator)[torch.arange(rows) % 4096]
    angle, turn = math.pi * torch.rand(rows, 1, generator=generator), 0.2 * torch.randn(rows, 1, generator=generator)
    upright = boxes.scattered(target, generator).to(device), target.to(device)
    turned = [torch.cat((box, by.to(device)), 1) for box, by in zip(upright, (angle + turn, angle), strict=True)]
    upright[0].requires_grad_()
    turned[0].requires_grad_()
    oriented = partial(box_loss, box_format="cxcywh_rad", kind=kind)
    works = {
        "oriented": partial(_step, oriented, *turned),
        "upright": partial(_step, partial(box_loss, box_format="cxcywh", kind=kind), *upright),
    }
    if rows <= MOST_EAGER_ROWS:
        torch.testing.assert_close(oriented(*turned), _eager_mean(kind, *turned), rtol=1e-4, atol=0)
        works["eager"] = partial(_step, partial(_eager_mean, kind), *turned)
    return {"kind": kind, "rows": rows, **measure.medians(works, device, seconds)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.oriented", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 1_000_000])
    measure.add_arguments(parser, seconds=0.3)
    args = parser.parse_args(argv)
    device, results = measure.prepare(args), []
    print(f"{'':<28}{'median us':>12}{'over upright':>16}{'speed-up over eager':>22}")
    for rows in args.rows:
        for kind in ("smooth_ciou", "iou", "probiou"):
            results.append(times := compare(rows, kind, device, args.seconds))
            ours, name = times["oriented"], f"{kind}, {rows:,} pairs"
            speedup = f"{times['eager'] / ours:.1f}x" if "eager" in times else ""
            print(f"{name:<28}{ours:>12,.1f}{ours / times['upright']:>15.2f}x{speedup:>22}")
    print(f"\nWrote {measure.save(args.out, device, 'oriented', results)}")


if __name__ == "__main__":
    main()
