"""Plans a study's runs and trains them. File locks let several processes share the work."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from ultralytics.data.utils import get_split_fraction
from ultralytics.nn.tasks import RTDETRDetectionModel
from ultralytics.utils import LOGGER

from ..._checks import check_choice, check_count
from ..._files import check_folder, version_and_content, write_versioned
from ...yolo import patch
from ...yolo.criterion.criterion import settings_for
from ...yolo.training.record import is_finished
from . import migrations
from .arms import Arm, blaming, check_arms, loss_name
from .data import OUTPUTS, load_split
from .folders import arm_folders
from .models import Layers, model_digest, starting_model
from .ownership import LOCK, check_report_files
from .provenance import verified_record
from .recipe import DEFAULTS, WEIGHTS, changes, checked_arguments, normalized, refuse_unequal_training, without_effect
from .runs import Run

FORMAT_VERSION = 2
MOST_SEEDS = 1000


class _Plan(NamedTuple):
    """What the runs of one arm share."""

    arm: Arm  # with its model's defaults
    arguments: dict[str, Any]
    recipe: dict[str, Any]  # the parts that may differ from the study's
    idle: dict[str, str]  # the arguments that have no effect


class Study:
    """All runs of all arms. The constructor checks the settings, the data set and existing runs, and trains nothing."""

    def __init__(
        self, project: Path, arms: list[Arm], seeds: int, arguments: dict[str, Any], layers: Layers, metric: str = "box"
    ) -> None:
        check_count("seeds", seeds, MOST_SEEDS)
        check_folder(project)
        self.project, self.seeds, self.layers = project.resolve(), seeds, layers
        self.given = checked_arguments(arguments)
        self.arguments, network, model = self._start(self.given)
        self.metric, self.outputs = metric, OUTPUTS.get(self.arguments["task"], ("box",))
        check_choice(f"for this {self.arguments['task']} model, metric", metric, self.outputs)
        plans = [self._plan(arm, network, model) for arm in arms]
        self.arms = [plan.arm for plan in plans]
        check_arms(self.arms)
        self.split = self.arguments.get("split") or "val"
        self.training, self.scored = load_split(self.arguments, "train"), load_split(self.arguments, self.split)
        if self.split != "val" and get_split_fraction(self.arguments.get("fraction", 1.0), "val"):
            load_split(self.arguments, "val", needs_objects=False)  # training reads these too, so check them now
        if self.metric == "keypoint" and not self.scored.with_keypoints().any():
            raise ValueError(f"metric=keypoint needs a labelled keypoint, and the {self.split} split has none")
        splits = {"train": self.training, self.split: self.scored}
        self.warnings = [f"In the {name} split, {text}" for name in splits for text in splits[name].warnings()]
        self.recipe: dict[str, Any] = {"training": normalized(self.arguments), "model": model} | self.training.digests()
        folders = arm_folders(self.project, self.arms, [self.recipe | plan.recipe for plan in plans])
        self._check_effects(plans, {name for name in folders if any(folders[name].glob("seed*/weights/last.pt"))})
        # Seed by seed, so that all arms of an unfinished study have about as many runs.
        self.runs = [
            Run(arm, seed, folders[arm.name] / f"seed{seed}", own, self.recipe | recipe | {"seed": seed})
            for seed in range(seeds)
            for arm, own, recipe, _ in plans
        ]
        self._claim_project()
        for warning in self.warnings:
            LOGGER.warning(f"smoothciou: {warning}")

    def _start(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any, str]:
        """Returns the arguments with those that are stored in the model's file, the network, and the model's hash."""
        model = patch(starting_model(arguments))
        self.layers.warn_of_clashes(model)
        stored = {name: model.overrides[name] for name in ("imgsz", "single_cls") if name in model.overrides}
        return {"task": model.task, **stored, **arguments}, model.model, model_digest(model, arguments)

    def _plan(self, arm: Arm, network: Any, model: str) -> _Plan:
        arguments = checked_arguments(self.arguments | arm.training)
        if {"model", *WEIGHTS} & set(arm.training):
            shared = {name: self.arguments.get(name, DEFAULTS[name]) for name in ("task", "single_cls", "imgsz")}
            arguments, network, model = self._start(shared | arguments)
        refuse_unequal_training(arm.training)
        with blaming(arm.name):
            loss = arm.loss and settings_for(network, arm.options)
        if has_defaults := loss == arm.loss or not migrations.predates_model_defaults(self.project, arm):
            arm = replace(arm, loss=loss)
        recipe = {"loss": loss_name(arm.loss), "training": normalized(arguments), "model": model}
        idle = without_effect(arguments, isinstance(network, RTDETRDetectionModel))
        return _Plan(arm, arguments, recipe | {"model_defaults": has_defaults}, idle)

    def _check_effects(self, plans: list[_Plan], trained: set[str]) -> None:
        """Refuses a new arm whose setting would do nothing. One that is already `trained` is named in the report."""
        for plan in plans:
            if (idle := sorted(plan.idle.keys() & plan.arm.training)) and plan.arm.name not in trained:
                raise ValueError(f"loss={plan.arm.name}: {plan.idle[idle[0]]}")
        for a, b in combinations(plans, 2):
            is_same = DEFAULTS | a.arguments == DEFAULTS | b.arguments and a.arm.loss == b.arm.loss
            if is_same and not {a.arm.name, b.arm.name} <= trained:
                raise ValueError(
                    f"{a.arm.name} and {b.arm.name} are the same: a study needs two or more different losses"
                )
        unused = (name for name in self.given if all(name in plan.idle for plan in plans))
        self.warnings += [plans[0].idle[name] for name in unused if self.given[name] != DEFAULTS[name]]

    def _claim_project(self) -> None:
        """Writes study.json. Raises if the folder has runs, saved or just started, that were trained differently."""
        path, checkpoints = self.project / "study.json", "*/seed*/weights/last.pt"
        if not any(self.project.glob(checkpoints)):
            refuse_unequal_training(self.arguments)  # a study that has runs may continue
        self.project.mkdir(parents=True, exist_ok=True)
        with FileLock(self.project / LOCK):
            in_use = any(self.project.glob(checkpoints)) or any(map(_is_locked, self.project.glob("*/seed*.lock")))
            if path.exists() and (found := ", ".join(self._changes_since(path))) and in_use:
                raise ValueError(
                    f"{self.project} already holds runs that were trained with {found}. All runs of a study must be "
                    "trained alike: undo your change, or start a new study with another project=."
                )
            self.pending = [run for run in self.runs if not self._is_done(run)]
            check_report_files(self.project)
            write_versioned(path, FORMAT_VERSION, self.recipe)

    def _changes_since(self, path: Path) -> list[str]:
        version, stored = version_and_content(path, 1, FORMAT_VERSION)
        try:
            if version == 1:
                return migrations.changes_since_version_1(stored, self.given)
            return changes(migrations.with_arrays(stored, self.recipe), self.recipe)
        except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged. Delete it: each run is then checked by its own files.") from error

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
