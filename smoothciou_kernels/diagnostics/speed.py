"""Times Smooth CIoU's forward and backward passes: fused, and written in eager PyTorch."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..core.backends.verify import sample
from ..functional import box_loss
from .timing import take_turns

SIZES = (2_000, 1_000_000)
GAIN = 7.5  # YOLO's, so that the upstream gradient is not 1


def eager(pred: Tensor, target: Tensor, eps: float = 1e-7) -> Tensor:
    (x, y, w, h), (X, Y, W, H) = pred.unbind(1), target.unbind(1)
    half_w, half_h, half_W, half_H = w / 2, h / 2, W / 2, H / 2
    overlap_w = (torch.min(x + half_w, X + half_W) - torch.max(x - half_w, X - half_W)).clamp(min=0)
    overlap_h = (torch.min(y + half_h, Y + half_H) - torch.max(y - half_h, Y - half_H)).clamp(min=0)
    intersection = overlap_w * overlap_h
    k = 1 - intersection / (w * h + W * H - intersection + eps)
    far = ((x - X) ** 2 + (y - Y) ** 2) / (torch.max(w, W) ** 2 + torch.max(h, H) ** 2 + eps)
    r2 = (torch.log(w / (W + eps)) - torch.log(h / (H + eps))) ** 2
    v = r2 / (1 + 0.1 * r2)
    return (k + (1 - torch.exp(-3.0 * far)) + v / (k + v + eps) * v).mean()


def _step(loss_of: Callable[[Tensor, Tensor], Tensor], pred: Tensor, target: Tensor) -> None:
    (GAIN * loss_of(pred, target)).backward()
    pred.grad = None


def against_eager(backend: str, device: torch.device) -> str:
    losses: dict[str, Callable[..., Tensor]] = {
        "eager": eager,
        "ours": partial(box_loss, box_format="cxcywh", backend=backend),
    }
    findings = []
    for rows in SIZES:
        pred, target = (boxes.to(device) for boxes in sample(rows, "cxcywh")[:2])
        works = {name: partial(_step, loss_of, pred.requires_grad_(), target) for name, loss_of in losses.items()}
        theirs, ours = (1e6 * statistics.median(times) for times in take_turns(works, device, 0.3).values())
        findings.append(f"{theirs / ours:.1f}x eager at {rows:,} boxes ({ours:,.0f} us)")
    return ", ".join(findings)
