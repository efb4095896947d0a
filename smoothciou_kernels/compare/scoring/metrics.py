"""Computes one run's AP, recall and offset rate: overall, and by class, size, aspect ratio and contrast."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from ..boxes import iou, is_oriented, sides
from ..study.data import Sample
from .detections import Detections

METRICS = ("AP", "AP50", "AP75", "recall", "offset rate")
ASPECT_EDGES = (1, 1.5, 2, 3, math.inf)
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}  # COCO's, in square pixels
CURVES = {"IoU 0.5": 0, "IoU 0.75": 5}  # COCO's thresholds run from 0.5 in steps of 0.05

Measure = Callable[[np.ndarray], np.ndarray]


def result_name(output: str, metric: str) -> str:
    """Its key among a run's results, such as "mask AP50". For boxes it is only "AP50"."""
    return f"{output} {metric}".removeprefix("box ")


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(sides(boxes), 1e-6)


def aspect(boxes: np.ndarray) -> np.ndarray:
    """The long side divided by the short side. It is rounded so that a 2:1 label always falls in the same slice."""
    return (_sides(boxes).max(1) / _sides(boxes).min(1)).round(3)


def area(boxes: np.ndarray) -> np.ndarray:
    return _sides(boxes).prod(1).round(1)


class Slice(NamedTuple):
    """A part of the objects: those in these images and classes whose `measure` lies `between` two values."""

    by: str
    name: str
    images: tuple[int, ...]
    classes: tuple[int, ...]
    measure: Measure = area
    between: tuple[float, float] = (0, math.inf)

    def holds(self, image: np.ndarray, classes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        value, (low, high) = self.measure(boxes), self.between
        return np.isin(image, self.images) & np.isin(classes, self.classes) & (low <= value) & (value < high)


def _all_slices(names: dict[int, str], contrasts: list[float]) -> list[Slice]:
    whole = Slice("all", "all", tuple(range(len(contrasts))), tuple(range(len(names))))
    slices = [whole, *(whole._replace(by="size", name=name, between=span) for name, span in SIZES.items())]
    slices += [whole._replace(by="class", name=str(name), classes=(c,)) for c, name in names.items()]
    for low, high in pairwise(ASPECT_EDGES):
        name = f"{low} to {high}" if high < math.inf else f"{low} and over"
        slices.append(whole._replace(by="aspect ratio", name=name, measure=aspect, between=(low, high)))
    for third in np.array_split(np.argsort(contrasts, kind="stable"), min(3, len(contrasts))):
        name = f"{contrasts[third[0]]:.3f} to {contrasts[third[-1]]:.3f}"
        slices.append(whole._replace(by="contrast", name=name, images=tuple(sorted(third.tolist()))))
    return slices


class _GivenOverlaps(COCOeval_faster):
    """In the mode "keypoints" it matches by `given`. That is the one mode that can ignore an ordinary object."""

    given: dict[tuple[int, int], np.ndarray]

    def computeOks(self, image: int, category: int) -> Any:
        return self.given.get((image, category), [])


class Scorer:
    """Objects that are not `counted` are ignored, and so are the detections that match them."""

    def __init__(
        self, samples: list[Sample], names: dict[int, str], contrasts: list[float], counted: Any = True
    ) -> None:
        self.samples, self.shape = samples, (len(samples), len(names))
        image = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
        classes, boxes = np.concatenate([s.classes for s in samples]), np.concatenate([s.boxes for s in samples])
        self.truth: dict[Measure, Any] = {
            by: self._coco(by, image, classes, boxes, num_keypoints=np.ones(len(boxes), int) * counted)
            for by in (area, aspect)
        }
        sizes = ((part, (part.holds(image, classes, boxes) & counted).sum()) for part in _all_slices(names, contrasts))
        self.slices = [(part, int(objects)) for part, objects in sizes if objects]

    def _coco(self, by: Measure, image: np.ndarray, classes: np.ndarray, boxes: np.ndarray, **columns: Any) -> Any:
        # COCO can select boxes only by "area", so the aspect ratio is passed under that name too.
        columns |= {"image_id": image, "category_id": classes, "area": by(boxes)}
        columns["bbox"] = np.hstack((boxes[:, :2], sides(boxes)))
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        annotations = [dict(zip(columns, row, strict=True), id=at, iscrowd=0) for at, row in enumerate(rows, 1)]
        images, categories = ([{"id": index} for index in range(count)] for count in self.shape)
        return COCO({"images": images, "categories": categories, "annotations": annotations})

    def _by_class(self, found: Detections, overlaps: list[np.ndarray] | None) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields the overlaps for each image and class, with the detections from the highest score down."""
        for image, sample in enumerate(self.samples):
            rows = slice(*np.searchsorted(found.image, (image, image + 1)))
            order = np.argsort(-found.scores[rows], kind="stable")
            whole = overlaps[image] if overlaps else iou(found.boxes[rows], sample.boxes)
            for each in set(sample.classes.tolist()):
                yield (image, each), whole[order[found.classes[rows][order] == each]][:, sample.classes == each]

    def score(
        self, found: Detections, overall_only: bool = False, overlaps: list[np.ndarray] | None = None
    ) -> list[dict[str, Any]]:
        """Returns each slice's metrics, in percent. The first slice also has the precision at COCO's 101 recalls.

        Detections are matched by their boxes' IoU, or by each image's `overlaps` (detections, objects).
        """
        slices = [part for part, _ in self.slices[: 1 if overall_only else None]]
        measures = {part.measure for part in slices}
        detected = {by: self._coco(by, found.image, found.classes, found.boxes, score=found.scores) for by in measures}
        shapes, rows = np.where(found.on_target[:, None], found.best_box, found.boxes), []
        given = dict(self._by_class(found, overlaps)) if overlaps or is_oriented(found.boxes) else {}
        for part in slices:
            sets, mode = (self.truth[part.measure], detected[part.measure]), "keypoints" if given else "bbox"
            evaluator = _GivenOverlaps(*sets, mode, print_function=lambda *_: None)
            evaluator.given = given
            precision, recall = _precision_and_recall(evaluator, part)
            missed = ~found.on_target[found.confident & part.holds(found.image, found.classes, shapes)]
            values = [float(x.mean()) for x in (precision, *(precision[at] for at in CURVES.values()), recall)]
            offset = 100 * float(missed.mean()) if len(missed) else None
            row: dict[str, Any] = dict(zip(METRICS, (*values, offset), strict=True), detections=len(missed))
            if part.by == "all":
                row["precision"] = {name: precision[at].mean(1).tolist() for name, at in CURVES.items()}
            rows.append(row)
        return rows


def _precision_and_recall(evaluator: Any, part: Slice) -> tuple[np.ndarray, np.ndarray]:
    """Returns precision (IoU, recall, class) and recall (IoU, class) in percent, for the classes with objects."""
    settings, (low, high) = evaluator.params, part.between
    settings.imgIds, settings.catIds = list(part.images), list(part.classes)
    settings.maxDets = [len(evaluator.cocoDt.anns) + 1]  # COCO's limit of 100 would miss objects in a crowd
    settings.areaRng, settings.areaRngLbl = [[low, min(high, 1e300) - 1e-6]], ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    precision, recall = evaluator.eval["precision"][..., 0, 0], evaluator.eval["recall"][..., 0, 0]
    present = recall[0] >= 0
    return 100 * precision[..., present], 100 * recall[..., present]
