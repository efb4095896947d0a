"""COCO's AP of a segment model's masks, or of a pose model's keypoints."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core.mask import encode
from ultralytics.utils.ops import scale_masks

from ..study.data import Sample, Split
from .metrics import CURVES, area, precision_and_recall, silent

_OBJECT_SHARE = 0.53  # of a box's area. Ultralytics scales a keypoint's error by this, as YOLO labels have no areas.


def _encoded(mask: Any, shape: tuple[int, int]) -> dict[str, Any]:
    """Scales one mask from the network's input to the image. All masks of a large image could take gigabytes."""
    scaled = scale_masks(mask[None, None].float(), shape)[0, 0] > 0.5
    return encode(np.asfortranarray(scaled.cpu().numpy(), np.uint8))


def _labelled(sample: Sample, task: str) -> Iterable[dict[str, Any]]:
    for box, size, category, points in zip(
        sample.boxes, area(sample.boxes), sample.classes, sample.points, strict=True
    ):
        row = {"category_id": int(category), "bbox": [*box[:2], *(box[2:] - box[:2])], "area": _OBJECT_SHARE * size}
        if task == "segment":
            yield row | {"segmentation": [points.ravel().tolist()]}
        else:
            yield row | {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}


def _predicted(sample: Sample, result: Any, task: str) -> Iterable[dict[str, Any]]:
    for index, (*_, score, category) in enumerate(result.boxes.data.tolist()):
        row = {"category_id": int(category), "score": score, "area": 1.0}
        if task == "segment":
            yield row | {"segmentation": _encoded(result.masks.data[index], sample.shape)}
        else:
            yield row | {"keypoints": [value for x, y in result.keypoints.xy[index].tolist() for value in (x, y, 1)]}


def _coco(split: Split, by_image: Iterable[Iterable[dict[str, Any]]]) -> Any:
    rows = (row | {"image_id": image, "iscrowd": 0} for image, each in enumerate(by_image) for row in each)
    annotations = [row | {"id": at} for at, row in enumerate(rows, 1)]
    images = [{"id": at, "height": each.shape[0], "width": each.shape[1]} for at, each in enumerate(split.samples)]
    return COCO({"images": images, "categories": [{"id": at} for at in split.names], "annotations": annotations})


def task_ap(split: Split, results: Iterable[Any], task: str) -> dict[str, float | None]:
    """AP50, AP75 and AP in percent. `results` holds what Ultralytics predicts for each image of the split."""
    truth = _coco(split, (_labelled(sample, task) for sample in split.samples))
    found = _coco(split, (_predicted(*pair, task) for pair in zip(split.samples, results, strict=True)))
    title, iou_type = ("mask", "segm") if task == "segment" else ("keypoint", "keypoints")
    evaluator = COCOeval_faster(
        truth, found, iou_type, print_function=silent, kpt_oks_sigmas=list(split.keypoint_sigmas)
    )
    precision, _ = precision_and_recall(evaluator)
    parts = zip(("AP50", "AP75", "AP"), (*(precision[at] for at in CURVES.values()), precision), strict=True)
    return {f"{title} {name}": float(part.mean()) if part.size else None for name, part in parts}
