"""Tells a patched model how far training has come, for settings that are pairs (first, last)."""

from typing import Any

from torch import nn
from transformers import TrainerCallback

from .._adapters.attach import Attachment


def set_progress(model: nn.Module, progress: float) -> None:
    """Moves each scheduled setting to its value for this point of training. Call it in your own training loop.

    Args:
        model: a patched model, or a module that wraps one.
        progress: 0 in the first step, and 1 in the last.
    """
    if not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, not {progress!r}")
    losses = (vars(module).get("_loss_function") for module in model.modules())
    if not (patches := [loss.ours for loss in losses if isinstance(loss, Attachment)]):
        raise ValueError(f"this {type(model).__name__} is not patched, so it has no schedule. Call patch first.")
    for patch in patches:
        patch.progress = float(progress)  # type: ignore[attr-defined]


class ScheduleCallback(TrainerCallback):
    """Calls `set_progress` before each step: `Trainer(model, ..., callbacks=[ScheduleCallback()])`."""

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        set_progress(model, min(state.global_step / max(state.max_steps - 1, 1), 1))

    on_train_begin = on_step_begin  # for an evaluation before the first step of a resumed run
