"""The baselines: each formula as a user would write it, with small epsilons and none of our guards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

EPS = 1e-7
# The format that each loss is usually written for.
BOX_FORMATS = {"smooth_ciou": "cxcywh", "iou": "xyxy", "giou": "xyxy", "diou": "xyxy", "ciou": "xyxy"}


def _corners_and_sides(box: Sequence[Tensor], box_format: str) -> tuple[Tensor, ...]:
    a, b, c, d = box
    if box_format == "xyxy":
        return a, b, c, d, c - a, d - b
    half_w, half_h = c / 2, d / 2
    return a - half_w, b - half_h, a + half_w, b + half_h, c, d


def row_losses(pred: Sequence[Tensor], target: Sequence[Tensor], kind: str, box_format: str) -> Tensor:
    """Takes each box as its four coordinates."""
    x1, y1, x2, y2, w, h = _corners_and_sides(pred, box_format)
    X1, Y1, X2, Y2, W, H = _corners_and_sides(target, box_format)
    overlap_w = (torch.min(x2, X2) - torch.max(x1, X1)).clamp(min=0)
    overlap_h = (torch.min(y2, Y2) - torch.max(y1, Y1)).clamp(min=0)
    intersection = overlap_w * overlap_h
    union = w * h + W * H - intersection
    k = 1 - intersection / (union + EPS)
    if kind == "iou":
        return k
    if kind != "smooth_ciou":
        hull_w, hull_h = torch.max(x2, X2) - torch.min(x1, X1), torch.max(y2, Y2) - torch.min(y1, Y1)
    if kind == "giou":
        hull = hull_w * hull_h
        return k + (hull - union) / (hull + EPS)
    if box_format == "xyxy":
        rho2 = ((x1 + x2 - X1 - X2) ** 2 + (y1 + y2 - Y1 - Y2) ** 2) / 4
    else:
        rho2 = (pred[0] - target[0]) ** 2 + (pred[1] - target[1]) ** 2
    if kind == "smooth_ciou":
        c2 = torch.max(w, W) ** 2 + torch.max(h, H) ** 2 + EPS
        r2 = (torch.log(w / (W + EPS)) - torch.log(h / (H + EPS))) ** 2
        v = r2 / (1 + 0.1 * r2)
        return k + (1 - torch.exp(-3.0 * rho2 / c2)) + v / (k + v + EPS) * v
    diou = k + rho2 / (hull_w**2 + hull_h**2 + EPS)
    if kind == "diou":
        return diou
    v = 4 / math.pi**2 * (torch.atan(W / H) - torch.atan(w / h)) ** 2
    with torch.no_grad():
        alpha = v / (k + v + EPS)
    return diou + alpha * v
