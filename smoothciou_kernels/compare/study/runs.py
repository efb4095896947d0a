"""One run of a study: one arm, trained with one seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...yolo import patch
from ...yolo.arguments import load_model
from ...yolo.patching import keep_stock
from ...yolo.training.record import is_finished, load_checkpoint
from .arms import Arm
from .digests import file_digest
from .meter import Meter, read_run_record, write_run_record
from .models import Layers
from .recipe import DEFAULTS, MAY_CHANGE, SCORING_ONLY


@dataclass(frozen=True)
class Run:
    arm: Arm
    seed: int
    folder: Path
    arguments: dict[str, Any]  # the study's training arguments, with the arm's own
    recipe: dict[str, Any]

    @property
    def checkpoint(self) -> Path:
        return self.folder / "weights" / "last.pt"

    @property
    def lock(self) -> Path:
        return self.folder.with_suffix(".lock")

    def argument(self, name: str) -> Any:
        return self.arguments.get(name, DEFAULTS[name])

    def saved(self) -> dict[str, Any]:
        """The checkpoint's contents. Empty if no epoch has been saved yet."""
        try:
            return load_checkpoint(self.checkpoint) if self.checkpoint.exists() else {}
        except ValueError as error:
            raise ValueError(f"{error}. Delete the run's folder to train it again.") from error

    def train(self, record: dict[str, Any], layers: Layers) -> None:
        """Resumes the run that `record` describes, or starts from the beginning if that is empty."""
        arguments = {name: value for name, value in self.arguments.items() if name not in SCORING_ONLY}
        source = arguments.pop("model")
        if record:
            arguments = {name: value for name, value in arguments.items() if name in (*MAY_CHANGE, "data", "cache")}
            source, arguments["resume"] = self.checkpoint, True
        else:
            arguments |= {"project": str(self.folder.parent), "name": self.folder.name, "exist_ok": True}
            arguments |= {"seed": self.seed, "patience": self.argument("patience")}
        model, meter = load_model(source), Meter(record or {**self.recipe, "sittings": []})
        model = patch(model, **self.arm.loss.options()) if self.arm.loss else keep_stock(model)
        model.add_callback("on_pretrain_routine_start", layers)
        meter.train(model, arguments)
        saved, record = self.saved(), read_run_record(self.folder)
        if not (saved and record and is_finished(saved)):
            raise RuntimeError(f"training ended, but {self.checkpoint} does not hold the last epoch")
        write_run_record(self.folder, record | {"weights": file_digest(self.checkpoint)})
