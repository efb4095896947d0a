"""The figures behind the report's plots. All are taken after training, from its logs and the final weights."""

import csv
from typing import Any

import numpy as np
import torch

from ..functional import box_loss_and_grad
from ..yolo.settings import LossSettings
from .dataset import Sample
from .detections import Detections
from .runs import Run

COORDINATES = ("x", "y", "w", "h")
SHAPE_EDGES = np.linspace(-0.8, 0.8, 41)
GRADIENT_EDGES = np.logspace(-3, 1, 41)
HARD_IMAGES = 4


def loss_curves(run: Run) -> dict[str, dict[int, float]]:
    """Each logged loss by epoch. Ultralytics logs 0 for a validation that it skipped."""
    curves: dict[str, dict[int, float]] = {}
    with (run.folder / "results.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            for name, value in row.items():
                if name and name.endswith("_loss") and value and 0 < float(value) < np.inf:
                    curves.setdefault(name, {})[int(row["epoch"])] = float(value)
    return curves


def _hits(found: Detections) -> tuple[torch.Tensor, torch.Tensor]:
    """The confident detections that meet an object, and those objects, as cxcywh."""
    rows = found.confident & found.on_target
    pred, target = (
        torch.from_numpy(np.hstack(((boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2])))
        for boxes in (found.boxes[rows], found.best_box[rows])
    )
    return pred, target


def _histogram(values: torch.Tensor, edges: np.ndarray) -> dict[str, Any]:
    """The outer bins take what lies beyond them."""
    counts = np.histogram(values.numpy().clip(edges[0], edges[-1]), edges)[0]
    median = values.abs().median().item() if len(values) else None
    return {"edges": edges.tolist(), "counts": counts.tolist(), "median_size": median}


def histograms(run: Run, seeds: list[Detections]) -> dict[str, dict[str, Any]]:
    """The error in ln(w/h), and the size of this loss's gradient times the object's size, over all seeds."""
    pred, target = (torch.cat(parts) for parts in zip(*map(_hits, seeds), strict=True))
    loss = run.arm.loss or LossSettings("ciou")
    options: dict[str, Any] = {"kind": loss.kind, "eps_shape": loss.eps_shape, "diagonal": loss.diagonal}
    _, grad = box_loss_and_grad(
        pred, target, box_format="cxcywh", reduction="sum", lambda_dist=loss.lambda_at(1, 2), **options
    )
    sizes = grad.abs() * target[:, 2:].prod(1, keepdim=True).sqrt()
    shape_error = (pred[:, 2] / pred[:, 3] * target[:, 3] / target[:, 2]).log()
    by_coordinate = {f"gradient {name}": _histogram(sizes[:, i], GRADIENT_EDGES) for i, name in enumerate(COORDINATES)}
    return {"shape error": _histogram(shape_error, SHAPE_EDGES), **by_coordinate}


def hard_images(samples: list[Sample], models: list[Detections]) -> list[int]:
    """Where the models together fall furthest short: an object not found, a stray box and 1 - IoU each count."""
    objects, shortfall = np.array([len(sample.boxes) for sample in samples]), np.zeros(len(samples))
    for found in models:
        image, iou = found.image[found.confident], found.best_iou[found.confident]
        boxes = np.bincount(image, minlength=len(samples))
        shortfall += np.maximum(objects, boxes) - np.bincount(image, iou, len(samples))
    return np.argsort(-shortfall, kind="stable")[:HARD_IMAGES].tolist()
