"""The report's plots."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rc_context, rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from ultralytics.utils.checks import check_font

from ..scoring.detections import Detections
from ..scoring.statistics import HIGHER, LOWER
from ..study.data import Split
from .figures import COORDINATES
from .text import counted

# A name with dollar signs is no formula.
_PLAIN_TEXT: Any = {"text.parse_math": False, "axes.formatter.use_mathtext": False}
_CLASS_COLOURS = colormaps["Set1"]([0, 2, 4, 5, 7, 3, 6, 1])
_MOST_SCORES = 40


def _text_settings(texts: Iterable[str]) -> Any:
    """Letters that matplotlib's font lacks, such as Chinese ones, come from the font of Ultralytics' own plots."""
    if all(text.isascii() for text in texts):
        return _PLAIN_TEXT
    families = [family for family in font_manager.get_font_names() if family == "Arial Unicode MS"]  # as on macOS
    if file := check_font("Arial.Unicode.ttf"):
        font_manager.fontManager.addfont(file)
        families.append(font_manager.get_font(file).family_name)
    return _PLAIN_TEXT | {"font.family": [*rcParams["font.family"], *families]}


def _grid(rows: int, columns: int, width: float = 3.6, height: float = 3.2, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(width * columns, 8), height * rows + 1), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _save(figure: Figure, path: Path, legend: dict[str, Any]) -> None:
    if legend:
        columns = max(1, min(len(legend), int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, legend))))))
        box = figure.legend(
            legend.values(), [""] * len(legend), loc="outside lower center", ncols=columns, fontsize=9, frameon=False
        )
        for text, name in zip(box.get_texts(), legend, strict=True):
            text.set_text(name)  # a legend drops a label that starts with an underscore
    figure.savefig(path, dpi=100)


def _style(arm: int) -> dict[str, Any]:
    """The baseline is black, and the dashes change when the colours run out."""
    return {"color": f"C{arm - 1}" if arm else "black", "linestyle": ("-", "--", ":")[max(arm - 1, 0) // 10 % 3]}


def _basis(report: dict[str, Any]) -> str:
    return f"{counted(report['seeds'], 'seed')}, {report['slices'][0]['objects']:,} objects"


def plot_differences(report: dict[str, Any], path: Path) -> None:
    arms = {name: row["AP"] for name, row in report["slices"][0]["losses"].items() if name != report["baseline"]}
    figure, ((axes,),) = _grid(1, 1, width=9, height=0.9 + 0.42 * len(arms))
    legend = {}
    for row, ap in enumerate(arms.values()):
        colour = {HIGHER: "tab:green", LOWER: "tab:red"}.get(ap["verdict"], "tab:blue")
        if ap["interval"]:
            axes.plot(ap["interval"], [row, row], "|-", color=colour, lw=2, ms=8)
        axes.plot(ap["difference"], row, "o", color=colour, ms=7)
        heights = [row + 0.25] * len(ap["differences"])
        (legend["one seed"],) = axes.plot(ap["differences"], heights, ".", color="0.4", ms=5)
    meaning = f"mean, with a 95% interval that allows for {counted(len(arms), 'comparison')}"
    (legend[meaning],) = axes.plot([], [], "o-", lw=2)
    axes.axvline(0, color="black", lw=0.8, zorder=0)
    axes.set_yticks(range(len(arms)), arms)
    axes.set(ylim=(len(arms) - 0.4, -0.6), xlabel=f"AP minus {report['baseline']}'s, in points", title=_basis(report))
    axes.grid(axis="x", alpha=0.3)
    _save(figure, path, legend)


def plot_precision(report: dict[str, Any], path: Path) -> None:
    thresholds = report["precision"][report["baseline"]]
    figure, panels = _grid(1, len(thresholds), width=4.8, height=4, sharey=True)
    legend = {}
    for axes, threshold in zip(panels.flat, thresholds, strict=True):
        for arm, (name, curves) in enumerate(report["precision"].items()):
            (legend[name],) = axes.plot(curves[threshold], lw=1.2, **_style(arm))
        axes.set(title=threshold, xlabel="recall, %", xlim=(0, 100), ylim=(0, 102))
        axes.grid(alpha=0.3)
    panels[0, 0].set_ylabel("precision, %")
    figure.suptitle(f"Mean over classes and {_basis(report)}")
    _save(figure, path, legend)


def plot_curves(report: dict[str, Any], path: Path) -> None:
    """One line for each run, in its arm's colour."""
    curves = report["curves"]
    every = (pair for runs in curves.values() for run in runs for pair in run.items())
    logged = list(dict.fromkeys(name for name, curve in every if len(curve) > 1 or name.startswith("train")))
    figure, panels = _grid(max(-(-len(logged) // 3), 1), 3)
    legend = {}
    for axes, name in zip(panels.flat, logged, strict=False):
        for arm, (loss, runs) in enumerate(curves.items()):
            for curve in (run.get(name, {}) for run in runs):
                (legend[loss],) = axes.plot(
                    list(map(int, curve)), list(curve.values()), marker=".", lw=1, ms=2, **_style(arm)
                )
        axes.set(title=name, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in panels.flat[len(logged) :]:
        axes.set_axis_off()
    figure.suptitle(f"{counted(report['seeds'], 'seed')} of each arm")
    _save(figure, path, legend)


def plot_histograms(report: dict[str, Any], labels: dict[str, str], path: Path) -> None:
    figure, panels = _grid(1, len(labels), width=3, height=3.6, sharey=True)
    legend = {}
    for axes, (name, label) in zip(panels.flat, labels.items(), strict=True):
        for arm, (loss, found) in enumerate(report["histograms"].items()):
            counts, edges = np.array(found[name]["counts"]), found[name]["edges"]
            line = axes.stairs(100 * counts / max(counts.sum(), 1), edges, lw=1.2, **_style(arm))
            legend[f"{loss} ({counts.sum():,} detections)"] = line
        if edges[0] > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(label)
    panels[0, 0].set_ylabel("% of detections")
    _save(figure, path, legend)


def plot_figures(report: dict[str, Any], folder: Path) -> None:
    gradients = {f"gradient {name}": f"|dL/d{name}| times the object's size" for name in COORDINATES}
    with rc_context(_text_settings(report["arms"])):
        plot_differences(report, folder / "differences.png")
        plot_precision(report, folder / "precision_recall.png")
        plot_curves(report, folder / "loss_curves.png")
        plot_histograms(report, {"shape error": "error in ln(w/h)"}, folder / "shape_error.png")
        plot_histograms(report, gradients, folder / "gradients.png")


def _outline(axes: Any, box: np.ndarray, **style: Any) -> Any:
    return axes.add_patch(Rectangle((box[0], box[1]), *(box[2:] - box[:2]), **style))


def _draw_image(axes: Any, split: Split, image: int, found: Detections, legend: dict[str, Any]) -> str:
    sample, rows = split.samples[image], np.flatnonzero(found.image == image)
    pixels = split.pixels(sample.file)
    shown = pixels[..., ::-1].clip(0, 255).astype(np.uint8) if split.channels == 3 else pixels.mean(2)
    axes.imshow(shown, cmap="gray", vmin=0, vmax=255, extent=(0, pixels.shape[1], pixels.shape[0], 0))
    axes.set(xticks=[], yticks=[])
    for box, category in zip(sample.boxes, sample.classes, strict=True):
        colour = _CLASS_COLOURS[category % len(_CLASS_COLOURS)]
        legend[f"label: {split.names[category]}"] = _outline(axes, box, fc=(*colour[:3], 0.15), ec="cyan", lw=1.6)
    for rank, row in enumerate(rows[np.argsort(-found.scores[rows])]):
        colour, name = _CLASS_COLOURS[found.classes[row] % len(_CLASS_COLOURS)], split.names[found.classes[row]]
        legend[f"detection: {name}"] = _outline(axes, found.boxes[row], color=colour, fill=False, lw=0.9)
        if rank < _MOST_SCORES:
            text = f"{name} " * (len(split.names) > len(_CLASS_COLOURS)) + f"{found.scores[row]:.2f}".removeprefix("0")
            edge = [withStroke(linewidth=1.5, foreground="black")]
            axes.text(*found.boxes[row, :2], text, color="white", size=7, va="bottom", clip_on=True, path_effects=edge)
    return f"{len(rows)} detections, {len(sample.boxes)} objects"


def plot_images(split: Split, images: list[int], models: dict[str, Detections], path: Path) -> None:
    """A row for each arm."""
    legend: dict[str, Any] = {}
    files = [Path(split.samples[image].file).name for image in images]
    with rc_context(_text_settings([*split.names.values(), *models, *files])):
        shape = max(height / width for height, width in (split.samples[image].shape for image in images))
        figure, panels = _grid(len(models), len(images), width=4, height=3.9 * min(shape, 2) + 0.3)
        for row, (name, found) in zip(panels, models.items(), strict=True):
            row[0].set_ylabel(name, fontsize=10)
            for axes, image in zip(row, images, strict=True):
                axes.set_xlabel(_draw_image(axes, split, image, found, legend), fontsize=9)
        for axes, file in zip(panels[0], files, strict=True):
            axes.set_title(file, fontsize=9)
        _save(figure, path, dict(sorted(legend.items())))
