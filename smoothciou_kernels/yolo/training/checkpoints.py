"""Makes a trainer's checkpoints safe: written whole or not at all, and resumed only with their own loss."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from ultralytics.engine import trainer as engine
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import strip_optimizer

from .record import save_checkpoint

# Ultralytics checks this argument's type as the first step of a resume, before it touches a file, and prints the
# value. Nothing else reads it from a checkpoint: predicting, exporting and fine-tuning drop it.
_GUARDED = "exist_ok"


def guard(checkpoint: dict[str, Any], loss: str) -> None:
    """Stops a plain resume, which would go on with Ultralytics' own loss."""
    checkpoint["train_args"][_GUARDED] = (
        f"[This run trains with {loss}, and a plain resume would go on with another loss. Resume it with "
        "`smoothciou train resume model=path/to/last.pt`, or in Python with `patch(YOLO(last)).train(resume=True)`]"
    )


def training_arguments(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's, without the guard."""
    stored = checkpoint["train_args"]
    return stored | {_GUARDED: False} if isinstance(stored.get(_GUARDED), str) else stored


@contextmanager
def saving_aside(trainer: Any, amend: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """The trainer saves into a scratch folder, from where each file, amended, replaces the run's."""
    folder, last, best = trainer.wdir, trainer.last, trainer.best
    scratch = folder / ".saving"
    shutil.rmtree(scratch, ignore_errors=True)  # left by a kill
    scratch.mkdir(parents=True)
    try:
        with mock.patch.multiple(trainer, wdir=scratch, last=scratch / last.name, best=scratch / best.name):
            yield
        # last.pt goes last: once it is there, a resume takes the epoch's best.pt as saved.
        for draft in sorted(scratch.iterdir(), key=lambda draft: draft.name == last.name):
            target = {last.name: last, best.name: best}.get(draft.name, folder / draft.name)
            saved = torch.load(draft, map_location="cpu", weights_only=False) if draft.suffix == ".pt" else None
            if isinstance(saved, dict) and "train_args" in saved:
                draft.unlink()
                amend(saved)
                save_checkpoint(saved, target)
            else:  # a custom trainer's own
                draft.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _strip(path: Path, updates: dict[str, Any] | None = None) -> dict[str, Any]:
    draft = path.with_name(f".{path.name}.stripped")
    try:
        with mock.patch.object(LOGGER, "info"):  # it would give the draft as the file to use
            stripped = strip_optimizer(path, str(draft), updates)
    finally:
        draft.unlink(missing_ok=True)
    if stripped:
        stripped["train_args"] = training_arguments(stripped)
        save_checkpoint(stripped, path)
        LOGGER.info(f"Optimizer stripped from {path}, {path.stat().st_size / 1e6:.1f}MB")
    return stripped


@contextmanager
def stripping_aside() -> Iterator[None]:
    """At a run's end Ultralytics rewrites both checkpoints in place, in the middle of a method that also validates."""
    with mock.patch.object(engine, "strip_optimizer", _strip):
        yield
