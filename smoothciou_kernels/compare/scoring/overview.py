"""The figures that papers copy from Ultralytics' log: precision, recall, F1, parameters and GFLOPs."""

import numpy as np
from ultralytics import YOLO
from ultralytics.utils.metrics import ap_per_class
from ultralytics.utils.torch_utils import get_flops, get_num_params

from ..boxes import iou
from ..study.data import Sample
from ..study.runs import Run
from .detections import Detections

_MATCH_IOU = 0.5


def _true_positives(samples: list[Sample], found: Detections) -> np.ndarray:
    """As in COCO: from the highest score down, each detection takes the best object of its class that is still free."""
    correct = np.zeros(len(found.scores), bool)
    candidates = np.flatnonzero(found.best_iou >= _MATCH_IOU)
    free = [np.ones(len(sample.boxes), bool) for sample in samples]
    for row in candidates[np.argsort(-found.scores[candidates], kind="stable")]:
        sample, is_free = samples[found.image[row]], free[found.image[row]]
        overlaps = iou(found.boxes[row, None], sample.boxes)[0]
        overlaps = np.where(is_free & (sample.classes == found.classes[row]), overlaps, 0)
        if overlaps.max() >= _MATCH_IOU:
            correct[row], is_free[overlaps.argmax()] = True, False
    return correct


def at_best_f1(samples: list[Sample], found: Detections) -> dict[str, float]:
    """Means over the classes in percent, at IoU 0.5 and at the confidence threshold with the best mean F1."""
    labels = np.concatenate([sample.classes for sample in samples])
    by_class = ap_per_class(_true_positives(samples, found)[:, None], found.scores, found.classes, labels)[2:5]
    return {
        name: 100 * float(np.mean(each)) for name, each in zip(("precision", "recall", "F1"), by_class, strict=True)
    }


def model_size(run: Run) -> dict[str, float | None]:
    """As in the "summary (fused)" line of `yolo val`, which counts GFLOPs for a 640 x 640 image."""
    network = YOLO(run.checkpoint).model
    network.end2end = run.arguments.get("nms") is False  # fusing removes the head that is not used
    network.fuse(verbose=False)
    return {"parameters": get_num_params(network), "GFLOPs": get_flops(network) or None}  # 0 means that it failed
