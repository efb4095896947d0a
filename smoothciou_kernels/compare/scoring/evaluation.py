"""Scores a run, and caches the result in its scores.json until the weights, the data or the settings change."""

from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
from filelock import FileLock
from ultralytics import YOLO
from ultralytics.utils import LOGGER

from ... import __version__
from ..._files import read_versioned, write_versioned
from ..study.data import Split
from ..study.digests import digest, file_digest
from ..study.runs import Run
from .detections import Detections, detect, prediction_options, predictions
from .masks_and_keypoints import task_ap
from .metrics import Scorer
from .overview import at_best_f1, model_size

FORMAT_VERSION = 1


class Evaluator:
    def __init__(self, split: Split) -> None:
        self.split, digests = split, split.digests()
        self.contrasts = [split.contrast(sample.file) for sample in split.samples]
        self.scorer = Scorer(split.samples, split.names, self.contrasts)
        self.basis = [digests["data"], __version__, *map(metadata.version, ("ultralytics", "faster_coco_eval"))]
        if any(sample.array for sample in split.samples):
            self.basis.append(digests["arrays"])
        self.basis += map(str, split.keypoint_sigmas)

    def __call__(self, run: Run) -> dict[str, Any]:
        """Returns the run's "results", the metrics of the "slices" and with "soft_nms", and "confident" detections."""
        options = prediction_options(run.arguments, self.split.samples)
        labels = {name: run.arguments.get(name) for name in ("classes", "single_cls")}
        key = digest([self.basis, file_digest(run.checkpoint), options, labels])
        path, stored = run.folder / "scores.json", {}
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError, ValueError):
                stored = read_versioned(path, FORMAT_VERSION)
            if stored.get("key") != key or "results" not in stored:  # release 0.2 did not compute those
                LOGGER.info(f"smoothciou: scoring {run.arm.name}, seed {run.seed}")
                stored = {"key": key, **self._scores(run, options)}
                write_versioned(path, FORMAT_VERSION, stored)
        box = float, self.split.samples[0].boxes.shape[1]
        types: Any = (int, box, float, int, float, box)  # of the columns of Detections
        return stored | {"confident": Detections(*map(np.fromiter, stored["confident"], types))}

    def _scores(self, run: Run, options: dict[str, Any]) -> dict[str, Any]:
        found, task = detect(run, self.split, options, soft=False), run.arguments["task"]
        slices = self.scorer.score(found)
        ap = {name: slices[0][name] for name in ("AP50", "AP75", "AP")}
        if task in ("segment", "pose"):
            ap |= task_ap(self.split, predictions(YOLO(run.checkpoint), run, self.split, options), task)
        softened = None if task == "obb" else detect(run, self.split, options, soft=True)  # it takes upright boxes
        return {
            "results": at_best_f1(self.split.samples, found) | ap | model_size(run),
            "slices": slices,
            "soft_nms": softened and self.scorer.score(softened, overall_only=True)[0],
            "confident": [np.round(column[found.confident], 4).tolist() for column in found],
        }
