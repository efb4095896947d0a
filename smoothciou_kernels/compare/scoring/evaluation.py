"""Scores a run, and caches the result in its scores.json until the weights, the data or the settings change."""

from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
from filelock import FileLock
from ultralytics import YOLO
from ultralytics.utils import LOGGER

from ... import __version__
from ..._files import read_versioned, write_versioned
from ..boxes import is_oriented
from ..study.data import Split
from ..study.digests import digest, file_digest
from ..study.runs import Run
from .detections import CONFIDENT, Detections, detect, matched, prediction_options, predictions
from .masks_and_keypoints import overlaps
from .metrics import Scorer, result_name
from .overview import at_best_f1, model_size

FORMAT_VERSION = 2


class Evaluator:
    def __init__(self, split: Split, outputs: tuple[str, ...]) -> None:
        self.split, digests = split, split.digests()
        self.contrasts = [split.contrast(sample.file) for sample in split.samples]
        counted = {output: split.with_keypoints() if output == "keypoint" else True for output in outputs}
        self.scorers = {name: Scorer(split.samples, split.names, self.contrasts, counted[name]) for name in outputs}
        self.basis = [digests["data"], digests["arrays"], FORMAT_VERSION, __version__, *split.keypoint_sigmas]
        self.basis += map(metadata.version, ("ultralytics", "faster_coco_eval"))

    def __call__(self, run: Run) -> dict[str, Any]:
        """Returns the run's "results", each output's "slices", the metrics with "soft_nms", and "confident" boxes."""
        options = prediction_options(run.arguments, self.split.samples)
        labels = {name: run.arguments.get(name) for name in ("classes", "single_cls")}
        key = digest([self.basis, file_digest(run.checkpoint), options, labels])
        path = run.folder / "scores.json"
        with FileLock(path.with_suffix(".lock")):
            stored = read_versioned(path, 1, FORMAT_VERSION) if path.exists() else {}
            if stored.get("key") != key:
                LOGGER.info(f"smoothciou: scoring {run.arm.name}, seed {run.seed}")
                stored = {"key": key, **self._scores(run, options)}
                write_versioned(path, FORMAT_VERSION, stored)
        box = float, self.split.samples[0].boxes.shape[1]
        types: Any = (int, box, float, int, float, box)  # of the columns of Detections
        return stored | {"confident": Detections(*map(np.fromiter, stored["confident"], types))}

    def _scores(self, run: Run, options: dict[str, Any]) -> dict[str, Any]:
        found, boxes = detect(run, self.split, options, soft=False), self.scorers["box"]
        slices = {name: self._slices(run, options, name) for name in self.scorers if name != "box"}
        slices = {"box": boxes.score(found)} | slices
        results: dict[str, Any] = dict(at_best_f1(self.split.samples, found))
        for output, rows in slices.items():
            results |= {result_name(output, name): rows[0][name] if rows else None for name in ("AP50", "AP75", "AP")}
        softened = None if is_oriented(found.boxes) else detect(run, self.split, options, soft=True)
        return {
            "results": results | model_size(run),
            "slices": slices,
            "soft_nms": softened and boxes.score(softened, overall_only=True)[0],
            "confident": [np.round(column[found.confident], 4).tolist() for column in found],
        }

    def _slices(self, run: Run, options: dict[str, Any], output: str) -> list[dict[str, Any]]:
        """The slices for masks or keypoints. Only one image's masks are held at a time."""
        samples, boxes, fits = self.split.samples, [], []
        results = predictions(YOLO(run.checkpoint), run, self.split, options, f"{output}s")
        for sample, result in zip(samples, results, strict=True):
            boxes.append(result.boxes.data.cpu().numpy())
            fits.append(overlaps(sample, result, self.split.keypoint_sigmas))
        return self.scorers[output].score(matched(samples, boxes), overlaps=fits)

    def shapes(self, run: Run, images: list[int]) -> list[list[tuple[int, np.ndarray]]]:
        """For each of these images, the class and the outline or keypoints of each confident detection."""
        split = replace(self.split, samples=[self.split.samples[image] for image in images])
        options = prediction_options(run.arguments, self.split.samples)
        options["conf"], found = max(options["conf"], CONFIDENT), []
        for result in predictions(YOLO(run.checkpoint), run, split, options, "hard images"):
            points = (
                result.masks.xy if result.masks else result.keypoints.data.cpu().numpy() if result.keypoints else ()
            )
            found.append(list(zip(result.boxes.cls.int().tolist(), points, strict=True)))
        return found
