"""Scores a run once, and keeps the result in its folder for as long as nothing that it rests on changes."""

from contextlib import suppress
from functools import cached_property
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from ultralytics.utils import LOGGER

from ... import __version__
from ..._files import read_versioned, write_versioned
from ..study.data import Split
from ..study.digests import digest, file_digest
from ..study.runs import Run
from .detections import Detections, detect, prediction_options
from .metrics import Scorer

FORMAT_VERSION = 1


class Scored(NamedTuple):
    slices: list[dict[str, Any]]
    soft_nms: dict[str, Any]
    confident: Detections


class Evaluator:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.basis = [split.digest(), __version__, *map(metadata.version, ("ultralytics", "faster_coco_eval"))]
        if any(sample.array for sample in split.samples):
            self.basis.append(split.arrays_digest())

    @cached_property
    def contrasts(self) -> list[float]:
        return [self.split.contrast(sample.file) for sample in self.split.samples]

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.split.samples, self.split.names, self.contrasts)

    def __call__(self, run: Run) -> Scored:
        options = prediction_options(run.arguments, self.split.samples)
        labels = {name: run.arguments.get(name) for name in ("classes", "single_cls")}
        key = digest([self.basis, file_digest(run.checkpoint), options, labels])
        path, stored = run.folder / "scores.json", {}
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError, ValueError):
                stored = read_versioned(path, FORMAT_VERSION)
            if stored.get("key") != key:
                LOGGER.info(f"smoothciou: scoring {run.arm.name}, seed {run.seed}")
                stored = {"key": key, **self._scores(run, options)}
                write_versioned(path, FORMAT_VERSION, stored)
        return Scored(stored["slices"], stored["soft_nms"], Detections.from_lists(stored["confident"]))

    def _scores(self, run: Run, options: dict[str, Any]) -> dict[str, Any]:
        found, softened = (detect(run, self.split, options, soft) for soft in (False, True))
        return {
            "slices": self.scorer.score(found),
            "soft_nms": self.scorer.score(softened, overall_only=True)[0],
            "confident": [np.round(column[found.confident], 4).tolist() for column in found],
        }
