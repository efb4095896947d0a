"""Keeps run.json, a run's record: its recipe, and the cost and real conditions of each sitting.

A sitting lasts from the start or resume of training until it ends or is interrupted.
"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import ultralytics
from ultralytics.utils import RANK
from ultralytics.utils.torch_utils import get_cpu_info

from ..._files import read_versioned, write_versioned
from ...diagnostics.memory import memory_used
from .recipe import DEFAULTS, normalized

FORMAT_VERSION = 1
_SITTING: dict[str, Any] = {
    **dict.fromkeys(("from_epoch", "to_epoch", "seconds", "cpu_seconds", "workers"), int | float),
    **dict.fromkeys(("data", "device", "device_type", "cache", "ultralytics"), str),
    "peak_bytes": int | float | None,
}


def read_run_record(folder: Path) -> dict[str, Any]:
    """Empty if the run has none, as when it was copied into the study by hand."""
    path = folder / "run.json"
    if not path.exists():
        return {}
    record = read_versioned(path, FORMAT_VERSION)
    has_parts = isinstance(record.get("training"), dict) and isinstance(record.get("sittings"), list)
    if not has_parts or not all(
        isinstance(sitting, dict) and name in sitting and isinstance(sitting[name], expected)
        for sitting in record["sittings"]
        for name, expected in _SITTING.items()
    ):
        raise ValueError(f"{path} is damaged. Delete it: the run is then checked by its checkpoint.")
    return record


def write_run_record(folder: Path, record: dict[str, Any]) -> None:
    if RANK in (-1, 0):
        write_versioned(Path(folder, "run.json"), FORMAT_VERSION, record)


class Meter:
    """Training callbacks that add a sitting to the record. With several GPUs, Ultralytics sends them to each one."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record, self.watch = record, ExitStack()
        self.used: Any = None

    def train(self, model: Any, arguments: dict[str, Any]) -> None:
        for event in ("on_train_start", "on_train_batch_start", "on_train_batch_end", "on_model_save"):
            model.add_callback(event, getattr(self, event))
        with self.watch:
            model.train(**arguments)

    def on_train_start(self, trainer: Any) -> None:
        self.started = time.perf_counter(), time.process_time()
        device = torch.cuda.get_device_name(trainer.device) if trainer.device.type == "cuda" else get_cpu_info()
        self.sitting = {
            "from_epoch": trainer.start_epoch,
            "to_epoch": trainer.start_epoch,
            "data": str(trainer.args.data),
            "seconds": 0.0,
            "cpu_seconds": 0.0,
            "peak_bytes": None,
            "device": f"{trainer.world_size} x {device}" if trainer.world_size > 1 else device,
            "device_type": trainer.device.type,
            "workers": trainer.train_loader.num_workers,
            "cache": "ram" if trainer.train_loader.dataset.cache == "ram" else "off",  # too little RAM turns it off
            "ultralytics": ultralytics.__version__,
        }
        # An earlier sitting that saved no epoch had no effect on the weights.
        earlier = [sitting for sitting in self.record["sittings"] if sitting["from_epoch"] < trainer.start_epoch]
        self.record["sittings"] = [*earlier, self.sitting]
        write_run_record(trainer.save_dir, self.record)  # not sooner: a multi-GPU launch empties the run's folder

    def on_train_batch_start(self, trainer: Any) -> None:
        """Watches the memory of each epoch on a GPU, and of only the first step on a CPU, where that is slow."""
        if self.used is None:
            self.used = self.watch.enter_context(memory_used(trainer.device))

    def on_train_batch_end(self, trainer: Any) -> None:
        if trainer.device.type == "cpu":
            self.watch.close()

    def on_model_save(self, trainer: Any) -> None:
        self.watch.close()
        self.sitting["to_epoch"] = trainer.epoch + 1
        self.sitting["seconds"] = time.perf_counter() - self.started[0]
        self.sitting["cpu_seconds"] = time.process_time() - self.started[1]
        self.sitting["peak_bytes"] = max(self.sitting["peak_bytes"] or 0, self.used.held + self.used.peak) or None
        if trainer.device.type != "cpu":
            self.used = None
        write_run_record(trainer.save_dir, self.record)


def conditions(saved: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Sums up how a finished run was really trained. A time is None unless it is known for every epoch."""
    arguments, log, sittings = saved["train_args"], saved["train_results"], record["sittings"]
    epochs, resumed = int(max(log["epoch"])), bool(arguments["resume"])
    column = {name: [sitting[name] for sitting in sittings] for name in _SITTING}
    complete = [*column["from_epoch"], epochs] == [0, *column["to_epoch"]]
    facts = {"resumed": resumed, "adopted": record.get("adopted", False), "epochs": epochs, "batch": arguments["batch"]}
    fallbacks = {"cache": normalized(arguments).get("cache", "off"), "workers": arguments["workers"]}
    for name, fallback in (fallbacks | {"device": "", "device_type": "", "ultralytics": saved["version"]}).items():
        facts[name] = " then ".join(dict.fromkeys(map(str, column[name] or [fallback])))
    asked = {name: record["training"].get(name, DEFAULTS[name]) or "off" for name in ("epochs", "batch", "cache")}
    return facts | {
        "seconds": sum(column["seconds"]) if complete else None if resumed else log["time"][-1],
        "cpu_seconds": sum(column["cpu_seconds"]) if complete else None,
        "peak_bytes": max(filter(None, column["peak_bytes"]), default=None),
        "deviations": {name: facts[name] for name in asked if facts[name] != asked[name]},
    }
