"""The training arguments that decide what a run learns, and how two sets of them differ."""

import json
from collections.abc import Mapping
from typing import Any

from ultralytics.cfg import DEFAULT_CFG_DICT

# A study may go on with others. What they do change is noted for each run, and shown in the report.
MACHINERY = ("device", "workers", "plots", "verbose")
# Only the scoring reads these.
SCORING = ("split", "conf", "iou", "max_det", "agnostic_nms")
SET_FOR_EACH_RUN = ("seed", "project", "name", "resume", "exist_ok", "save_dir", "mode", "cfg")
# Besides `model`, these may name a file of weights.
WEIGHTS = ("pretrained", "distill_model")
# Stopping early would give the arms unequal training.
DEFAULTS = DEFAULT_CFG_DICT | {"patience": 0}
_DIGESTS = {
    "data": "other training images or labels",
    "model": "another model file",
}
OTHER_ARRAYS = "other .npy files beside the training images"


def settled(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Plain data, without defaults. Files are left out, since they go by their contents."""
    left_out: tuple[str, ...] = (*MACHINERY, *SCORING, *SET_FOR_EACH_RUN, "model", "data", "task")
    left_out += tuple(name for name in WEIGHTS if isinstance(arguments.get(name), str))
    kept = {name: value for name, value in arguments.items() if name not in left_out}
    # A mosaic draws on all images when they are in RAM, and otherwise on the latest.
    kept["cache"] = "ram" if str(kept.get("cache")).lower() in ("true", "ram") else False
    kept = json.loads(json.dumps(kept, default=repr))
    return {name: value for name, value in kept.items() if value != DEFAULTS.get(name)}


def changed_arguments(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """What is stored, wherever two results of `settled` disagree."""
    names = sorted(name for name in {*stored, *wanted} if stored.get(name) != wanted.get(name))
    return [f"{name}={stored.get(name, DEFAULTS.get(name))}" for name in names]


def changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The same for a study's or a run's whole recipe."""
    found = changed_arguments(stored["training"], wanted["training"])
    for name in ("loss", "seed", *_DIGESTS):
        if stored.get(name) != wanted.get(name):
            found.append(_DIGESTS.get(name, f"{name}={stored.get(name)}"))
    if stored.get("arrays", wanted["arrays"]) != wanted["arrays"]:  # release 0.2 did not record them
        found.append(OTHER_ARRAYS)
    return found
