"""Notes what a run's training costs, and under which conditions it really ran."""

import time
from pathlib import Path
from typing import Any

import torch
import ultralytics
from torch.profiler import profile
from ultralytics.utils import RANK
from ultralytics.utils.torch_utils import get_cpu_info

from ..._files import write_versioned
from ...diagnostics.memory import cpu_peak_bytes, cpu_profiler

RECORD_NAME = "run.json"
RECORD_VERSION = 1
_SITTING: dict[str, Any] = {
    **dict.fromkeys(("from_epoch", "to_epoch", "seconds", "cpu_seconds", "workers"), int | float),
    **dict.fromkeys(("data", "device", "device_type", "cache", "ultralytics"), str),
    "peak_bytes": int | float | None,
}


def is_whole(record: dict[str, Any]) -> bool:
    """Whether it has all that a Meter writes. A sitting is the training between a start and an interruption."""
    if not (isinstance(record.get("training"), dict) and isinstance(record.get("sittings"), list)):
        return False
    return all(
        isinstance(sitting, dict) and name in sitting and isinstance(sitting[name], expected)
        for sitting in record["sittings"]
        for name, expected in _SITTING.items()
    )


class Meter:
    """Callbacks that keep a run's record up to date. With several GPUs they travel to the ranks."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self.sitting: dict[str, Any] = {}
        self.profiler: profile | None = None
        self.started = (0.0, 0.0)

    def attach(self, model: Any) -> None:
        for event in ("on_train_start", "on_train_batch_start", "on_train_batch_end", "on_model_save"):
            model.add_callback(event, getattr(self, event))

    def on_train_start(self, trainer: Any) -> None:
        self.started = time.perf_counter(), time.process_time()
        cuda = trainer.device.type == "cuda"
        if cuda:
            torch.cuda.reset_peak_memory_stats(trainer.device)
        device = torch.cuda.get_device_name(trainer.device) if cuda else get_cpu_info()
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
        # An earlier sitting that saved no epoch left nothing in the weights.
        earlier = [sitting for sitting in self.record["sittings"] if sitting["from_epoch"] < trainer.start_epoch]
        self.record["sittings"] = [*earlier, self.sitting]
        self._save(trainer)  # no sooner: a multi-GPU launch empties the run's folder

    def on_train_batch_start(self, trainer: Any) -> None:
        # torch counts a CPU's tensors only under its profiler. The process's size would depend on the runs before.
        if trainer.device.type == "cpu" and self.sitting["peak_bytes"] is None and self.profiler is None:
            self.profiler = cpu_profiler()
            self.profiler.start()

    def on_train_batch_end(self, _trainer: Any) -> None:
        if profiler := self.stop():
            self.sitting["peak_bytes"] = cpu_peak_bytes(profiler)

    def stop(self) -> profile | None:
        profiler, self.profiler = self.profiler, None
        if profiler is not None:
            profiler.stop()
        return profiler

    def on_model_save(self, trainer: Any) -> None:
        self.sitting["to_epoch"] = trainer.epoch + 1
        self.sitting["seconds"] = time.perf_counter() - self.started[0]
        self.sitting["cpu_seconds"] = time.process_time() - self.started[1]
        if trainer.device.type == "cuda":
            self.sitting["peak_bytes"] = torch.cuda.max_memory_allocated(trainer.device)
        self._save(trainer)

    def _save(self, trainer: Any) -> None:
        if RANK in (-1, 0):
            write_versioned(Path(trainer.save_dir) / RECORD_NAME, RECORD_VERSION, self.record)
