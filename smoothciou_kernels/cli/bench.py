"""`smoothciou bench`."""

import logging
import statistics
import tempfile
from typing import TYPE_CHECKING, Any

import torch

from .train import LOSS_HELP

if TYPE_CHECKING:
    from ..diagnostics.steps import Timings

HELP = f"""\
usage: smoothciou bench model=yolo11n.pt data=night.yaml [batch=16 imgsz=640 device=0 steps=96 ...]

Times real training steps, stock Ultralytics and ours in turns, and leaves no run behind. Give it the arguments that
you train with, less those about the run itself, such as project= and resume.

  steps=               how many steps of each to time: 96 on a GPU and 12 on a CPU, rounded up to whole turns
{LOSS_HELP}"""

# No run is kept or validated, and the steps that are timed are those after the warm-up.
_FIXED = {"save": False, "plots": False, "val": False, "warmup_epochs": 0, "verbose": False}
_REFUSED = (*_FIXED, "project", "name", "exist_ok", "save_dir", "save_period", "resume", "time", "distill_model")
# The loader is the limit once its pace is this near to our step's. Without workers it is once it takes half a step.
_NEAR = 0.9


def measure(words: list[str]) -> "Timings":
    from ..diagnostics.steps import Finished, TimingMixin
    from ..yolo import patch
    from ..yolo.arguments import check_training, load_model, pairs, read_arguments, take_loss_options

    from ultralytics.utils import LOGGER  # isort: skip  (after ours, which says how to install it)
    from ultralytics.utils.torch_utils import unset_deterministic  # isort: skip

    if refused := [name for name, value in pairs(words) if name in _REFUSED and (name, value) not in _FIXED.items()]:
        raise ValueError(f"bench takes no {refused[0]}=: it times plain steps, and keeps no run")
    # A run's args.yaml, given as cfg=, holds all of those.
    arguments = {name: value for name, value in read_arguments(words).items() if name not in _REFUSED}
    steps, options = arguments.pop("steps", None), take_loss_options(arguments)
    if steps is not None and not (type(steps) is int and steps > 0):
        raise ValueError(f"steps must be a whole number above 0, not {steps!r}")
    check_training(arguments)
    if not (arguments.get("model") and isinstance(arguments.get("data"), str)):
        raise ValueError("bench needs model= and data=, such as model=yolo11n.pt data=night.yaml")
    model: Any = patch(load_model(arguments.pop("model"), arguments.pop("task", None)), **options)
    base = model.task_map[model.task]["trainer"]
    trainer = type("TimingTrainer", (TimingMixin, base), {"options": options, "steps": steps})
    print("Timing stock and ours in turns...", flush=True)
    level = LOGGER.level
    LOGGER.setLevel(max(level, logging.WARNING))
    try:
        with tempfile.TemporaryDirectory() as folder:
            type(model).train(model, trainer=trainer, project=folder, **arguments, **_FIXED)
    except Finished as finished:
        return finished.args[0]
    finally:
        LOGGER.setLevel(level)
        unset_deterministic()
    raise RuntimeError("the trainer stopped before the steps were timed")


def _row(title: str, stock: float | None, ours: float | None, unit: str) -> str:
    if stock is None or ours is None:
        return f"{title:<30}{'not counted on this device':>34}"
    scale, digits = (1e3, 1) if unit == "ms" else (1e-6, 0 if stock > 1e8 else 1)
    cells = "".join(f"{value * scale:>10,.{digits}f} {unit}" for value in (stock, ours))
    return f"{title:<30}{cells}{stock / max(ours, 1e-9):>7.2f}x"


def report(timings: "Timings") -> str:
    from ultralytics.utils.torch_utils import get_cpu_info

    stock, ours = timings.arms["stock"], timings.arms["ours"]
    step, wait = ([statistics.fmean(getattr(arm, name)) for arm in (stock, ours)] for name in ("turns", "waits"))
    work = [whole - waited for whole, waited in zip(step, wait, strict=True)]
    device = timings.device
    names = {"cuda": lambda: torch.cuda.get_device_name(device), "cpu": lambda: f"CPU ({get_cpu_info()})"}
    lines = [
        f"{names.get(device.type, device.__str__)()}, batch {timings.batch}, {timings.imgsz} px, "
        f"{'AMP' if timings.amp else 'float32'}, {timings.workers} loader workers, {timings.steps} steps of each",
        f"ours: {timings.loss}",
        "",
        f"{'':<30}{'stock':>13}{'ours':>13}{'ratio':>8}",
        _row("step", step[0], step[1], "ms"),
        _row("  waiting for the loader", wait[0], wait[1], "ms"),
        _row("  without the waiting", work[0], work[1], "ms"),
        _row(
            "criterion, forward and back", statistics.median(stock.criterion), statistics.median(ours.criterion), "ms"
        ),
        _row("peak memory", stock.peak_bytes, ours.peak_bytes, "MB"),
        "",
    ]
    pace = timings.loader_pace
    if pace is not None and pace > _NEAR * work[1]:
        lines.append(
            f"The loader is the limit: it makes a batch in {pace * 1e3:,.1f} ms, and our step needs "
            f"{work[1] * 1e3:,.1f} ms. Expect {max(work[0], pace) / max(work[1], pace):.2f}x in a whole run, and "
            f"{work[0] / work[1]:.2f}x once it keeps up: try more workers= or cache=ram."
        )
    elif wait[1] > work[1]:
        lines.append(
            f"The loader is the limit: {wait[1] / step[1]:.0%} of our step is spent waiting for it. Without that our "
            f"step would be {work[0] / work[1]:.2f}x as fast as stock's: try cache=ram, or on a GPU more workers=."
        )
    else:
        ratios = [theirs / own for theirs, own in zip(stock.turns, ours.turns, strict=True)]
        freedom = len(ratios) - 1
        student = 2 + 2.4 / freedom + 8.3 / freedom**3  # within 2% of Student's t for a 95% interval
        noise = student * statistics.stdev(ratios) / len(ratios) ** 0.5
        clear = abs(step[0] / step[1] - 1) > noise
        lines.append(
            f"Our step is {step[0] / step[1]:.2f}x as fast as stock's, give or take {noise:.2f}"
            + ("." if clear else ": no clear difference. More steps= would narrow it.")
        )
    return "\n".join(lines)


def main(words: list[str]) -> None:
    print(report(measure(words)))
