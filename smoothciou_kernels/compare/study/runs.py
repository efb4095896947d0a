"""One run of a study, and its training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._files import read_versioned, write_versioned
from ...yolo import patch
from ...yolo.arguments import load_model
from ...yolo.patching import keep_stock
from ...yolo.training.record import is_finished, load_checkpoint
from .arms import Arm
from .digests import file_digest
from .meter import RECORD_NAME, RECORD_VERSION, Meter, is_whole
from .models import Layers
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
            return load_checkpoint(self.checkpoint)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ValueError(f"{error}. Delete the run's folder to train it again.") from error

    def record(self) -> dict[str, Any] | None:
        """None for a run that `compare` 0.1 trained, or that was put there by hand."""
        path = self.folder / RECORD_NAME
        if not path.exists():
            return None
        record = read_versioned(path, RECORD_VERSION)
        if not is_whole(record):
            raise ValueError(f"{path} is damaged. Delete it, and the run is checked by its checkpoint.")
        return record

    def keep(self, record: dict[str, Any]) -> None:
        write_versioned(self.folder / RECORD_NAME, RECORD_VERSION, record)

    def train(self, record: dict[str, Any] | None, layers: Layers) -> None:
        """With the `record` of an unfinished run it resumes."""
        arguments = {name: value for name, value in self.arguments.items() if name not in SCORING}
        source = arguments.pop("model")
        if record:
            machinery = {name: value for name, value in arguments.items() if name in (*MACHINERY, "cache")}
            source, arguments = self.checkpoint, {"resume": True, "data": arguments["data"], **machinery}
        else:
            places = {"project": str(self.folder.parent), "name": self.folder.name}
            arguments = {"patience": DEFAULTS["patience"], **arguments, **places, "exist_ok": True, "seed": self.seed}
        model, meter = load_model(source), Meter(record or {**self.recipe, "sittings": []})
        model = patch(model, **self.arm.loss.options()) if self.arm.loss else keep_stock(model)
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
