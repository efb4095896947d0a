"""Reads what older releases stored. The rest of the package sees only today's form.

0.1 wrote no run.json, 0.2 recorded no .npy files, and 0.3 had the same defaults for every model and no written.json.
"""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ultralytics.utils import LOGGER
from ultralytics.utils.files import increment_path

from ..._files import read_versioned
from .arms import Arm, folder_name, loss_name
from .data import Split
from .meter import read_run_record
from .recipe import FILE_CHANGES, changed_arguments, normalized
from .runs import Run


def changes_since_version_1(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """That study.json has the arguments as they were given, with the files' paths and without `cache`."""
    had = {name: ast.literal_eval(text) for name, text in stored["training"].items()}
    files = [f"{name}={had.get(name)}" for name in ("model", "data") if had.get(name) != given[name]]
    return files + changed_arguments(normalized(had), normalized(given | {"cache": False}))


def with_arrays(stored: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
    """A study's or a run's stored recipe. If it has no hash of the .npy files, `newer_files` checks them."""
    return {"arrays": recipe["arrays"]} | stored


def is_unrecorded_run_of(run: Path, arm: Arm) -> bool:
    return run.parent.name == folder_name(arm.generated_name) and (run / "weights" / "last.pt").exists()


def run_record(stored: dict[str, Any], run: Run) -> dict[str, Any]:
    """The record with what it lacks taken from the study. Write it only once the run has been verified."""
    record = with_arrays(stored or {**run.recipe, "sittings": [], "adopted": True}, run.recipe)
    identity = run.arm.loss and run.arm.loss.identity()
    return {"identity": identity} | record if identity else record


def newer_files(run: Run, saved: dict[str, Any], stored: dict[str, Any], training: Split) -> Iterator[str]:
    """Compares dates where no hash is stored. If the images are all newer, they were only copied."""

    def is_newer(file: str | None) -> bool:
        return bool(file and os.path.exists(file) and os.path.getmtime(file) > written)

    written = datetime.fromisoformat(saved["date"]).timestamp()
    if not stored and not all(newer := [is_newer(file) for file in training.files if os.path.exists(file)]):
        if any(newer):
            yield "training images or labels that have changed since"
        if is_newer(run.arguments["model"]):
            yield "an older model file"
    if "arrays" not in stored and any(is_newer(each.array) and not is_newer(each.file) for each in training.samples):
        yield FILE_CHANGES["arrays"]


def predates_model_defaults(project: Path, arm: Arm) -> bool:
    """Whether this arm has a run that 0.3 began. `arm` does not have its model's defaults yet."""
    records = (read_run_record(run.parent) for run in project.glob("*/seed*/run.json"))
    return any(record.get("loss") == loss_name(arm.loss) and not record.get("model_defaults") for record in records)


def set_report_aside(project: Path, names: list[str]) -> None:
    """Moves an older release's report into a folder of its own, since nothing says whether the user has edited it."""
    report = {}
    with suppress(OSError, ValueError):
        report = read_versioned(project / "report.json", 1, 2)
    if "seeds" in report:
        folder = increment_path(project / "earlier_report", mkdir=True)
        for file in (project / name for name in names if "results" in report or not name.endswith((".tex", ".pdf"))):
            if file.exists():
                file.rename(folder / file.name)
        LOGGER.info(f"smoothciou: the report of an older release has been moved to {folder}")
