"""The record, inside each checkpoint, of the loss that trained it."""

import io
import pickle
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..._files import replacing, split_version, write_versioned
from ...core.roles import ASSIGN
from ...kinds import resolve
from ...nms import Decay
from ..options import EXECUTION_OPTIONS, LossSettings
from . import migrations

KEY = "smoothciou"
_DECAY_KEY = "smoothciou_soft_nms"
RECORD_VERSION = 2
_DECAY_VERSION = 1
FILE_NAME = "smoothciou.json"
FILE_VERSION = 2


@dataclass(frozen=True)
class Record:
    """Plain data, so that it loads without this package and without the user's own kind."""

    loss: dict[str, Any] = field(default_factory=dict)  # LossSettings' options
    identity: list[str] = field(default_factory=list)  # of the user's own functions
    fingerprint: list[float] = field(default_factory=list)  # what version 1 has instead
    state: dict[str, Any] | None = None  # the criterion's
    edits: list[str] = field(default_factory=list)  # what callbacks have changed in the criterion, in any epoch
    resumed: bool = False
    resumed_at: list[int] = field(default_factory=list)  # the epochs done at each resume that is on record
    unrecorded_epochs: int = 0  # trained with an unknown loss, before a resume named one
    given: dict[str, str] | None = None  # the first training arguments, some of which Ultralytics rewrites

    def of(self, settings: LossSettings) -> "Record":
        return replace(self, loss=settings.options(named=True), identity=settings.identity(), fingerprint=[])

    def settings(self, **functions: Any) -> LossSettings:
        """`functions` gives those kinds again that cannot be imported by their names."""
        ranking = (loss := self.loss | functions).get(ASSIGN.option)
        return LossSettings(**migrations.with_ranking_names(loss, ranking and resolve(ranking)))

    def conflicts(self, settings: LossSettings) -> list[str]:
        """How `settings` differs from this loss."""
        wanted, stored = settings.options(named=True), migrations.with_ranking_names(self.loss, settings.ranking)
        different = [name for name in wanted if name not in EXECUTION_OPTIONS and wanted[name] != stored.get(name)]
        different += [name for name in stored if name not in wanted]
        return [
            f"{name}={_shown(wanted.get(name))} (the run has {_shown(stored.get(name))})"
            for name in (["kind"] if "kind" in different else different)
        ]

    def has_functions_of(self, settings: LossSettings) -> bool:
        if self.fingerprint:
            return migrations.has_fingerprint(settings, self.fingerprint)
        return settings.has_identity(self.identity)

    def matches(self, settings: LossSettings) -> bool:
        return not (self.edits or self.conflicts(settings)) and self.has_functions_of(settings)

    def with_state(self, state: dict[str, Any]) -> "Record":
        assigned = (state["assigned"] or {}).items()
        changed = [f"{name}={_shown(value)}" for name, value in assigned if value != self.loss.get(name)]
        return replace(self, state=state, edits=list(dict.fromkeys([*self.edits, *changed, *state["edits"]])))

    def as_entry(self) -> dict[str, Any]:
        return {KEY: {"format_version": RECORD_VERSION, **asdict(self)}}

    def write_beside(self, run: Path) -> None:
        """Writes a copy for people and their scripts. We never read it, since another trainer may reuse the folder."""
        notes = {name: value for name in ("edits", "unrecorded_epochs") if (value := getattr(self, name))}
        write_versioned(run / FILE_NAME, FILE_VERSION, self.loss | notes)


def _shown(value: object) -> str:
    return repr(tuple(value) if isinstance(value, list) else value)


def decay_entry(decay: Decay) -> dict[str, Any]:
    """The checkpoint's entry that says that the run was validated with Soft-NMS."""
    return {_DECAY_KEY: {"format_version": _DECAY_VERSION, **decay._asdict()}}


def read_decay(path: Path, checkpoint: dict[str, Any]) -> Decay | None:
    if _DECAY_KEY not in checkpoint:
        return None
    return Decay(**split_version(checkpoint[_DECAY_KEY], f"the record of Soft-NMS in {path}", _DECAY_VERSION)[1])


def run_folder(checkpoint: Path) -> Path:
    folder = checkpoint.resolve().parent
    return folder.parent if folder.name == "weights" else folder


def load_checkpoint(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    try:
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
    except (EOFError, LookupError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint") from error
    if not isinstance(checkpoint, dict) or "train_args" not in checkpoint:
        raise ValueError(f"{path} is not a checkpoint of an Ultralytics run")
    return checkpoint


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    content = io.BytesIO()  # torch's own writer reports a full disk as a failed assertion
    torch.save(checkpoint, content)
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())


def is_finished(checkpoint: dict[str, Any]) -> bool:
    return not 0 <= checkpoint.get("epoch", -1) < checkpoint["train_args"].get("epochs", 0) - 1


def read_record(path: Path, checkpoint: dict[str, Any] | None = None) -> Record | None:
    """None if nothing says which loss trained this checkpoint, as when plain Ultralytics did."""
    checkpoint = load_checkpoint(path) if checkpoint is None else checkpoint
    if KEY in checkpoint:
        return Record(**split_version(checkpoint[KEY], f"the loss's record in {path}", 1, RECORD_VERSION)[1])
    loss = migrations.loss_of_0_1(run_folder(path) / FILE_NAME, path, FILE_VERSION)
    return None if loss is None else Record(loss, resumed=bool(checkpoint["train_args"].get("resume")))
