"""`smoothciou bench`."""

import importlib.util
import os
import statistics
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from .._checks import check_count
from ..core import backends
from ..diagnostics.checks import describe_machine
from ..diagnostics.speed import against_eager
from ..diagnostics.timing import device_name
from .parser import one_each

if TYPE_CHECKING:
    from ..diagnostics.steps import Timings

_REFUSED = ("project", "name", "exist_ok", "save_dir", "save_period", "resume", "time", "distill_model")
_SUFFIXES = {"segment": "-seg", "pose": "-pose", "obb": "-obb"}
# The loader is the limit if a batch takes it this share of our step. Without workers, it is if we wait half the time.
_NEAR = 0.9


def measure(given: list[str]) -> "Timings":
    from ..yolo.arguments import check_training, load_model, read_pair, take_loss_options, with_cfg_file

    from ..diagnostics.scenes import made_up_data  # isort: skip  (after yolo, which says how to install it)
    from ..diagnostics.steps import FIXED, time_steps

    arguments = one_each(map(read_pair, given))
    for name, value in arguments.items():
        if name in _REFUSED or value != FIXED.get(name, value):
            raise ValueError(f"bench takes no {name}=: it times plain steps, and saves no run")
    # A run's args.yaml, given as cfg=, holds all of those.
    arguments = {name: value for name, value in with_cfg_file(arguments).items() if name not in (*_REFUSED, *FIXED)}
    steps, options = arguments.pop("steps", None), take_loss_options(arguments)
    if steps is not None:
        check_count("steps", steps)
    check_training(arguments)
    task, data = arguments.pop("task", None), arguments.pop("data", None)
    model = load_model(arguments.pop("model", None) or f"yolo11n{_SUFFIXES.get(task, '')}.yaml", task)
    if not data:  # the loader is not what is asked about, and a CPU would take many minutes over a usual batch
        on_cpu = not torch.cuda.is_available() or str(arguments.get("device")).lower() == "cpu"
        arguments = {"cache": "ram"} | ({"batch": 2, "nbs": 2} if on_cpu else {}) | arguments
    print("Timing stock and ours in turns...", flush=True)
    with nullcontext(str(data)) if data else made_up_data(model.task) as arguments["data"]:
        return time_steps(model, options, arguments, steps)


def _row(title: str, stock: float, ours: float, unit: str) -> str:
    if unit == "MB" and not stock:
        return f"{title:<30}{'not counted on this device':>34}"
    scale, digits = (1e3, 1) if unit == "ms" else (1e-6, 0 if stock > 1e8 else 1)
    cells = "".join(f"{value * scale:>10,.{digits}f} {unit}" for value in (stock, ours))
    return f"{title:<30}{cells}{stock / max(ours, 1e-9):>7.2f}x"


def report(timings: "Timings") -> str:
    from scipy import stats

    stock, ours = timings.stock, timings.ours
    step, wait = ([statistics.fmean(getattr(times, name)) for times in (stock, ours)] for name in ("turns", "waits"))
    work = [whole - waited for whole, waited in zip(step, wait, strict=True)]
    lines = [
        timings.conditions,
        f"{'':<30}{'stock':>13}{'ours':>13}{'ratio':>8}",
        _row("step", step[0], step[1], "ms"),
        _row("  waiting for the loader", wait[0], wait[1], "ms"),
        _row("  without the waiting", work[0], work[1], "ms"),
        _row("criterion, forward and back", stock.criterion, ours.criterion, "ms"),
        _row("peak memory", stock.peak_bytes, ours.peak_bytes, "MB"),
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
        noise = stats.t.isf(0.025, len(ratios) - 1) * stats.sem(ratios)
        clear = abs(step[0] / step[1] - 1) > noise
        lines.append(
            f"Our step is {step[0] / step[1]:.2f}x as fast as stock's, give or take {noise:.2f}"
            + ("." if clear else ": no clear difference. More steps= would narrow it.")
        )
    return "\n".join(lines)


def main(given: list[str]) -> None:
    if any(word.startswith(("data=", "cfg=")) for word in given):
        return print(report(measure(given)))
    os.environ["YOLO_OFFLINE"] = "true"  # or importing Ultralytics looks up a host
    if given or importlib.util.find_spec("ultralytics"):
        timings = measure(given)
        steps = f"Whole steps on made-up scenes: {report(timings)}"
        device = timings.device if timings.device.type == "cuda" else torch.device("cpu")
    else:
        steps = 'Whole steps were not timed. To time them, run `pip install ".[yolo]"` in the source folder.'
        device = backends.devices()[int(torch.cuda.is_available())]
    print("To report these figures, paste the block below.\n\n```")
    print(", ".join(f"{name} {text}" for name, text in describe_machine().items()))
    print(f"Smooth CIoU alone, forward and back, on {device_name(device)} with {torch.get_num_threads()} CPU thread(s)")
    print(f"{backends.choose('auto', device).name}: {against_eager('auto', device)}\n\n{steps}\n```")
