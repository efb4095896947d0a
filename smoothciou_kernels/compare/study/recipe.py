"""Checks training arguments, and compares recipes. A recipe is everything that decides what a run learns."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ultralytics.cfg import DEFAULT_CFG_DICT

from ..._checks import check_choice
from ...yolo.arguments import check_training

MAY_CHANGE = ("device", "workers", "plots", "verbose")  # within a study; the report names the runs that differ
SCORING_ONLY = ("split", "conf", "iou", "max_det", "agnostic_nms")
WEIGHTS = ("pretrained", "distill_model")  # like `model`, these may name a file of weights
DEFAULTS = DEFAULT_CFG_DICT | {"patience": 0}  # early stopping would give the arms unequal training
FILE_CHANGES = {
    "data": "other training images or labels",
    "model": "another model file",
    "arrays": "other .npy files beside the training images",
}
_SET_FOR_EACH_RUN = ("seed", "project", "name", "resume", "exist_ok", "save_dir", "mode", "cfg")
_BY_TASK = {
    "segment": ("overlap_mask", "mask_ratio"),
    "pose": ("pose", "kobj", "rle"),
    "obb": ("angle",),
    "classify": ("dropout", "auto_augment", "erasing"),
}


def checked_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Raises for arguments that a study cannot use. Returns them with absolute paths for `model` and `data`."""
    arguments = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
    for name in ("model", "data"):
        if not isinstance(arguments.get(name), str):
            raise ValueError(f"compare needs {name}=, written as for `yolo train`")
    if "name" in arguments:
        raise ValueError("compare does not take name=. Use project= for the folder, or loss=ciou,name=... for an arm.")
    for name, value in arguments.items():
        if name in _SET_FOR_EACH_RUN or (name == "save" and not value):
            raise ValueError(f"compare does not take {name}={value}: it starts, names and saves each run itself")
    check_choice("split", arguments.get("split", "val"), ("val", "test", "train"))
    check_training(arguments)
    files = {name: os.path.abspath(arguments[name]) for name in ("model", "data") if Path(arguments[name]).exists()}
    return arguments | files


def refuse_unequal_training(arguments: dict[str, Any]) -> None:
    if arguments.get("time"):
        raise ValueError("time= would give a faster arm more epochs: use epochs=")
    if arguments.get("batch", 1) < 1:
        raise ValueError(f"batch={arguments['batch']} could give each run a different batch size: give a number")


def training_size(arguments: Mapping[str, Any]) -> int:
    return int(np.max(arguments.get("imgsz", DEFAULTS["imgsz"])))


def without_effect(arguments: Mapping[str, Any], is_detr: bool) -> dict[str, str]:
    """The arguments that Ultralytics is known to accept and then not to train by, each with the reason."""
    idle = {
        name: f"it is for {task} models" for task in _BY_TASK if task != arguments["task"] for name in _BY_TASK[task]
    }
    if str(arguments.get("optimizer", "auto")).lower() == "auto":
        idle |= dict.fromkeys(("lr0", "warmup_bias_lr"), "optimizer=auto chooses its own. Add optimizer=SGD or AdamW")
    if is_detr:
        idle |= dict.fromkeys(("box", "cls", "dfl"), "the gains of RT-DETR's loss are fixed")
    if not arguments.get("distill_model"):
        idle["dis"] = "it needs distill_model="
    return {name: f"{name}={arguments[name]} has no effect: {idle[name]}." for name in arguments if name in idle}


def normalized(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that affect training and are not defaults, as plain data. Files are compared by hash instead."""
    left_out = [*MAY_CHANGE, *SCORING_ONLY, *_SET_FOR_EACH_RUN, "model", "data", "task"]
    left_out += [name for name in WEIGHTS if isinstance(arguments.get(name), str)]
    kept = {name: value for name, value in arguments.items() if name not in left_out}
    # With cache=ram a mosaic is made from any images. Otherwise it is made from the most recent ones.
    kept["cache"] = "ram" if str(kept.get("cache")).lower() in ("true", "ram") else False
    kept = json.loads(json.dumps(kept, default=repr))
    return {name: value for name, value in kept.items() if value != DEFAULTS.get(name)}


def changed_arguments(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Compares two results of `normalized`. Returns "name=stored value" for each difference."""
    names = sorted(name for name in {*stored, *wanted} if stored.get(name) != wanted.get(name))
    return [f"{name}={stored.get(name, DEFAULTS.get(name))}" for name in names]


def changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Compares two recipes of a study or of a run. Returns a phrase for each difference, which describes `stored`."""
    different = (name for name in ("loss", "seed", *FILE_CHANGES) if stored.get(name) != wanted.get(name))
    phrases = [FILE_CHANGES.get(name, f"{name}={stored.get(name)}") for name in different]
    return changed_arguments(stored["training"], wanted["training"]) + phrases
