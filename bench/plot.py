"""The op benchmark's plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_op(results: list[dict[str, Any]], device: str, path: Path) -> None:
    shown = [row for row in results if row["kind"] == "smooth_ciou" and not row["masked"]]
    shown.sort(key=lambda row: row["rows"])
    if not shown:
        return
    names, dtypes = (list(dict.fromkeys(row[key] for row in shown)) for key in ("contender", "dtype"))
    figure = Figure(figsize=(3 + 4.5 * len(dtypes), 4.5), layout="constrained")
    panels = figure.subplots(1, len(dtypes), squeeze=False, sharey=True)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        for colour, name in enumerate(names):
            rows = [row for row in shown if row["contender"] == name and row["dtype"] == dtype]
            style = ":" if name.startswith("limit") else "o-"
            sizes, times = [row["rows"] for row in rows], [row["median_us"] for row in rows]
            axes.loglog(sizes, times, style, color=f"C{colour}", label=name, markersize=4)
        axes.set(title=dtype, xlabel="boxes")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds, forward and backward")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"Smooth CIoU on {device}")
    figure.savefig(path, dpi=100)
