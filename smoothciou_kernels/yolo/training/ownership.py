"""Finds the files in a folder that a resume would overwrite, and that may belong to another run.

Each checkpoint holds a copy of its run's results.csv. A row has the epoch's time and losses, so two runs never share
one. A file that does not name its run, such as a plot, belongs to the run of the results.csv or args.yaml beside it.
"""

import csv
import json
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from .record import FILE_NAME, KEY, load_checkpoint

# What Ultralytics writes, by the training argument that turns it on.
_OUTPUTS = {
    "plots": ("results.png", "labels*.jpg", "*_batch*.jpg", "*_curve.png", "confusion_matrix*.png"),
    "save_json": ("predictions.json",),
    "save_txt": ("labels/*.txt",),
}

Rows = set[tuple[str, ...]]


def _rows(table: Iterable[Iterable[Any]]) -> Rows:
    """Rounds to the six digits that Ultralytics logs. A row that is not all numbers is left out."""
    rows = set()
    for row in table:
        with suppress(TypeError, ValueError):
            rows.add(tuple(f"{float(value):.6g}" for value in row))
    return rows - {()}


def _log_in(checkpoint: dict[str, Any]) -> Rows:
    return _rows(zip(*(checkpoint.get("train_results") or {}).values(), strict=True))


def _is_own_log(file: Path, checkpoint: dict[str, Any]) -> bool:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    # An epoch is logged before it is saved, so the row after the checkpoint's last is not in its copy.
    unsaved = f"{checkpoint['epoch'] + 2},"
    saved = [line for line in lines[1:] if line and not line.startswith(unsaved)]
    theirs, ours = _rows(csv.reader(saved)), _log_in(checkpoint)
    return not saved or (bool(theirs & ours) and (ours <= theirs or len(theirs - ours) <= 1))


def _is_own_arguments(file: Path, stored: dict[str, Any], changeable: Collection[str], has_own_log: bool) -> bool:
    try:
        found = dict(yaml.safe_load(file.read_bytes()) or {})
    except (TypeError, ValueError, yaml.YAMLError):
        return False
    same_place = found.get("save_dir") == stored.get("save_dir")
    if not found or (same_place and has_own_log):
        return True
    # A resume of a moved run writes its new place there before it saves a checkpoint.
    fixed = (name for name in found if name in stored and name not in changeable)
    return bool(same_place or found.get("resume")) and all(str(found[name]) == str(stored[name]) for name in fixed)


def _is_own_loss_file(file: Path, checkpoint: dict[str, Any]) -> bool:
    with suppress(AttributeError, ValueError):
        found = json.loads(file.read_bytes())
        if KEY in checkpoint:
            return found.items() >= checkpoint[KEY]["loss"].items()
        return found.get("format_version") == 1  # the only record that release 0.1.0 kept
    return False


def _is_own_checkpoint(file: Path, checkpoint: dict[str, Any], latest_epoch: int, in_own_folder: bool) -> bool:
    try:
        found = load_checkpoint(file)
    except (AttributeError, ImportError, ValueError):
        return in_own_folder and not zipfile.is_zipfile(file)  # a save that was cut short
    if not 0 <= found.get("epoch", -1) <= latest_epoch:  # a finished run's is -1
        return False
    theirs, ours = _log_in(found), _log_in(checkpoint)
    if theirs & ours:
        return len(theirs - ours) <= 1  # its last epoch may have been trained again
    # The logs have no row in common if the run was once resumed without its results.csv.
    return any(found.get(name) and found[name] == checkpoint.get(name) for name in ("date", "best_fitness"))


def foreign_files(
    path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any], changeable: Collection[str]
) -> Iterator[Path]:
    """Yields each file of another run, or of later work, that resuming `path` would change.

    Args:
        path, checkpoint: the file to resume, and its contents.
        arguments: those of the resumed training.
        changeable: the training arguments that may differ within one run.
    """
    folder, epoch = Path(arguments["save_dir"]), checkpoint["epoch"]
    weights, log, settings = folder / "weights", folder / "results.csv", folder / "args.yaml"
    own_log = log.exists() and _is_own_log(log, checkpoint)
    own_settings = settings.exists() and _is_own_arguments(settings, checkpoint["train_args"], changeable, own_log)
    own_folder = own_settings or (own_log and bool(_log_in(checkpoint)))

    saves = [weights / "last.pt", weights / "best.pt"]
    if (period := arguments.get("save_period", -1)) > 0:
        saves += [weights / f"epoch{later}.pt" for later in range(epoch + 1, arguments["epochs"]) if not later % period]
    # last.pt is saved last, so a kill can leave the other checkpoints one epoch ahead of it.
    latest_epoch = epoch + 1 if path.resolve() == saves[0].resolve() else epoch
    for file in saves:
        is_another = file.exists() and not file.samefile(path)
        if is_another and not _is_own_checkpoint(file, checkpoint, latest_epoch, own_folder):
            yield file
    # A checkpoint has no copy of the log if Ultralytics could not read it.
    if log.exists() and not (own_log or (own_settings and not _log_in(checkpoint))):
        yield log
    if settings.exists() and not own_settings:
        yield settings
    if not own_folder:
        yield from (file for file in folder.glob(FILE_NAME) if not _is_own_loss_file(file, checkpoint))
        patterns = (pattern for name in _OUTPUTS if arguments.get(name) for pattern in _OUTPUTS[name])
        yield from (file for pattern in patterns for file in folder.glob(pattern))
