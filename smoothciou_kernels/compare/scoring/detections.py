"""Runs a trained model on the scored images, and pairs each detection with the object that it overlaps most."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ultralytics import RTDETR, YOLO
from ultralytics.utils import TQDM

from ...nms import soft_nms
from ...yolo import use_soft_nms
from ..boxes import from_centres, iou
from ..study.data import Sample, Split
from ..study.runs import Run

CONFIDENT = 0.25
OFFSET_IOU = 0.3


class Detections(NamedTuple):
    """Arrays with one row for each detection. Boxes are as `compare.boxes` describes them."""

    image: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    best_iou: np.ndarray  # the largest IoU with an object of its class, or 0
    best_box: np.ndarray  # the box of that object

    @property
    def confident(self) -> np.ndarray:
        return self.scores >= CONFIDENT

    @property
    def on_target(self) -> np.ndarray:
        return self.best_iou >= OFFSET_IOU


def matched(samples: list[Sample], found: list[np.ndarray]) -> Detections:
    """Pairs detections with objects. `found` has an array for each image, with rows of box, score and class."""
    parts = []
    for image, (sample, rows) in enumerate(zip(samples, found, strict=True)):
        rows = rows.astype(np.float64)
        boxes, scores, classes = rows[:, :-2], rows[:, -2], rows[:, -1].astype(int)
        objects = np.vstack((sample.boxes, np.zeros(boxes.shape[1])))  # so that every image has a best one
        overlaps = np.where(classes[:, None] == np.append(sample.classes, -1), np.nan_to_num(iou(boxes, objects)), 0)
        parts.append((np.full(len(rows), image), boxes, scores, classes, overlaps.max(1), objects[overlaps.argmax(1)]))
    return Detections(*map(np.concatenate, zip(*parts, strict=True)))


def prediction_options(arguments: dict[str, Any], samples: list[Sample]) -> dict[str, Any]:
    """The arguments of `predict`. The default `max_det` leaves room for the most crowded image."""
    crowd = max(len(sample.boxes) for sample in samples)
    names = ("conf", "iou", "max_det", "nms", "agnostic_nms", *(() if arguments.get("single_cls") else ("classes",)))
    given = {name: arguments[name] for name in names if arguments.get(name) is not None}
    return {"conf": 0.001, "max_det": max(300, 3 * crowd)} | given


def _boxes_only(head: Any, _inputs: Any, output: Any) -> torch.Tensor:
    while not isinstance(output, torch.Tensor):
        output = output[0]
    return output[..., :6] if head.end2end else output[:, : 4 + head.nc]


def _detector(checkpoint: Path) -> Any:
    """Loads a model that predicts only boxes. Masks are slow, and Ultralytics drops a box whose mask is empty."""
    model = YOLO(checkpoint)
    if model.task in ("segment", "pose"):
        model.task = model.overrides["task"] = "detect"
        model.model.model[-1].register_forward_hook(_boxes_only)
    return model


def predictions(model: Any, run: Run, split: Split, options: dict[str, Any], title: str) -> Iterator[Any]:
    """Yields Ultralytics' result for each image of the split, and shows the progress under `title`."""
    device = run.arguments.get("device")
    if "," in str(device):  # several GPUs trained it, and one is enough here
        device = str(device).strip("[(").split(",")[0]
    # One image at a time: on a busy machine, NMS's time limit would drop the rest of a batch.
    for sample in TQDM(split.samples, desc=title):
        yield from model.predict(split.pixels(sample.file), verbose=False, device=device, **options)


def _softened(rows: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    classes = None if options.get("agnostic_nms") else rows[:, 5]
    kept, scores = soft_nms(rows[:, :4], rows[:, 4], classes, score_threshold=options["conf"], max_detections=len(rows))
    return torch.cat((rows[kept, :4], scores[:, None], rows[kept, 5:]), 1)[kept >= 0]


def detect(run: Run, split: Split, options: dict[str, Any], soft: bool) -> Detections:
    model = _detector(run.checkpoint)
    afterwards = soft and isinstance(model, RTDETR)  # it has no NMS to replace
    if soft and not afterwards:
        use_soft_nms(model)
    options = {name: options[name] for name in options if not (soft and name == "iou")}  # only NMS has that
    results = predictions(model, run, split, options, "Soft-NMS" if soft else "boxes")
    if model.task == "obb":
        return matched(split.samples, [from_centres(result.obb.data.cpu().double().numpy()) for result in results])
    found = [result.boxes.data.cpu() for result in results]
    return matched(split.samples, [(_softened(rows, options) if afterwards else rows).numpy() for rows in found])
