"""`smoothciou bench`."""

import statistics
from typing import TYPE_CHECKING

from .parser import one_each

if TYPE_CHECKING:
    from ..diagnostics.steps import Timings


_REFUSED = ("project", "name", "exist_ok", "save_dir", "save_period", "resume", "time", "distill_model")
# The loader is the limit if a batch takes it this share of our step. Without workers, it is if we wait half the time.
_NEAR = 0.9


def measure(given: list[str]) -> "Timings":
    from ..yolo.arguments import check_training, load_model, read_pair, take_loss_options, with_cfg_file

    from ..diagnostics.steps import FIXED, time_steps  # isort: skip  (after yolo, which says how to install it)

    arguments = one_each(map(read_pair, given))
    for name, value in arguments.items():
        if name in _REFUSED or value != FIXED.get(name, value):
            raise ValueError(f"bench takes no {name}=: it times plain steps, and saves no run")
    # A run's args.yaml, given as cfg=, holds all of those.
    arguments = {name: value for name, value in with_cfg_file(arguments).items() if name not in (*_REFUSED, *FIXED)}
    steps, options = arguments.pop("steps", None), take_loss_options(arguments)
    if steps is not None and not (type(steps) is int and steps > 0):
        raise ValueError(f"steps must be a whole number above 0, not {steps!r}")
    check_training(arguments)
    if not (arguments.get("model") and isinstance(arguments.get("data"), str)):
        raise ValueError("bench needs model= and data=, such as model=yolo11n.pt data=night.yaml")
    model = load_model(arguments.pop("model"), arguments.pop("task", None))
    print("Timing stock and ours in turns...", flush=True)
    return time_steps(model, options, arguments, steps)


def _row(title: str, stock: float | None, ours: float | None, unit: str) -> str:
    if stock is None or ours is None:
        return f"{title:<30}{'not counted on this device':>34}"
    scale, digits = (1e3, 1) if unit == "ms" else (1e-6, 0 if stock > 1e8 else 1)
    cells = "".join(f"{value * scale:>10,.{digits}f} {unit}" for value in (stock, ours))
    return f"{title:<30}{cells}{stock / max(ours, 1e-9):>7.2f}x"


def report(timings: "Timings") -> str:
    stock, ours = timings.stock, timings.ours
    step, wait = ([statistics.fmean(getattr(times, name)) for times in (stock, ours)] for name in ("turns", "waits"))
    work = [whole - waited for whole, waited in zip(step, wait, strict=True)]
    lines = [
        timings.conditions,
        "",
        f"{'':<30}{'stock':>13}{'ours':>13}{'ratio':>8}",
        _row("step", step[0], step[1], "ms"),
        _row("  waiting for the loader", wait[0], wait[1], "ms"),
        _row("  without the waiting", work[0], work[1], "ms"),
        _row("criterion, forward and back", stock.criterion, ours.criterion, "ms"),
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


def main(given: list[str]) -> None:
    print(report(measure(given)))
