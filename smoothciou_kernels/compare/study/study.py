"""Plans a study's runs and trains them. File locks let several processes share the work."""

import ast
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import ultralytics
from filelock import FileLock, Timeout
from ultralytics.data.utils import get_split_fraction
from ultralytics.utils import LOGGER
from ultralytics.utils.checks import check_version

from ..._files import check_folder, version_and_content, write_versioned
from ...yolo import patch
from ...yolo.criterion.criterion import check_model
from ...yolo.training.record import is_finished
from .arms import Arm, check_arms, loss_name
from .data import load_split
from .folders import arm_folders
from .models import Layers, model_digest, starting_model
from .provenance import verified_record
from .recipe import (
    DEFAULTS,
    WEIGHTS,
    changed_arguments,
    changes,
    checked_arguments,
    normalized,
    refuse_unequal_training,
)
from .runs import Run

FORMAT_VERSION = 2
OLDEST_ULTRALYTICS = "8.4.190"


class Study:
    """All runs of all arms. The constructor checks the settings, the data set and existing runs, and trains nothing."""

    def __init__(self, project: Path, arms: list[Arm], seeds: int, arguments: dict[str, Any], layers: Layers) -> None:
        if not check_version(ultralytics.__version__, f">={OLDEST_ULTRALYTICS}"):
            raise ValueError(
                f"compare needs Ultralytics {OLDEST_ULTRALYTICS} or later. Older releases, such as 8.3.253, give every "
                "seed the same batches, which would make the confidence intervals too narrow."
            )
        if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
            raise ValueError(f"seeds must be the number of runs for each arm, at least 1, not {seeds!r}")
        check_arms(arms)
        check_folder(project)
        self.project, self.arms, self.seeds, self.layers = project.resolve(), arms, seeds, layers
        self.given = checked_arguments(arguments)
        self.arguments, model = self._with_model_defaults(self.given, [a for a in arms if "model" not in a.training])
        self.split = self.arguments.get("split") or "val"
        self.training, self.scored = load_split(self.arguments, "train"), load_split(self.arguments, self.split)
        if self.split != "val" and get_split_fraction(self.arguments.get("fraction", 1.0), "val"):
            load_split(self.arguments, "val", needs_objects=False)  # training reads these too, so check them now
        splits = {"train": self.training, self.split: self.scored}
        self.warnings = [f"In the {name} split, {text}" for name in splits for text in splits[name].warnings()]
        self.recipe: dict[str, Any] = {"training": normalized(self.arguments), "model": model} | self.training.digests()
        plans = [(arm, *self._plan(arm)) for arm in arms]
        folders = arm_folders(self.project, arms, [recipe for _, _, recipe in plans])
        # Seed by seed, so that all arms of an unfinished study have about as many runs.
        self.runs = [
            Run(arm, seed, folders[arm.name] / f"seed{seed}", own, recipe | {"seed": seed})
            for seed in range(seeds)
            for arm, own, recipe in plans
        ]
        self._claim_project()
        for warning in self.warnings:
            LOGGER.warning(f"smoothciou: {warning}")

    def _with_model_defaults(self, arguments: dict[str, Any], arms: list[Arm]) -> tuple[dict[str, Any], str]:
        """Adds the arguments that are stored in the model's file. Also returns the model's hash."""
        model = patch(starting_model(arguments))
        for arm in arms:
            check_model(model.model, arm.loss)
        self.layers.warn_of_clashes(model)
        stored = {name: model.overrides[name] for name in ("imgsz", "single_cls") if name in model.overrides}
        return {"task": model.task, **stored, **arguments}, model_digest(model, arguments)

    def _plan(self, arm: Arm) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the arm's training arguments and its recipe."""
        arguments, model = checked_arguments(self.arguments | arm.training), self.recipe["model"]
        if {"model", *WEIGHTS} & set(arm.training):
            shared = {name: self.arguments.get(name, DEFAULTS[name]) for name in ("task", "single_cls", "imgsz")}
            arguments, model = self._with_model_defaults(shared | arguments, [arm])
        refuse_unequal_training(arm.training)
        return arguments, self.recipe | {"loss": loss_name(arm.loss), "training": normalized(arguments), "model": model}

    def _claim_project(self) -> None:
        """Writes study.json. Raises if the folder has runs, saved or just started, that were trained differently."""
        path, checkpoints = self.project / "study.json", "*/seed*/weights/last.pt"
        if not any(self.project.glob(checkpoints)):
            refuse_unequal_training(self.arguments)  # release 0.1 allowed it, and its studies may continue
        self.project.mkdir(parents=True, exist_ok=True)
        with FileLock(self.project / "study.lock"):
            in_use = any(self.project.glob(checkpoints)) or any(map(_is_locked, self.project.glob("*/seed*.lock")))
            if in_use and path.exists() and (found := ", ".join(self._changes_since(path))):
                raise ValueError(
                    f"{self.project} already holds runs that were trained with {found}. All runs of a study must be "
                    "trained alike: undo your change, or start a new study with another project=."
                )
            self.pending = [run for run in self.runs if not self._is_done(run)]
            write_versioned(path, FORMAT_VERSION, self.recipe)

    def _changes_since(self, path: Path) -> list[str]:
        version, stored = version_and_content(path, 1, FORMAT_VERSION)
        try:
            if version == FORMAT_VERSION:
                return changes(stored, self.recipe)
            # Version 1 has the arguments as they were given, with the files' paths and without `cache`.
            stored = {name: ast.literal_eval(text) for name, text in stored["training"].items()}
        except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged. Delete it: each run is then checked by its own files.") from error
        files = [f"{name}={stored.get(name)}" for name in ("model", "data") if stored.get(name) != self.given[name]]
        return files + changed_arguments(normalized(stored), normalized(self.given | {"cache": False}))

    def _is_done(self, run: Run) -> bool:
        run.folder.parent.mkdir(exist_ok=True)
        with suppress(Timeout), FileLock(run.lock, timeout=0):
            return "weights" in verified_record(run, run.saved(), self.training)
        return False

    def train(self, then: Callable[[Run], object]) -> None:
        """Trains each unfinished run and calls `then` on it. At the end it waits for the runs of other processes."""
        left, seconds_per_epoch = list(self.pending), []
        LOGGER.info(f"smoothciou: {len(self.runs) - len(left)} of {len(self.runs)} runs are finished")
        while left:
            free = [run for run in left if not _is_locked(run.lock)]
            run = (free or left)[0]
            if not free:
                LOGGER.info(f"smoothciou: waiting for {run.folder}, which another process is training")
            with suppress(Timeout), FileLock(run.lock, timeout=0 if free else -1):
                started, epochs = time.monotonic(), self._finish(run)
                left.remove(run)
                if epochs:
                    then(run)
                    seconds_per_epoch.append((time.monotonic() - started) / epochs)
                    _log_time_left(left, sum(seconds_per_epoch) / len(seconds_per_epoch))

    def _finish(self, run: Run) -> int:
        """Trains the run to its end, and returns how many epochs that took."""
        record = verified_record(run, run.saved(), self.training)
        if "weights" in record:
            return 0
        now = {"model": model_digest(starting_model(run.arguments), run.arguments)}
        for name, value in (now | load_split(self.arguments, "train").digests()).items():
            if value != run.recipe[name]:
                argument = "model" if name == "model" else "data"
                raise ValueError(f"the files of {argument}= changed while the study was training. Put them back.")
        place = f"run {self.runs.index(run) + 1} of {len(self.runs)}, {run.arm.name}, seed {run.seed}"
        LOGGER.info(f"smoothciou: {place}: {'resuming' if record else 'training'}")
        done = run.saved().get("epoch", -1) + 1
        run.train(record, self.layers)
        return max(run.argument("epochs") - done, 1)


def _log_time_left(left: list[Run], seconds_per_epoch: float) -> None:
    free = [run for run in left if not _is_locked(run.lock)]
    if epochs := [run.argument("epochs") for run in free if not ((saved := run.saved()) and is_finished(saved))]:
        processes = 1 + len(left) - len(free)
        span = timedelta(seconds=round(seconds_per_epoch * sum(epochs) / processes))
        shared = f" on {processes} processes" if processes > 1 else ""
        LOGGER.info(f"smoothciou: the other {len(epochs)} run(s) will take about {span}{shared}")


def _is_locked(lock: Path) -> bool:
    with suppress(Timeout), FileLock(lock, timeout=0):
        return False
    return True
