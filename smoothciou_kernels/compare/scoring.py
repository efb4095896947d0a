"""AP, recall and the offset rate of one run, overall and by class, aspect ratio and contrast."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from .dataset import Sample
from .detections import Detections

METRICS = ("AP", "AP50", "AP75", "recall", "offset rate")
ASPECT_EDGES = (1, 1.5, 2, 3, math.inf)
_ANY_ASPECT = (0.0, math.inf)
_MAX_DETECTIONS = 100  # for each image and class, as COCO has it


class Slice(NamedTuple):
    by: str
    name: str
    images: tuple[int, ...]
    classes: tuple[int, ...]
    aspects: tuple[float, float] = _ANY_ASPECT

    def holds(self, image: np.ndarray, classes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        ratio = aspect(boxes)
        return (
            np.isin(image, self.images)
            & np.isin(classes, self.classes)
            & (self.aspects[0] <= ratio)
            & (ratio < self.aspects[1])
        )


def aspect(boxes: np.ndarray) -> np.ndarray:
    """Long side over short side, rounded so that a 2:1 label does not fall to either side by chance."""
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
    return (sides.max(1) / sides.min(1)).round(3)


def contrast(file: str) -> float:
    """RMS contrast: the standard deviation of the grey level, which runs from 0 to 1."""
    with Image.open(file) as image:
        if image.mode.startswith("I"):  # 16 bits, which a conversion would clip
            return float(np.asarray(image).std() / 65535)
        return float(np.asarray(image.convert("L")).std() / 255)


def _coco(
    images: int, classes: int, image: np.ndarray, category: np.ndarray, boxes: np.ndarray, scores: np.ndarray
) -> Any:
    # COCO sorts boxes into ranges by their "area", so the aspect ratio takes that place.
    columns = (image.tolist(), category.tolist(), boxes.tolist(), aspect(boxes).tolist(), scores.tolist())
    annotations = [
        {
            "id": row,
            "image_id": i,
            "category_id": c,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": a,
            "score": s,
            "iscrowd": 0,
        }
        for row, (i, c, (x1, y1, x2, y2), a, s) in enumerate(zip(*columns, strict=True), 1)
    ]
    listed = {"images": [{"id": i} for i in range(images)], "categories": [{"id": c} for c in range(classes)]}
    return COCO({**listed, "annotations": annotations})


class Scorer:
    def __init__(self, samples: list[Sample], names: dict[int, str], contrasts: list[float]) -> None:
        self.shape = len(samples), len(names)
        image = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
        classes, boxes = np.concatenate([s.classes for s in samples]), np.concatenate([s.boxes for s in samples])
        self.truth = _coco(*self.shape, image, classes, boxes, np.ones(len(boxes)))
        whole = Slice("all", "all", tuple(range(len(samples))), tuple(range(len(names))))
        slices = [whole, *(whole._replace(by="class", name=str(name), classes=(c,)) for c, name in names.items())]
        for low, high in pairwise(ASPECT_EDGES):
            name = f"{low} to {high}" if high < math.inf else f"{low} and over"
            slices.append(whole._replace(by="aspect ratio", name=name, aspects=(low, high)))
        for third in np.array_split(np.argsort(contrasts, kind="stable"), min(3, len(samples))):
            name = f"{contrasts[third[0]]:.3f} to {contrasts[third[-1]]:.3f}"
            slices.append(whole._replace(by="contrast", name=name, images=tuple(sorted(third.tolist()))))
        counts = [int(part.holds(image, classes, boxes).sum()) for part in slices]
        self.slices = [(part, count) for part, count in zip(slices, counts, strict=True) if count]

    def score(self, found: Detections, overall_only: bool = False) -> list[dict[str, float | None]]:
        """For each slice the metrics in percent. The offset rate is None without a confident detection."""
        detected = _coco(*self.shape, found.image, found.classes, found.boxes, found.scores)
        shapes, rows = np.where(found.on_target[:, None], found.best_box, found.boxes), []
        for part, _ in self.slices[: 1 if overall_only else None]:
            evaluator = COCOeval_faster(self.truth, detected, "bbox", print_function=lambda *_: None)
            settings = evaluator.params
            settings.imgIds, settings.catIds, settings.maxDets = (
                list(part.images),
                list(part.classes),
                [_MAX_DETECTIONS],
            )
            settings.areaRng, settings.areaRngLbl = [[part.aspects[0], min(part.aspects[1], 1e300) - 1e-6]], ["all"]
            evaluator.evaluate()
            evaluator.accumulate()
            precision, recall = evaluator.eval["precision"], evaluator.eval["recall"]
            # -1 marks a class without objects; IoU thresholds run from 0.5 in steps of 0.05.
            values: list[float | None] = [
                100 * float(x[x >= 0].mean()) for x in (precision, precision[0], precision[5], recall)
            ]
            missed = ~found.on_target[found.confident & part.holds(found.image, found.classes, shapes)]
            values.append(100 * float(missed.mean()) if len(missed) else None)
            rows.append(dict(zip(METRICS, values, strict=True)))
        return rows
