"""Computes the numbers that the report's plots show, from the training logs and the final detections."""

from typing import Any

import numpy as np
import torch

from ...core.box_term import BoxTerm
from ...functional import box_loss
from ...yolo.criterion.criterion import own_kind
from ...yolo.options import LossSettings
from ..boxes import is_oriented, to_centres
from ..scoring.detections import Detections
from ..study.data import Sample
from ..study.recipe import training_size
from ..study.runs import Run

AP_PREFIX = "metrics/mAP"
COORDINATES = ("x", "y", "w", "h")
SHAPE_EDGES = np.linspace(-0.8, 0.8, 41)
GRADIENT_EDGES = np.logspace(-3, 1, 41)
HARD_IMAGES = 4


def logged_curves(log: dict[str, list[Any]], validated: bool) -> dict[str, dict[str, float]]:
    """Each loss term and each AP (in percent) by epoch. `log` is the copy of results.csv in a checkpoint.

    With val=False only the last epoch is validated. The log has zeros or old values for the others.
    """
    found: dict[str, dict[str, float]] = {}
    for name, values in log.items():
        for epoch, value in zip(log["epoch"], values, strict=True):
            if name.endswith("_loss") and value and 0 < float(value) < np.inf:
                found.setdefault(name, {})[str(epoch)] = float(value)
            elif name.startswith(AP_PREFIX) and value is not None and (validated or epoch == log["epoch"][-1]):
                found.setdefault(name, {})[str(epoch)] = 100 * float(value)
    return found


def _turned_towards(pred: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The same rectangles, written so that each one's w lies within 45° of its target's."""
    quarters = np.round((pred[:, 4:] - target[:, 4:]) / (np.pi / 2))
    sides = np.where(quarters % 2, pred[:, [3, 2]], pred[:, 2:4])
    return np.hstack((pred[:, :2], sides, pred[:, 4:] - quarters * np.pi / 2))


def _hits(found: Detections, scales: np.ndarray) -> tuple[torch.Tensor, ...]:
    """Returns the on-target detections, their objects (both by centre, in the network's pixels) and their images."""
    image = found.image[found.on_target]
    pred, target = (to_centres(boxes[found.on_target]) for boxes in (found.boxes, found.best_box))
    for boxes in (pred, target):
        boxes[:, :4] *= scales[image, None]
    return tuple(map(torch.from_numpy, (_turned_towards(pred, target) if is_oriented(pred) else pred, target, image)))


def _gradients(pred: torch.Tensor, target: torch.Tensor, term: BoxTerm, size: int) -> torch.Tensor:
    """What the criterion fills in is taken from these boxes, and from a square image."""
    box_format = "cxcywh_rad" if is_oriented(pred.numpy()) else "cxcywh"
    mean = box_loss(pred, target, box_format=box_format, kind="iou").item()
    term = term.with_mean(max(mean, 1e-6)).on_image(size * 2**0.5)
    with torch.enable_grad():
        pred = pred.clone().requires_grad_()
        loss = term(pred, target, box_format, "sum", "auto")
        return torch.autograd.grad(loss, pred)[0]


def _histogram(values: torch.Tensor, edges: np.ndarray) -> dict[str, Any]:
    """Values outside the edges are counted in the first or the last bin."""
    counts = np.histogram(values.numpy().clip(edges[0], edges[-1]), edges)[0]
    median = values.abs().median().item() if len(values) else None
    return {"edges": edges.tolist(), "counts": counts.tolist(), "median_size": median}


def histograms(
    run: Run, seeds: list[Detections], samples: list[Sample], contrasts: list[float]
) -> dict[str, dict[str, Any]]:
    """Histograms over all seeds: the error in ln(w/h), and the loss's absolute gradient times the object's size."""
    size = training_size(run.arguments)
    scales = size / np.array([max(sample.shape) for sample in samples])
    pred, target, image = (torch.cat(parts) for parts in zip(*(_hits(found, scales) for found in seeds), strict=True))
    loss = run.arm.loss or LossSettings(own_kind(run.saved()["model"]))
    grad = _gradients(pred, target, loss.term.at(1), size)
    if loss.contrast_below is not None:
        faint = torch.tensor(contrasts)[image, None] < loss.contrast_below
        grad = grad.where(faint, _gradients(pred, target, loss.other_term.at(1), size))
    sizes = grad.abs() * target[:, 2:4].prod(1, keepdim=True).sqrt()
    shape_error = (pred[:, 2] / pred[:, 3] * target[:, 3] / target[:, 2]).log()
    by_coordinate = {f"gradient {name}": _histogram(sizes[:, i], GRADIENT_EDGES) for i, name in enumerate(COORDINATES)}
    return {"shape error": _histogram(shape_error, SHAPE_EDGES), **by_coordinate}


def hard_images(samples: list[Sample], models: list[Detections]) -> list[int]:
    """The images with the largest error over all models. A missed object or extra box counts 1, a hit 1 - IoU."""
    objects, shortfall = np.array([len(sample.boxes) for sample in samples]), np.zeros(len(samples))
    for found in models:
        image, iou = found.image[found.confident], found.best_iou[found.confident]
        boxes = np.bincount(image, minlength=len(samples))
        shortfall += np.maximum(objects, boxes) - np.bincount(image, iou, len(samples))
    return np.argsort(-shortfall, kind="stable")[:HARD_IMAGES].tolist()
