"""One run of a study, and its training."""

import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..yolo import patch
from ..yolo.settings import read_versioned, write_versioned
from .arms import Arm
from .digests import file_digest
from .meter import RECORD_NAME, RECORD_VERSION, Meter
from .models import Layers, load_model
from .recipe import DEFAULTS, MACHINERY, SCORING


@dataclass(frozen=True)
class Run:
    arm: Arm
    seed: int
    folder: Path
    arguments: dict[str, Any]  # the study's, with the arm's
    recipe: dict[str, Any]  # all that decides what it learns

    @property
    def checkpoint(self) -> Path:
        return self.folder / "weights" / "last.pt"

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock")

    def saved(self) -> dict[str, Any] | None:
        """The checkpoint's contents, if there is one."""
        try:
            return torch.load(self.checkpoint, map_location="cpu", weights_only=False)
        except FileNotFoundError:
            return None
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"{self.checkpoint} is damaged, as by a kill while it was written. Put best.pt in its place to go "
                "on from there, or delete the run's folder to train it again."
            ) from error

    def record(self) -> dict[str, Any] | None:
        """None for a run that `compare` 0.1 trained, or that was put there by hand."""
        path = self.folder / RECORD_NAME
        if not path.exists():
            return None
        record = read_versioned(path, RECORD_VERSION)
        if not (isinstance(record.get("training"), dict) and isinstance(record.get("sittings"), list)):
            raise ValueError(f"{path} is damaged: it lacks 'training' or 'sittings'")
        return record

    def keep(self, record: dict[str, Any]) -> None:
        write_versioned(self.folder / RECORD_NAME, RECORD_VERSION, record)

    def train(self, record: dict[str, Any] | None, layers: Layers) -> None:
        """With the `record` of an unfinished run it resumes."""
        arguments = {name: value for name, value in self.arguments.items() if name not in SCORING}
        source = arguments.pop("model")
        if record:
            machinery = {name: value for name, value in arguments.items() if name in (*MACHINERY, "cache")}
            # The checkpoint remembers its old folder, and the study may have been moved.
            places = {"data": arguments["data"], "save_dir": str(self.folder)}
            source, arguments = self.checkpoint, {"resume": True, **places, **machinery}
        else:
            places = {"project": str(self.folder.parent), "name": self.folder.name}
            arguments = {"patience": DEFAULTS["patience"], **arguments, **places, "exist_ok": True, "seed": self.seed}
        model, meter = load_model(source, self.arguments["task"]), Meter(record or {**self.recipe, "sittings": []})
        if self.arm.loss is not None:
            patch(model, **asdict(self.arm.loss))
        model.add_callback("on_pretrain_routine_start", layers)
        meter.attach(model)
        try:
            model.train(**arguments)
        finally:
            meter.stop()
        saved, record = self.saved(), self.record()
        if not (saved and record and is_finished(saved)):
            raise RuntimeError(f"training ended, but {self.checkpoint} is not a finished run's")
        self.keep(record | {"weights": file_digest(self.checkpoint)})


def is_finished(saved: dict[str, Any]) -> bool:
    return not 0 <= saved["epoch"] < saved["train_args"]["epochs"] - 1
