"""Settles where and how a run goes on, or refuses, before anything is written."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultralytics.utils import DEFAULT_CFG_DICT

from ...nms import Decay
from ..options import LossSettings
from .checkpoints import training_arguments
from .ownership import foreign_files
from .record import FILE_NAME, Record, is_finished, load_checkpoint, read_decay, read_record, run_folder

# What Ultralytics lets a resume change, and `data` and `verbose`.
_CHANGEABLE = (
    *("data", "device", "workers", "cache", "batch", "imgsz", "channels_last", "freeze", "close_mosaic"),
    *("augmentations", "patience", "time", "val", "plots", "verbose", "save_period", "distill_model"),
)
# These say how a run starts, and so are spent.
_SPENT = ("resume", "model", "mode", "cfg", "pretrained", "exist_ok", "save_dir")
_REWRITTEN_BY_ULTRALYTICS = ("name", "optimizer", "lr0", "warmup_bias_lr")


@dataclass(frozen=True)
class Job:
    """All that a trainer needs from us. Without `loss` and `record` it keeps Ultralytics' own criterion."""

    loss: LossSettings | None
    record: Record | None
    decay: Decay | None  # Soft-NMS for validation
    resumed_arguments: dict[str, Any] | None = None


def _record_of(loss: LossSettings, **rest: Any) -> Record:
    return Record(loss.options(named=True), loss.identity(), **rest)


def new_job(asked: dict[str, Any] | None, decay: Decay | None, arguments: dict[str, Any]) -> Job:
    if asked is None:
        return Job(None, None, decay)
    loss = LossSettings(**asked)
    return Job(loss, _record_of(loss, given={name: str(value) for name, value in arguments.items()}), decay)


def resumed_job(path: Path, asked: dict[str, Any] | None, decay: Decay | None, arguments: dict[str, Any]) -> Job:
    """`asked`, `decay` and `arguments` may repeat the run's loss and training arguments, but not contradict them."""
    if not path.is_file():
        raise FileNotFoundError(f"nothing to resume: {path} is not a file. Name the run's weights/last.pt.")
    checkpoint = load_checkpoint(path)
    if is_finished(checkpoint):
        raise ValueError(f"nothing to resume: {path} is from a finished run. To train it further, leave out resume.")
    # The run's own save_dir, as its args.yaml repeats it, is where it once was.
    elsewhere = arguments.get("save_dir") not in (None, "", checkpoint["train_args"].get("save_dir"))
    folder = Path(arguments["save_dir"]).resolve() if elsewhere else run_folder(path)
    record, done = read_record(path, checkpoint), checkpoint["epoch"] + 1
    merged = _merged_arguments(path, training_arguments(checkpoint), arguments, folder, record)
    _check_nothing_is_lost(path, checkpoint, merged)
    own_decay = read_decay(path, checkpoint)
    if own_decay and decay and own_decay not in (decay, decay.under(merged)):
        raise ValueError(f"cannot resume {path} with another Soft-NMS: it validates with {own_decay}")
    decay = own_decay or decay
    if asked is None:
        if record and not record.matches(LossSettings("ciou")):
            raise ValueError(
                f"cannot resume {path} with Ultralytics' own loss: it has {record.loss['kind']}. Patch the model."
            )
        return Job(None, None, decay, merged)
    if record is None:
        if "kind" not in asked:
            raise ValueError(
                f"{path} does not say which loss trained it, and has no {FILE_NAME} of its own: name the loss with "
                "kind= and its settings. A plain Ultralytics run has kind='ciou'."
            )
        record = _record_of(LossSettings(**asked), unrecorded_epochs=done)
    loss = settings_to_resume(record, asked, path)
    record = replace(record, loss=loss.options(named=True), identity=loss.identity(), fingerprint=[])
    record = replace(record, resumed=True, resumed_at=[*record.resumed_at, done])
    return Job(loss, record, decay, merged)


def settings_to_resume(record: Record, asked: dict[str, Any], path: Path) -> LossSettings:
    """The run's own settings, on the backend and scope that `asked` has."""
    try:
        stored = record.settings()
    except ValueError as error:  # a user's function that its name does not lead to
        again = {name: asked[name] for name in ("kind", "otherwise") if name in asked}
        if not again:
            advice = ". Give the function again, as kind=." if error.__cause__ else ""  # the failed import
            raise ValueError(f"cannot resume {path}: {error}{advice}") from error
        stored = LossSettings(**record.loss | again)
    if stored.scope == "criterion":  # it vouches for Ultralytics' source, and release 0.2.0 stored it unasked
        stored = stored.replace(scope="auto")
    loss = stored.replace(**asked)
    # A user's function is known by what it computes, so it may have been moved or renamed.
    if record.identity or record.fingerprint:
        now = loss.options(named=True)
        own = [name for name in ("kind", "otherwise") if ":" in now.get(name, "") and ":" in record.loss.get(name, "")]
        record = replace(record, loss=record.loss | {name: now[name] for name in own})
    if conflicts := record.conflicts(loss):
        raise ValueError(f"cannot resume {path} with {', '.join(conflicts)}. Leave that out, or start a new run.")
    if not record.has_functions_of(loss):
        raise ValueError(
            f"cannot resume {path}: {loss} does not compute what the run's function computed. "
            "Undo the edit, or start a new run from these weights."
        )
    return loss


def _check_nothing_is_lost(path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
    changeable = (*_CHANGEABLE, *_SPENT, *_REWRITTEN_BY_ULTRALYTICS, "project")
    if foreign := next(foreign_files(path, checkpoint, arguments, changeable), None):
        raise FileExistsError(
            f"resuming {path} would overwrite {foreign}, which may be later work or another run's. Move that file "
            f"away, or copy {path.name} into an empty folder and resume it there."
        )


def _merged_arguments(
    path: Path, stored: dict[str, Any], arguments: dict[str, Any], folder: Path, record: Record | None
) -> dict[str, Any]:
    place = {"save_dir": str(folder), "project": str(folder.parent), "name": folder.name}
    given = record.given if record else None
    first = {name: DEFAULT_CFG_DICT[name] for name in _REWRITTEN_BY_ULTRALYTICS} | (given or {})

    def is_the_runs(name: str, value: object) -> bool:
        if name == "project" and Path(str(value)).resolve() == folder.parent:
            return True
        if given is None and name in _REWRITTEN_BY_ULTRALYTICS:
            return True
        known = (source[name] for source in (stored, place, first) if name in source)
        return any(value == other or str(value) == str(other) for other in known)

    conflicts = [
        f"{name}={value} (the run has {stored.get(name)})"
        for name, value in arguments.items()
        if name not in (*_CHANGEABLE, *_SPENT) and not is_the_runs(name, value)
    ]
    if conflicts:
        raise ValueError(f"cannot resume {path} with {', '.join(conflicts)}. Leave that out, or start a new run.")
    changes = {name: value for name, value in arguments.items() if name in _CHANGEABLE}
    changes["data"] = changes.get("data") or stored["data"]
    return stored | changes | place | dict.fromkeys(("model", "resume"), str(path.resolve()))
