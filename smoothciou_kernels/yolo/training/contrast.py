"""Measures contrast on the images that a sample is made from, before mosaic, padding and jitter change it."""

import statistics
from typing import Any

import numpy as np
import torch

from ...detection import image_contrast

KEY = "contrast"


def contrast_of(image: np.ndarray) -> float:
    """What `contrast_below` is compared with. `image` is (height, width, channels), from 0 to 255."""
    return image_contrast(torch.from_numpy(image / 255).movedim(2, 0)[None]).item()


class _Sources:
    """Sees each image that the data set loads. It is a class so that it can be pickled for the loader's workers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.known: dict[int, float] = {}
        self.in_sample: list[float] = []

    def load(self, index: int) -> dict[str, Any]:
        loaded = type(self.dataset).get_image_and_label(self.dataset, index)
        if index not in self.known:
            self.known[index] = contrast_of(loaded["img"])
        self.in_sample.append(self.known[index])
        return loaded

    def samples(self, indices: list[int]) -> list[dict[str, Any]]:
        found = []
        for index in indices:
            self.in_sample.clear()
            sample = self.dataset[index]
            found.append(sample | {KEY: statistics.fmean(self.in_sample)})
        return found


def with_contrast(dataset: Any) -> Any:
    """Adds each sample's contrast, under KEY, to the batches of this Ultralytics data set."""
    if hasattr(type(dataset), "get_image_and_label"):
        sources = _Sources(dataset)
        dataset.get_image_and_label, dataset.__getitems__ = sources.load, sources.samples
    return dataset
