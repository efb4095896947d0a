"""Makes sure that a run's folder holds what the study says, and tells under which conditions it trained."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from ultralytics.cfg import DEFAULT_CFG_DICT

from ...yolo.training.record import is_finished, read_record
from .arms import STOCK
from .data import Split
from .digests import file_digest
from .recipe import DEFAULTS, OTHER_ARRAYS, WEIGHTS, changed_arguments, changes, settled
from .runs import Run

_LARGEST_STRIDE = 64


def verified(run: Run, saved: dict[str, Any], training: Split) -> dict[str, Any]:
    """The record of a run that has the checkpoint `saved`. Raises if it was trained in any other way."""
    stored, weights = run.record(), file_digest(run.checkpoint)
    identity = run.arm.loss.identity() if run.arm.loss else []
    found = changes(stored, run.recipe) if stored else _changed_files(run, saved, training)
    if stored and "weights" in stored:
        if stored["weights"] != weights:
            found.append("a last.pt that has been replaced since")
        elif not found and identity:
            found += _changed_loss(run, saved)
    else:
        found += _changes_in_checkpoint(run, saved, stored)
    found += _changed_names(run, saved, training)
    if "arrays" not in (stored or {}) and _has_newer_arrays(saved, training):
        found.append(OTHER_ARRAYS)
    if stored and "identity" in stored and run.arm.loss and not run.arm.loss.has_identity(stored["identity"]):
        found.append(f"an earlier formula for {run.arm.loss.name}")
    if found:
        raise ValueError(
            f"{run.folder} holds a run with {', '.join(dict.fromkeys(found))}. Put that back as it was, delete the "
            "folder to train the run again, or name another project."
        )
    record = {"arrays": run.recipe["arrays"]} | (stored or {**run.recipe, "sittings": [], "adopted": True})
    if identity:  # a checkpoint of release 0.2 has only sampled values, so from here on this notices an edit
        record = {"identity": identity} | record
    if is_finished(saved):
        record = record | {"weights": weights}
    if record != stored:
        run.keep(record)
    return record


def _changes_in_checkpoint(run: Run, saved: dict[str, Any], record: dict[str, Any] | None) -> list[str]:
    had = {name: value for name, value in saved["train_args"].items() if name in DEFAULT_CFG_DICT}
    wanted = {name: run.arguments.get(name, DEFAULTS[name]) for name in had}
    same = {name: wanted[name] for name in had if _is_adjusted(name, had, wanted)}
    found = changed_arguments(settled(had | same), settled(wanted))
    found += _changed_loss(run, saved)
    if had["seed"] != run.seed:
        found.append(f"seed={had['seed']}")
    # A record vouches for the data at the places where the study found it.
    places = [run.arguments["data"], *(sitting["data"] for sitting in (record or {}).get("sittings", []))]
    if not any(_is_same_file(had["data"], place) for place in places):
        found.append(f"data={had['data']}")
    if not record and not had["resume"]:
        files = (name for name in ("model", *WEIGHTS) if name in had)
        found += [f"{name}={had[name]}" for name in files if not _is_same_file(str(had[name]), str(wanted[name]))]
    return found


def _changed_names(run: Run, saved: dict[str, Any], training: Split) -> list[str]:
    """Ultralytics starts a class from the pretrained class of the same name, so renaming one changes the training."""
    arguments = DEFAULTS | run.arguments
    source = arguments["model"] if arguments["pretrained"] is True else arguments["pretrained"]
    if not (arguments["cls_remap"] and source) or Path(source).suffix in (".yaml", ".yml"):
        return []
    had = (saved.get("ema") or saved["model"]).names
    renamed = (at for at in had if had[at].strip().lower() != training.names.get(at, "").strip().lower())
    return [f"the name {had[at]!r} for class {at}" for at in renamed][:1]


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
    """Ultralytics stores the file that it found for a bare name, or in a folder."""
    return Path(given) in (Path(stored), Path(stored).parent, Path(Path(stored).name), Path(Path(stored).stem))


def _is_adjusted(name: str, had: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether the trainer itself may have put what the run had in the place of what was wanted."""
    value = had[name]
    if name == "batch":
        return wanted[name] < 1 or value in [max(wanted[name] // 2**halvings, 1) for halvings in (1, 2, 3)]
    if name == "imgsz":
        size = max(wanted[name]) if isinstance(wanted[name], list | tuple) else wanted[name]
        return isinstance(value, int) and (value == size or (size % 32 != 0 and 0 < value - size < _LARGEST_STRIDE))
    if name == "epochs":
        return bool(wanted.get("time"))
    if name in ("optimizer", "lr0", "warmup_bias_lr"):
        return wanted["optimizer"] == "auto" and had["warmup_bias_lr"] == 0  # as "auto" leaves it
    if name == "rect":
        return wanted[name] and "," in str(wanted["device"])
    return name == "cache"  # 0.1 let it change within a study: the report shows that


def _changed_files(run: Run, saved: dict[str, Any], training: Split) -> list[str]:
    """Without a record only dates tell. Where every file is newer than the run, the data set was copied."""
    written = datetime.fromisoformat(saved["date"]).timestamp()
    newer = [os.path.getmtime(file) > written for file in training.files if os.path.exists(file)]
    if all(newer):
        return []
    model = run.arguments["model"]
    replaced = os.path.exists(model) and os.path.getmtime(model) > written
    return ["training images or labels that have changed since"] * any(newer) + ["an older model file"] * replaced


def _has_newer_arrays(saved: dict[str, Any], training: Split) -> bool:
    """Whether a .npy file was written after the run. If its image is as new, the data set was copied."""
    written = datetime.fromisoformat(saved["date"]).timestamp()
    return any(
        sample.array and os.path.getmtime(sample.file) <= written < os.path.getmtime(sample.array)
        for sample in training.samples
    )


def conditions(saved: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """What the training was really like. A cost is None unless it is known for the whole run."""
    arguments, log, sittings = saved["train_args"], saved["train_results"], record["sittings"]
    epochs, resumed = int(max(log["epoch"])), bool(arguments["resume"])
    starts, ends = ([sitting[name] for sitting in sittings] for name in ("from_epoch", "to_epoch"))
    whole = [*starts, epochs] == [0, *ends]

    def seen(name: str, otherwise: Any) -> str:
        return " then ".join(dict.fromkeys(str(sitting[name]) for sitting in sittings)) or str(otherwise)

    def total(name: str) -> float | None:
        return sum(sitting[name] for sitting in sittings) if whole else None

    peaks = [sitting["peak_bytes"] for sitting in sittings if sitting["peak_bytes"]]
    return {
        "resumed": resumed,
        "adopted": record.get("adopted", False),
        "epochs": epochs,
        "batch": arguments["batch"],
        "cache": seen("cache", settled(arguments).get("cache", "off")),
        "workers": seen("workers", arguments["workers"]),
        "device": seen("device", ""),
        "device_type": seen("device_type", ""),
        "ultralytics": seen("ultralytics", saved["version"]),
        "seconds": total("seconds") if whole or resumed else log["time"][-1],
        "cpu_seconds": total("cpu_seconds"),
        "peak_bytes": max(peaks, default=None),
    }
