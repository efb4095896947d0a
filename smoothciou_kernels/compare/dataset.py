"""A data set's images and labels, read by Ultralytics just as training reads them."""

from typing import Any, NamedTuple

import numpy as np
from ultralytics.data.dataset import YOLODataset


class Sample(NamedTuple):
    file: str
    boxes: np.ndarray  # (objects, 4): xyxy in pixels
    classes: np.ndarray


def load_split(data: dict[str, Any], split: str) -> list[Sample]:
    samples = []
    for label in YOLODataset(img_path=data[split], data=data, augment=False, prefix=f"{split}: ").labels:
        centre, size = np.split(label["bboxes"].astype(np.float64) * (label["shape"][::-1] * 2), 2, axis=1)
        boxes = np.concatenate((centre - size / 2, centre + size / 2), axis=1)
        samples.append(Sample(label["im_file"], boxes, label["cls"].reshape(-1).astype(int)))
    if not any(len(sample.boxes) for sample in samples):
        raise ValueError(f"the {split} split, {data[split]}, has no labelled object")
    return samples
