"""The report's plots."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from ultralytics.utils.patches import imread

from .dataset import Sample
from .detections import Detections
from .diagnostics import COORDINATES


def _grid(rows: int, columns: int, height: float = 3.2, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(3.6 * columns, 6), height * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def _save(figure: Figure, path: Path, legend: dict[str, Any]) -> None:
    if legend:
        box = figure.legend(legend.values(), [""] * len(legend), loc="outside lower center", ncols=min(len(legend), 4))
        for text, name in zip(box.get_texts(), legend, strict=True):
            text.set(text=name, parse_math=False)
    figure.savefig(path, dpi=100)


def plot_curves(curves: dict[str, list[dict[str, dict[int, float]]]], path: Path) -> None:
    """One line for each run, in its loss's colour."""
    logged = list(
        dict.fromkeys(
            name
            for runs in curves.values()
            for run in runs
            for name, curve in run.items()
            if len(curve) > 1 or name.startswith("train")
        )
    )
    figure, panels = _grid(-(-len(logged) // 3), 3)
    legend = {}
    for axes, name in zip(panels.flat, logged, strict=False):
        for colour, (loss, runs) in enumerate(curves.items()):
            for curve in (run.get(name, {}) for run in runs):
                (legend[loss],) = axes.plot(list(curve), list(curve.values()), ".-", color=f"C{colour}", lw=1, ms=2)
        axes.set(title=name, xlabel="epoch")
    _save(figure, path, legend)


def plot_histograms(histograms: dict[str, dict[str, dict[str, Any]]], folder: Path) -> None:
    gradients = {f"gradient {name}": f"|dL/d{name}| times the object's size" for name in COORDINATES}
    for file, labels in (("shape_error", {"shape error": "error in ln(w/h)"}), ("gradients", gradients)):
        figure, panels = _grid(1, len(labels), sharey=True)
        legend = {}
        for axes, (name, label) in zip(panels.flat, labels.items(), strict=True):
            for loss, found in histograms.items():
                counts = np.array(found[name]["counts"])
                legend[loss] = axes.stairs(100 * counts / max(counts.sum(), 1), found[name]["edges"], lw=1.5)
            axes.set(xlabel=label, xscale="log" if file == "gradients" else "linear")
        panels[0, 0].set_ylabel("% of detections")
        _save(figure, folder / f"{file}.png", legend)


def plot_images(
    samples: list[Sample], images: list[int], models: dict[str, Detections], names: dict[int, str], path: Path
) -> None:
    figure, panels = _grid(len(images), 1 + len(models), height=3.7)
    legend = {}
    for row, image in zip(panels, images, strict=True):
        sample = samples[image]
        shown = [(f"labels\n{Path(sample.file).name}", sample.boxes, sample.classes)]
        for name, found in models.items():
            rows = found.confident & (found.image == image)
            shown.append((name, found.boxes[rows], found.classes[rows]))
        pixels = imread(sample.file)[..., :3][..., ::-1]
        for axes, (title, boxes, classes) in zip(row, shown, strict=True):
            axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
            axes.set_title(title, fontsize=9, parse_math=False)
            axes.set_axis_off()
            for (x1, y1, x2, y2), category in zip(boxes, classes, strict=True):
                outline = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=f"C{category + 1}")
                legend[str(names[category])] = axes.add_patch(outline)
                if len(names) > 10:  # colours repeat
                    axes.text(x1, y1, names[category], color=outline.get_edgecolor(), fontsize=7, parse_math=False)
    _save(figure, path, legend)
