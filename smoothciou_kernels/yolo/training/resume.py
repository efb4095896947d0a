"""Decides where and with which loss a run continues. Any refusal comes before a file is written."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ultralytics.utils import DEFAULT_CFG_DICT

from ...core.roles import KIND_OPTIONS
from ...kinds import resolve
from ...nms import Decay
from ..criterion.criterion import own_kind
from ..options import LossSettings
from .checkpoints import training_arguments
from .ownership import foreign_files
from .record import FILE_NAME, Record, is_finished, load_checkpoint, read_decay, read_record, run_folder

# What Ultralytics lets a resume change, and `data` and `verbose`.
_CHANGEABLE = (
    *("data", "device", "workers", "cache", "batch", "imgsz", "channels_last", "freeze", "close_mosaic"),
    *("augmentations", "patience", "time", "val", "plots", "verbose", "save_period", "distill_model"),
)
# These arguments are ignored when resuming.
_IGNORED = ("resume", "model", "mode", "cfg", "pretrained", "exist_ok", "save_dir")
_REWRITTEN_BY_ULTRALYTICS = ("name", "optimizer", "lr0", "warmup_bias_lr")


@dataclass(frozen=True)
class Job:
    """All that our trainer needs. Without a `record` it keeps Ultralytics' own criterion."""

    settings: LossSettings | None
    record: Record | None
    decay: Decay | None  # Soft-NMS for validation
    resumed_arguments: dict[str, Any] = field(default_factory=dict)  # empty for a new run


def new_job(settings: LossSettings | None, decay: Decay | None, arguments: dict[str, Any]) -> Job:
    given = {name: str(value) for name, value in arguments.items()}
    return Job(settings, Record(given=given).of(settings) if settings else None, decay)


def resumed_job(path: Path, options: dict[str, Any] | None, decay: Decay | None, arguments: dict[str, Any]) -> Job:
    """`options`, `decay` and `arguments` may repeat the run's loss and training arguments, but not contradict them."""
    if not path.is_file():
        raise FileNotFoundError(f"nothing to resume: {path} is not a file. Name the run's weights/last.pt.")
    checkpoint = load_checkpoint(path)
    if is_finished(checkpoint):
        raise ValueError(f"nothing to resume: {path} is from a finished run. To train it further, leave out resume.")
    # A save_dir that only repeats the run's own, as from its args.yaml, may be out of date: runs can be moved.
    elsewhere = arguments.get("save_dir") not in (None, "", checkpoint["train_args"].get("save_dir"))
    folder = Path(arguments["save_dir"]).resolve() if elsewhere else run_folder(path)
    record, done = read_record(path, checkpoint), checkpoint["epoch"] + 1
    merged = _merged_arguments(path, training_arguments(checkpoint), arguments, folder, record)
    changeable = (*_CHANGEABLE, *_IGNORED, *_REWRITTEN_BY_ULTRALYTICS, "project")
    if foreign := next(foreign_files(path, checkpoint, merged, changeable), None):
        raise FileExistsError(
            f"resuming {path} would overwrite {foreign}, which may be later work or another run's. Move that file "
            f"away, or copy {path.name} into an empty folder and resume it there."
        )
    own_decay = read_decay(path, checkpoint)
    if own_decay and decay and own_decay not in (decay, decay.under(merged)):
        raise ValueError(f"cannot resume {path} with another Soft-NMS: it validates with {own_decay}")
    decay = own_decay or decay
    stock_kind = own_kind(checkpoint.get("ema") or checkpoint.get("model"))
    if options is None:
        if record and not record.matches(LossSettings(stock_kind)):
            raise ValueError(f"{path} was trained with {record.loss['kind']}: patch the model to resume it")
        return Job(None, None, decay, merged)
    if record is None:
        if "kind" not in options:
            raise ValueError(
                f"{path} does not say which loss trained it, and has no {FILE_NAME} of its own. Name the loss with "
                f"kind= and its settings. For a run of plain Ultralytics, that is kind={stock_kind!r}."
            )
        record = Record(unrecorded_epochs=done).of(LossSettings.for_model(stock_kind, options))
    settings = settings_to_resume(record, options, path)
    return Job(
        settings, replace(record.of(settings), resumed=True, resumed_at=[*record.resumed_at, done]), decay, merged
    )


def settings_to_resume(record: Record, options: dict[str, Any], path: Path) -> LossSettings:
    """Returns the run's own settings. `options` may change only the backend and the scope."""
    again = {}
    for name in (name for name in KIND_OPTIONS if name in record.loss):
        try:
            resolve(record.loss[name])
        except ValueError as error:  # a user's function that cannot be imported by its name
            if name not in options:
                advice = f". Give the function again, as {name}=." if error.__cause__ else ""  # the failed import
                raise ValueError(f"cannot resume {path}: {error}{advice}") from error
            again[name] = options[name]
    stored = record.settings(**again)
    if stored.scope == "criterion":  # it skips the check of Ultralytics' source, and 0.2.0 stored it by default
        stored = stored.replace(scope="auto")
    settings = stored.replace(**options)
    # A user's function is identified by what it computes, so it may have been moved or renamed.
    if record.identity or record.fingerprint:
        now = settings.options(named=True)
        own = [name for name in KIND_OPTIONS if ":" in now.get(name, "") and ":" in record.loss.get(name, "")]
        record = replace(record, loss=record.loss | {name: now[name] for name in own})
    if conflicts := record.conflicts(settings):
        raise ValueError(f"cannot resume {path} with {', '.join(conflicts)}. Leave that out, or start a new run.")
    if not record.has_functions_of(settings):
        raise ValueError(
            f"cannot resume {path}: {settings} does not compute what the run's function computed. "
            "Undo the edit, or start a new run from these weights."
        )
    return settings


def _merged_arguments(
    path: Path, stored: dict[str, Any], arguments: dict[str, Any], folder: Path, record: Record | None
) -> dict[str, Any]:
    place = {"save_dir": str(folder), "project": str(folder.parent), "name": folder.name}
    given = record.given if record else None
    first = {name: DEFAULT_CFG_DICT[name] for name in _REWRITTEN_BY_ULTRALYTICS} | (given or {})

    def agrees_with_run(name: str, value: object) -> bool:
        if name == "project" and Path(str(value)).resolve() == folder.parent:
            return True
        if given is None and name in _REWRITTEN_BY_ULTRALYTICS:
            return True
        known = (source[name] for source in (stored, place, first) if name in source)
        return any(value == other or str(value) == str(other) for other in known)

    conflicts = [
        f"{name}={value} (the run has {stored.get(name)})"
        for name, value in arguments.items()
        if name not in (*_CHANGEABLE, *_IGNORED) and not agrees_with_run(name, value)
    ]
    if conflicts:
        raise ValueError(f"cannot resume {path} with {', '.join(conflicts)}. Leave that out, or start a new run.")
    changes = {name: value for name, value in arguments.items() if name in _CHANGEABLE}
    changes["data"] = changes.get("data") or stored["data"]
    return stored | changes | place | dict.fromkeys(("model", "resume"), str(path.resolve()))
