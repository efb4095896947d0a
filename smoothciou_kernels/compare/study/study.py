"""What a study consists of, and the training of its runs."""

import ast
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import ultralytics
from filelock import FileLock, Timeout
from ultralytics.utils import LOGGER
from ultralytics.utils.checks import check_version

from ..._files import check_folder, version_and_content, write_versioned
from ...core import backends
from ...yolo import patch
from ...yolo.arguments import check_training
from ...yolo.training.record import is_finished
from .arms import Arm, loss_name
from .data import check_validation_images, load_split, warnings_about
from .models import Layers, model_digest, starting_model
from .provenance import verified
from .recipe import DEFAULTS, SET_FOR_EACH_RUN, WEIGHTS, changed_arguments, changes, settled
from .runs import Run

FORMAT_VERSION = 2
OLDEST_ULTRALYTICS = "8.4.190"
_TASKS = ("detect", "segment", "pose")
# These decide what is scored, so all arms have the same.
_SHARED = ("data", "split", "task", "classes", "single_cls")


class Study:
    """Checks every setting, the data set and the runs that exist on construction, before anything trains."""

    def __init__(self, project: Path, arms: list[Arm], seeds: int, arguments: dict[str, Any], layers: Layers) -> None:
        if not check_version(ultralytics.__version__, f">={OLDEST_ULTRALYTICS}"):
            raise ValueError(
                f"compare needs Ultralytics {OLDEST_ULTRALYTICS} or later: releases such as 8.3.253 give every seed "
                "the same batches, which would make the intervals too narrow"
            )
        if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
            raise ValueError(f"seeds must be the number of seeds, at least 1, not {seeds!r}")
        _check_arms(arms)
        check_folder(project)
        self.project, self.arms, self.seeds, self.layers = project.resolve(), arms, seeds, layers
        self.given = _checked(arguments)
        self.arguments, model = self._completed(self.given)
        self.split = self.arguments.get("split") or "val"
        self.training, self.scored = load_split(self.arguments, "train"), load_split(self.arguments, self.split)
        if self.split != "val":
            check_validation_images(self.arguments)
        self.warnings = warnings_about({"train": self.training, self.split: self.scored})
        self.recipe = {"training": settled(self.arguments), "model": model, "data": self.training.digest()}
        self.recipe["arrays"] = self.training.arrays_digest()
        plans = [self._plan(arm) for arm in arms]
        # Seed by seed, so that an unfinished study is still balanced.
        self.runs = [
            Run(arm, seed, self.project / arm.folder_name / f"seed{seed}", own, recipe | {"seed": seed})
            for seed in range(seeds)
            for arm, (own, recipe) in zip(arms, plans, strict=True)
        ]
        self._claim_project()
        for warning in self.warnings:
            LOGGER.warning(f"smoothciou: {warning}")

    def _completed(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The arguments with those that the model's file brings, and the model's digest."""
        model = patch(starting_model(arguments))
        if model.task not in _TASKS:
            raise ValueError(f"compare takes detect, segment and pose models, and this is a {model.task} model")
        self.layers.warn_of_clashes(model)
        brought = {name: model.overrides[name] for name in ("imgsz", "single_cls") if name in model.overrides}
        return {"task": model.task, **brought, **arguments}, model_digest(model, arguments)

    def _plan(self, arm: Arm) -> tuple[dict[str, Any], dict[str, Any]]:
        """An arm's arguments and its recipe."""
        arguments, model = _checked(self.arguments | arm.training), self.recipe["model"]
        if {"model", *WEIGHTS} & set(arm.training):
            shared = {name: self.arguments.get(name, DEFAULTS[name]) for name in ("task", "single_cls", "imgsz")}
            arguments, model = self._completed(shared | arguments)
        _refuse_unequal(arm.training)
        return arguments, {**self.recipe, "loss": loss_name(arm.loss), "training": settled(arguments), "model": model}

    def _claim_project(self) -> None:
        path, checkpoints = self.project / "study.json", "*/seed*/weights/last.pt"
        if not any(self.project.glob(checkpoints)):
            _refuse_unequal(self.arguments)  # a study that 0.1 began with them may go on
        self.project.mkdir(parents=True, exist_ok=True)
        with FileLock(self.project / "study.lock"):
            in_use = any(self.project.glob(checkpoints)) or any(map(_is_held, self.project.glob("*/seed*.lock")))
            if in_use and path.exists() and (found := self._changes_since(path)):
                raise ValueError(
                    f"{self.project} holds runs with {', '.join(found)}. Put that back as it was, or name another "
                    "project."
                )
            for run in self.runs:
                run.folder.parent.mkdir(exist_ok=True)
            self.pending = [run for run in self.runs if not self._is_done(run)]
            write_versioned(path, FORMAT_VERSION, self.recipe)

    def _changes_since(self, path: Path) -> list[str]:
        version, stored = _read_study(path)
        if version == FORMAT_VERSION:
            return changes(stored, self.recipe)
        # Version 1 has the arguments as they were given, with the files' paths and without `cache`.
        files = [f"{name}={stored.get(name)}" for name in ("model", "data") if stored.get(name) != self.given[name]]
        return files + changed_arguments(settled(stored), settled(self.given | {"cache": False}))

    def _is_done(self, run: Run) -> bool:
        with suppress(Timeout), FileLock(run.lock, timeout=0):
            return "weights" in (self.record_of(run) or {})
        return False

    def record_of(self, run: Run) -> dict[str, Any] | None:
        """None for a run that has not saved an epoch. It has "weights" once the run is finished."""
        saved = run.saved()
        return saved and verified(run, saved, self.training)

    def train(self, then: Callable[[Run], object]) -> None:
        """Takes one free run after another, and calls `then` on each. Other processes' runs are waited for last."""
        left, paces = list(self.pending), []
        LOGGER.info(f"smoothciou: {len(self.runs) - len(left)} of {len(self.runs)} runs are finished")
        while left:
            run = next((run for run in left if not _is_held(run.lock)), None)
            if run is None:
                LOGGER.info(f"smoothciou: waiting for {left[0].folder}, which another process is training")
            with suppress(Timeout), FileLock((run or left[0]).lock, timeout=0 if run else -1):
                run, started = run or left[0], time.monotonic()
                epochs = self._finish(run)
                left.remove(run)
                if epochs:
                    then(run)
                    paces.append((time.monotonic() - started) / epochs)
                    _tell_time_left(left, sum(paces) / len(paces))

    def _finish(self, run: Run) -> int:
        """Returns how many epochs that took."""
        record = self.record_of(run)
        if record and "weights" in record:
            return 0
        model = model_digest(starting_model(run.arguments), run.arguments)
        training = load_split(self.arguments, "train")
        now = {"model": model, "data": training.digest(), "arrays": training.arrays_digest()}
        if changed := [name for name in now if now[name] != run.recipe[name]]:
            argument = "model" if "model" in changed else "data"
            raise ValueError(f"the files of {argument}= changed while the study was training. Put them back.")
        place = f"run {self.runs.index(run) + 1} of {len(self.runs)}, {run.arm.name}, seed {run.seed}"
        LOGGER.info(f"smoothciou: {place}: {'resuming' if record else 'training'}")
        done = (run.saved() or {"epoch": -1})["epoch"] + 1
        run.train(record, self.layers)
        return max(_epochs(run) - done, 1)


def _epochs(run: Run) -> int:
    return run.arguments.get("epochs", DEFAULTS["epochs"])


def _tell_time_left(left: list[Run], seconds_an_epoch: float) -> None:
    free = [run for run in left if not _is_held(run.lock)]
    waiting = [run for run in free if not ((saved := run.saved()) and is_finished(saved))]
    if waiting:
        processes = 1 + len(left) - len(free)
        span = timedelta(seconds=round(seconds_an_epoch * sum(map(_epochs, waiting)) / processes))
        shared = f" on {processes} processes" if processes > 1 else ""
        LOGGER.info(f"smoothciou: the other {len(waiting)} run(s) will take about {span}{shared}")


def _is_held(lock: Path) -> bool:
    with suppress(Timeout), FileLock(lock, timeout=0):
        return False
    return True


def _read_study(path: Path) -> tuple[int, dict[str, Any]]:
    version, stored = version_and_content(path, 1, FORMAT_VERSION)
    damaged = f"{path} is damaged. Delete it, and each run is checked by itself."
    if not isinstance(stored.get("training"), dict):
        raise ValueError(damaged)
    if version == 1:
        try:
            stored = {name: ast.literal_eval(text) for name, text in stored["training"].items()}
        except (SyntaxError, ValueError) as error:
            raise ValueError(damaged) from error
    return version, stored


def _check_arms(arms: list[Arm]) -> None:
    twins = any((a.loss, a.training) == (b.loss, b.training) for at, a in enumerate(arms) for b in arms[:at])
    if twins or len(arms) < 2:
        raise ValueError(f"a study needs two or more different losses, not {[arm.name for arm in arms]}")
    if len({arm.folder_name.casefold() for arm in arms}) < len(arms):
        raise ValueError(
            f"two of {[arm.name for arm in arms]} would share a folder. An arm's name leaves out `backend`, `scope` "
            "and its files' folders: rename a file, or name the arms with a dict in Python."
        )
    for arm in arms:
        if shared := [name for name in _SHARED if name in arm.training]:
            raise ValueError(f"{arm.name} cannot have its own {shared[0]}=: all arms are scored on the same labels")
        if arm.loss and arm.loss.backend != "auto" and not (status := backends.backends()[arm.loss.backend]).usable:
            raise ValueError(f"backend={arm.loss.backend} cannot run: {status.reasons}")


def _refuse_unequal(arguments: dict[str, Any]) -> None:
    if arguments.get("time"):
        raise ValueError("time= would give a faster arm more epochs: use epochs=")
    if arguments.get("batch", 1) < 1:
        raise ValueError(f"batch={arguments['batch']} would follow the memory that is free at each run: give a number")


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
    for name in ("model", "data"):
        if not isinstance(arguments.get(name), str):
            raise ValueError(f"compare needs {name}=, as `yolo train` takes it")
    for name, value in arguments.items():
        if name in SET_FOR_EACH_RUN or (name == "save" and not value):
            raise ValueError(f"compare does not take {name}={value}")
    if arguments.get("split", "val") not in ("train", "val", "test"):
        raise ValueError(f"split must be val, test or train, not {arguments['split']!r}")
    check_training(arguments)
    files = {name: os.path.abspath(arguments[name]) for name in ("model", "data") if Path(arguments[name]).exists()}
    return arguments | files
