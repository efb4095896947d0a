"""Writes each checkpoint completely or not at all, and stops it from being resumed with another loss."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import strip_optimizer

from .. import compat
from .record import save_checkpoint

# Ultralytics checks this argument's type as the first step of a resume, before it touches a file, and prints the
# value. Nothing else reads it from a checkpoint: predicting, exporting and fine-tuning drop it.
_GUARDED = "exist_ok"


def guard(checkpoint: dict[str, Any], loss: str) -> None:
    """Makes a resume by plain Ultralytics fail with this message, since it would use its own loss."""
    checkpoint["train_args"][_GUARDED] = (
        f"[This run trains with {loss}, and a plain resume would continue with another loss. Resume it with "
        "`smoothciou train resume model=path/to/last.pt`, or in Python with `patch(YOLO(last)).train(resume=True)`]"
    )


def training_arguments(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's training arguments, without the guard."""
    stored = checkpoint["train_args"]
    return stored | {_GUARDED: False} if isinstance(stored.get(_GUARDED), str) else stored


@contextmanager
def saving_safely(trainer: Any, amend: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Lets the trainer save into a scratch folder. Each file then goes through `amend`, and replaces the run's."""
    folder, last, best = trainer.wdir, trainer.last, trainer.best
    scratch = folder / ".saving"
    shutil.rmtree(scratch, ignore_errors=True)  # left by a kill
    scratch.mkdir(parents=True)
    try:
        with compat.saving_into(trainer, scratch):
            yield
        # last.pt goes last: once it is there, a resume assumes that the epoch's best.pt is saved.
        for draft in sorted(scratch.iterdir(), key=lambda draft: draft.name == last.name):
            target = {last.name: last, best.name: best}.get(draft.name, folder / draft.name)
            saved = torch.load(draft, map_location="cpu", weights_only=False) if draft.suffix == ".pt" else None
            if isinstance(saved, dict) and "train_args" in saved:
                draft.unlink()
                amend(saved)
                save_checkpoint(saved, target)
            else:  # another file of a custom trainer
                draft.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def strip_safely(path: Path, updates: dict[str, Any] | None = None) -> dict[str, Any]:
    """Like Ultralytics' `strip_optimizer`, but the file is replaced in one step, and loses its guard."""
    with tempfile.TemporaryDirectory() as folder, compat.only_warnings():  # the log would name the temporary file
        stripped = strip_optimizer(path, str(Path(folder, path.name)), updates)
    if stripped:
        stripped["train_args"] = training_arguments(stripped)
        save_checkpoint(stripped, path)
        LOGGER.info(f"Optimizer stripped from {path}, {path.stat().st_size / 1e6:.1f}MB")
    return stripped
