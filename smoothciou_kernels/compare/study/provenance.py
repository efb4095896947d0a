"""Verifies that the run in a folder was trained as the study asks, so that a report never scores another run."""

from pathlib import Path
from typing import Any

from ...yolo.training.record import is_finished, read_record
from . import migrations
from .arms import STOCK
from .data import Split
from .digests import file_digest
from .meter import read_run_record, write_run_record
from .ownership import check_unused
from .recipe import DEFAULTS, WEIGHTS, changed_arguments, changes, normalized, training_size
from .runs import Run

_LARGEST_STRIDE = 64


def verified_record(run: Run, saved: dict[str, Any], training: Split) -> dict[str, Any]:
    """Returns the run's record, or raises if the run was trained differently. `saved` is its checkpoint.

    The record is empty if no epoch has been saved, and has the key "weights" once the run is finished.
    """
    if not saved:
        check_unused(run.folder)
        return {}
    stored, weights, loss = read_run_record(run.folder), file_digest(run.checkpoint), run.arm.loss
    record = migrations.run_record(stored, run)
    found = [*changes(record, run.recipe), *migrations.newer_files(run, saved, stored, training)]
    if "weights" not in stored:
        found += _changes_in_checkpoint(run, saved, stored)
    elif stored["weights"] != weights:
        found.append("a last.pt that was replaced after training")
    elif "identity" in record and not found:
        found += _changed_loss(run, saved)
    found += _renamed_classes(run, saved, training)[:1]
    if loss and "identity" in stored and not loss.has_identity(stored["identity"]):
        found.append(f"an earlier formula for {loss.name}")
    if found:
        raise ValueError(
            f"{run.folder} does not fit this study: it holds a run with {', '.join(dict.fromkeys(found))}. Undo your "
            "change, delete that folder to train the run again, or start a new study with another project=."
        )
    if is_finished(saved):
        record["weights"] = weights
    if record != stored:
        write_run_record(run.folder, record)
    return record


def _changes_in_checkpoint(run: Run, saved: dict[str, Any], record: dict[str, Any]) -> list[str]:
    had = {name: value for name, value in saved["train_args"].items() if name in DEFAULTS}
    wanted = {name: run.argument(name) for name in had}
    adjusted = {name: wanted[name] for name in had if _is_adjusted(name, had, wanted)}
    found = changed_arguments(normalized(had | adjusted), normalized(wanted)) + _changed_loss(run, saved)
    if had["seed"] != run.seed:
        found.append(f"seed={had['seed']}")
    # The data set may have moved. The record lists the places where the study has checked it before.
    places = [run.arguments["data"], *(sitting["data"] for sitting in record.get("sittings", []))]
    if not any(_is_same_file(had["data"], place) for place in places):
        found.append(f"data={had['data']}")
    if not record and not had["resume"]:
        files = (name for name in ("model", *WEIGHTS) if name in had)
        found += [f"{name}={had[name]}" for name in files if not _is_same_file(str(had[name]), str(wanted[name]))]
    return found


def _renamed_classes(run: Run, saved: dict[str, Any], training: Split) -> list[str]:
    """Ultralytics copies the weights of the pretrained class with the same name, so a new name changes the training."""
    source = run.argument("model" if run.argument("pretrained") is True else "pretrained")
    if not (run.argument("cls_remap") and source) or Path(source).suffix in (".yaml", ".yml"):
        return []
    had = (saved.get("ema") or saved["model"]).names
    renamed = (at for at in had if had[at].strip().lower() != training.names.get(at, "").strip().lower())
    return [f"the name {had[at]!r} for class {at}" for at in renamed]


def _changed_loss(run: Run, saved: dict[str, Any]) -> list[str]:
    trained, wanted = read_record(run.checkpoint, saved), run.arm.loss
    if trained is None or wanted is None:
        return [] if trained is wanted else [f"loss={trained.loss['kind'] if trained else STOCK}"]
    if conflicts := trained.conflicts(wanted):
        return [f"another loss than {', '.join(conflicts)}"]
    if trained.edits:
        return [f"a criterion that a callback edited ({', '.join(trained.edits)})"]
    if trained.unrecorded_epochs:
        return [f"{trained.unrecorded_epochs} epoch(s) of an unknown loss"]
    return [] if trained.has_functions_of(wanted) else [f"an earlier formula for {wanted.name}"]


def _is_same_file(stored: str, given: str) -> bool:
    """If it is given a bare name or a folder, Ultralytics stores the path of the file that it found."""
    return Path(given) in (Path(stored), Path(stored).parent, Path(Path(stored).name), Path(Path(stored).stem))


def _is_adjusted(name: str, had: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """True if Ultralytics' trainer may itself have changed this argument, as when it halves a batch to save memory."""
    value = had[name]
    if name == "batch":
        return wanted[name] < 1 or value in [max(wanted[name] // 2**halvings, 1) for halvings in (1, 2, 3)]
    if name == "imgsz":
        size = training_size(wanted)
        return isinstance(value, int) and (value == size or (size % 32 != 0 and 0 < value - size < _LARGEST_STRIDE))
    if name == "epochs":
        return bool(wanted.get("time"))
    if name in ("optimizer", "lr0", "warmup_bias_lr"):
        return wanted["optimizer"] == "auto" and had["warmup_bias_lr"] == 0  # "auto" sets it to 0
    if name == "rect":
        return wanted[name] and "," in str(wanted["device"])
    return name == "cache"  # the record has the cache that was really used
