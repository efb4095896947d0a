"""What a finished run detects in the scored images, and how that meets the labels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou
from ultralytics import YOLO

from ...yolo import use_soft_nms
from ..study.data import Sample, Split
from ..study.runs import Run

CONFIDENT = 0.25
OFFSET_IOU = 0.3


class Detections(NamedTuple):
    """One row for each detection."""

    image: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    best_iou: np.ndarray  # with an object of its class, or 0
    best_box: np.ndarray  # that object

    @classmethod
    def from_lists(cls, columns: list[list[Any]]) -> "Detections":
        image, boxes, scores, classes, best_iou, best_box = (np.array(column, float) for column in columns)
        return cls(
            image.astype(int), boxes.reshape(-1, 4), scores, classes.astype(int), best_iou, best_box.reshape(-1, 4)
        )

    @property
    def confident(self) -> np.ndarray:
        return self.scores >= CONFIDENT

    @property
    def on_target(self) -> np.ndarray:
        return self.best_iou >= OFFSET_IOU


def matched(samples: list[Sample], found: list[np.ndarray]) -> Detections:
    """`found` holds each image's rows of xyxy, score and class."""
    parts = []
    for image, (sample, rows) in enumerate(zip(samples, found, strict=True)):
        rows = rows.astype(np.float64)
        classes, objects = rows[:, 5].astype(int), np.vstack((sample.boxes, [0, 0, 1, 1]))  # the last is "none"
        iou = box_iou(torch.from_numpy(rows[:, :4]), torch.from_numpy(objects)).numpy()
        iou = np.where(classes[:, None] == np.append(sample.classes, -1), np.nan_to_num(iou), 0)
        parts.append((np.full(len(rows), image), rows[:, :4], rows[:, 4], classes, iou.max(1), objects[iou.argmax(1)]))
    return Detections(*map(np.concatenate, zip(*parts, strict=True)))


def prediction_options(arguments: dict[str, Any], samples: list[Sample]) -> dict[str, Any]:
    """What decides a model's detections. The limit on their number leaves room for the most crowded image."""
    crowd = max(len(sample.boxes) for sample in samples)
    names = ("conf", "iou", "max_det", "nms", "agnostic_nms", *(() if arguments.get("single_cls") else ("classes",)))
    given = {name: arguments[name] for name in names if arguments.get(name) is not None}
    return {"conf": 0.001, "max_det": max(300, 3 * crowd)} | given


def _boxes_only(head: Any, _inputs: Any, output: Any) -> torch.Tensor:
    while not isinstance(output, torch.Tensor):
        output = output[0]
    return output[..., :6] if head.end2end else output[:, : 4 + head.nc]


def _detector(checkpoint: Path) -> Any:
    """Without masks or keypoints. Masks would take most of the time, and a box whose mask is empty would be lost."""
    model = YOLO(checkpoint)
    if model.task != "detect":
        model.task = model.overrides["task"] = "detect"
        model.model.model[-1].register_forward_hook(_boxes_only)
    return model


def detect(run: Run, split: Split, options: dict[str, Any], soft: bool) -> Detections:
    model = use_soft_nms(_detector(run.checkpoint)) if soft else _detector(run.checkpoint)
    options = {name: options[name] for name in options if not (soft and name == "iou")}  # that is NMS's threshold
    device = run.arguments.get("device")
    if "," in str(device):  # several GPUs trained it, and one is enough here
        device = str(device).strip("[(").split(",")[0]
    # One image at a time: on a busy machine, NMS's time limit would drop the rest of a batch.
    results = (
        model.predict(split.pixels(each.file), verbose=False, device=device, **options) for each in split.samples
    )
    return matched(split.samples, [result.boxes.data.cpu().numpy() for (result,) in results])
