"""Chooses each arm's folder. An arm that has been renamed keeps the folder that already holds its runs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._files import read_versioned
from ...yolo.training.record import FILE_NAME, FILE_VERSION
from .arms import Arm, folder_name
from .meter import read_run_record
from .migrations import is_unrecorded_run_of, with_arrays
from .recipe import changes


def _is_run_of(run: Path, arm: Arm, recipe: dict[str, Any]) -> bool:
    """Decides from the small files alone. The run is verified in full later."""
    with suppress(OSError, ValueError):
        record = read_run_record(run)
        if not record:
            return is_unrecorded_run_of(run, arm)
        if changes(with_arrays(record, recipe) | {"seed": None}, recipe):
            return False
        if arm.loss is None or run.parent.name in map(folder_name, (arm.name, arm.generated_name)):
            return True
        # Arms with equal recipes can still differ in these.
        trained = read_versioned(run / FILE_NAME, 1, FILE_VERSION)
        same_function = "identity" not in record or arm.loss.has_identity(record["identity"])
        return same_function and (trained.get("backend"), trained.get("scope")) == (arm.loss.backend, arm.loss.scope)
    return False


def arm_folders(project: Path, arms: list[Arm], recipes: list[dict[str, Any]]) -> dict[str, Path]:
    """Returns the folder for each arm's name."""
    runs, folders = sorted(run for run in project.glob("*/seed*") if run.is_dir()), {}
    holding = {
        arm.name: [run.parent for run in runs if _is_run_of(run, arm, recipe)]
        for arm, recipe in zip(arms, recipes, strict=True)
    }
    for name in holding:
        if project / folder_name(name) in holding[name]:
            folders[name] = project / folder_name(name)
    for name in holding:
        if free := [folder for folder in holding[name] if folder not in folders.values()]:
            folders.setdefault(name, free[0])
    for name in (name for name in holding if name not in folders):
        new = folder_name(name)
        while new.casefold() in {folder.name.casefold() for folder in folders.values()}:  # a renamed arm has it
            new += "_"
        folders[name] = project / new
    return folders
