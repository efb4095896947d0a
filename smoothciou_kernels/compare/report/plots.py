"""Draws the report's plots."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib import colormaps, font_manager, rc_context, rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from ultralytics.utils.checks import check_font

from ..boxes import sides
from ..scoring.detections import Detections
from ..scoring.statistics import HIGHER, LOWER
from ..study.data import Split
from .figures import AP_PREFIX, COORDINATES
from .tables import counted, title

_CLASS_COLOURS = colormaps["Set1"]([0, 2, 4, 5, 7, 3, 6, 1])
_MOST_SCORES = 40
_EDGE = [withStroke(linewidth=1.8, foreground="black")]
_SHOWN_SIDE = 800  # pixels, as in a panel of the PDF
_LOGGED_OUTPUTS = {"(B)": "box", "(M)": "mask", "(P)": "keypoint"}


def text_settings(texts: Iterable[str]) -> Any:
    """Settings that draw these texts as they are: "$" starts no formula, and Chinese uses Ultralytics' font."""
    families = list(rcParams["font.family"])
    if not all(text.isascii() for text in texts):
        families += [family for family in font_manager.get_font_names() if family == "Arial Unicode MS"]  # on macOS
        if file := check_font("Arial.Unicode.ttf"):
            font_manager.fontManager.addfont(file)
            families.append(font_manager.get_font(file).family_name)
    # Publishers refuse PDFs with Type 3 fonts, which are matplotlib's default.
    return {"pdf.fonttype": 42, "text.parse_math": False, "axes.formatter.use_mathtext": False, "font.family": families}


def _grid(rows: int, columns: int, width: float = 3.6, height: float = 3.2, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(width * columns, 8), height * rows + 1), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def save(figure: Figure, path: Path) -> None:
    """Adds one legend for all panels, and saves the figure as PNG and as PDF. `path` has no suffix."""
    pairs = (pair for axes in figure.axes for pair in zip(*axes.get_legend_handles_labels(), strict=True))
    if legend := {label: handle for handle, label in pairs}:
        columns = max(1, min(len(legend), int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, legend))))))
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, fontsize=9, frameon=False)
    figure.savefig(f"{path}.png", dpi=100)
    figure.savefig(f"{path}.pdf", dpi=200)


def _style(arm: int, name: str) -> dict[str, Any]:
    """The baseline is wide and grey, and the others differ in their dashes, so curves that coincide all show."""
    line = {"color": f"C{arm - 1}", "linestyle": ("-", "--", ":")[(arm - 1) % 3], "lw": 1.3, "zorder": 2}
    label = f" {name}"  # a legend drops a label that starts with "_"
    return (line if arm else {"color": "0.65", "lw": 4.5, "zorder": 1.5}) | {"label": label}


def _basis(report: dict[str, Any]) -> str:
    return f"{counted(report['seeds'], 'seed')}, {report['slices'][0]['objects']:,} objects"


def _differences(report: dict[str, Any]) -> Figure:
    arms = {name: row["AP"] for name, row in report["slices"][0]["losses"].items() if name != report["baseline"]}
    figure, ((axes,),) = _grid(1, 1, width=9, height=0.9 + 0.42 * len(arms))
    for row, ap in enumerate(arms.values()):
        colour = {HIGHER: "tab:green", LOWER: "tab:red"}.get(ap["verdict"], "tab:blue")
        if ap["interval"]:
            axes.plot(ap["interval"], [row, row], "|-", color=colour, lw=2, ms=8)
        axes.plot(ap["difference"], row, "o", color=colour, ms=7)
        axes.plot(ap["differences"], [row + 0.25] * report["seeds"], ".", color="0.4", ms=5, label="one seed")
    axes.plot([], [], "o-", lw=2, label=f"mean, with a 95% interval corrected for {counted(len(arms), 'comparison')}")
    axes.axvline(0, color="black", lw=0.8, zorder=0)
    axes.set_yticks(range(len(arms)), arms)
    axes.set(ylim=(len(arms) - 0.4, -0.6), xlabel=f"difference in {title(report, 'AP')} from {report['baseline']}")
    axes.set_title(_basis(report))
    axes.grid(axis="x", alpha=0.3)
    return figure


def _precision(report: dict[str, Any]) -> Figure:
    thresholds = report["precision"][report["baseline"]]
    figure, panels = _grid(1, len(thresholds), width=4.8, height=4, sharey=True)
    for axes, threshold in zip(panels.flat, thresholds, strict=True):
        for arm, (name, curves) in enumerate(report["precision"].items()):
            axes.plot(curves[threshold], **_style(arm, name))
        axes.set(
            title=threshold.replace("IoU", "OKS" if report["metric"] == "keypoint" else "IoU"),
            xlabel="recall, %",
            xlim=(0, 100),
            ylim=(0, 102),
        )
        axes.grid(alpha=0.3)
    panels[0, 0].set_ylabel("precision, %")
    figure.suptitle(f"Precision of the {report['metric']} predictions: mean over classes and {_basis(report)}")
    return figure


def ap_by_epoch(report: dict[str, Any]) -> Figure:
    """A panel for each AP in Ultralytics' log. Each arm is the mean of its seeds, in a band from worst to best."""
    metrics = [name for name in report["curves"][report["baseline"]][0] if name.startswith(AP_PREFIX)]
    metrics.sort(key=lambda name: _LOGGED_OUTPUTS[name[-3:]] != report["metric"])
    figure, panels = _grid(max(len(metrics) // 2, 1), 2, width=4.8, height=3.6)
    for axes, metric in zip(panels.flat, metrics, strict=False):
        for arm, (name, runs) in enumerate(report["curves"].items()):
            curves = [run.get(metric, {}) for run in runs]
            epochs = [int(epoch) for epoch in curves[0] if all(epoch in curve for curve in curves)]
            values = np.array([[curve[str(epoch)] for epoch in epochs] for curve in curves])
            style = _style(arm, name if report["arms"][name]["validated"] else f"{name} (last epoch only)")
            axes.plot(epochs, values.mean(0), marker="o" if len(epochs) == 1 else None, ms=3 * style["lw"], **style)
            axes.fill_between(epochs, values.min(0), values.max(0), color=style["color"], alpha=0.15, lw=0)
        axes.set(xlabel="epoch", ylabel=f"{_LOGGED_OUTPUTS[metric[-3:]]} {'AP' if '50-95' in metric else 'AP50'}, %")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    figure.suptitle(f"Validation during training: mean and range of {counted(report['seeds'], 'seed')}")
    return figure


def _loss_curves(report: dict[str, Any]) -> Figure:
    """A panel for each loss term. Each run is one line, in its arm's colour."""
    every = (pair for runs in report["curves"].values() for run in runs for pair in run.items())
    shown = (term for term, curve in every if len(curve) > 1 or term.startswith("train"))
    terms = [term for term in dict.fromkeys(shown) if not term.startswith(AP_PREFIX)]
    figure, panels = _grid(max(-(-len(terms) // 3), 1), 3)
    for axes, term in zip(panels.flat, terms, strict=False):
        for arm, (name, runs) in enumerate(report["curves"].items()):
            for curve in (run.get(term, {}) for run in runs):
                axes.plot(
                    list(map(int, curve)), list(curve.values()), marker=".", ms=3 if arm else 9, **_style(arm, name)
                )
        axes.set(title=term, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in panels.flat[len(terms) :]:
        axes.set_axis_off()
    figure.suptitle(f"{counted(report['seeds'], 'seed')} of each arm")
    return figure


def _histograms(report: dict[str, Any], labels: dict[str, str]) -> Figure:
    figure, panels = _grid(1, len(labels), width=3, height=3.6, sharey=True)
    for axes, (quantity, label) in zip(panels.flat, labels.items(), strict=True):
        for arm, (name, found) in enumerate(report["histograms"].items()):
            counts, edges = np.array(found[quantity]["counts"]), found[quantity]["edges"]
            style = _style(arm, f"{name} ({counts.sum():,} detections)")
            axes.stairs(100 * counts / max(counts.sum(), 1), edges, **style)
        if edges[0] > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(label)
    panels[0, 0].set_ylabel("% of detections")
    return figure


def _outline(axes: Any, box: np.ndarray, **style: Any) -> np.ndarray:
    """Draws the box, and returns its top corner."""
    (width, height), degrees = sides(box[None])[0], np.degrees(box[4:].sum())
    shape = Rectangle((box[0], box[1]), width, height, angle=degrees, rotation_point="center", **style)
    corners = axes.add_patch(shape).get_corners()
    return corners[corners[:, 1].argmin()]


def _reduced(split: Split, image: int) -> np.ndarray:
    pixels = split.pixels(split.samples[image].file)
    shown = (pixels[..., ::-1] if split.channels == 3 else pixels.mean(2)).clip(0, 255).astype(np.uint8)
    scale = min(_SHOWN_SIDE / max(shown.shape[:2]), 1)
    return cv2.resize(shown, [math.ceil(side * scale) for side in shown.shape[1::-1]], interpolation=cv2.INTER_AREA)


def _draw_shape(axes: Any, split: Split, category: int, points: np.ndarray, is_label: bool) -> None:
    """Draws a mask's outline, or the keypoints that are labelled or confident. Each keypoint has its own colour."""
    if split.keypoint_sigmas:
        shown = (points[:, 2:] >= 0.5).all(1)
        colours = colormaps["hsv"](np.linspace(0, 1, len(points), endpoint=False))[shown]
        style = (
            {"s": 55, "fc": "none", "ec": colours} if is_label else {"s": 20, "fc": colours, "ec": "white", "lw": 0.6}
        )
        axes.scatter(
            *points[shown, :2].T, **style, zorder=3, label=f"{'labelled' if is_label else 'predicted'} keypoint"
        )
    elif is_label:
        axes.fill(*points.T, fill=False, ec="white", lw=1, zorder=3, path_effects=_EDGE, label="labelled mask")
    elif len(points):
        colour = _CLASS_COLOURS[category % len(_CLASS_COLOURS)]
        axes.fill(*points.T, fc=(*colour[:3], 0.4), ec=colour, lw=1, label=f"predicted mask: {split.names[category]}")


def _draw_boxes(axes: Any, split: Split, image: int, found: Detections) -> None:
    sample, rows = split.samples[image], np.flatnonzero(found.image == image)
    axes.set(xticks=[], yticks=[], xlabel=f"{counted(len(rows), 'detection')}, {counted(len(sample.boxes), 'object')}")
    for box, category in zip(sample.boxes, sample.classes, strict=True):
        colour = _CLASS_COLOURS[category % len(_CLASS_COLOURS)]
        _outline(axes, box, fc=(*colour[:3], 0.15), ec="cyan", lw=1.6, label=f"label: {split.names[category]}")
    for rank, row in enumerate(rows[np.argsort(-found.scores[rows])]):
        colour, name = _CLASS_COLOURS[found.classes[row] % len(_CLASS_COLOURS)], split.names[found.classes[row]]
        corner = _outline(axes, found.boxes[row], color=colour, fill=False, lw=0.9, label=f"detection: {name}")
        if rank < _MOST_SCORES:
            score = f"{found.scores[row]:.2f}".removeprefix("0")
            text = f"{name} {score}" if len(split.names) > len(_CLASS_COLOURS) else score
            axes.text(*corner, text, color="white", size=7, va="bottom", clip_on=True, path_effects=_EDGE)


def images_with_boxes(split: Split, images: list[int], models: dict[str, Detections], shapes: Any = ()) -> Figure:
    """A row for each arm, and a column for each image. `shapes` has each arm's result of `Evaluator.shapes`."""
    shape = max(height / width for height, width in (split.samples[image].shape for image in images))
    figure, panels = _grid(len(models), len(images), width=4, height=3.9 * min(shape, 2) + 0.3)
    for column, image in enumerate(images):
        sample, pixels = split.samples[image], _reduced(split, image)
        panels[0, column].set_title(Path(sample.file).name, fontsize=9)
        for axes, (name, found) in zip(panels[:, column], models.items(), strict=True):
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=(0, *sample.shape[::-1], 0))
            axes.set(ylabel="" if column else name, autoscale_on=False)
            _draw_boxes(axes, split, image, found)
            if shapes:
                for category, points in zip(sample.classes, sample.points, strict=True):
                    _draw_shape(axes, split, category, points, is_label=True)
                for category, points in shapes[name][column]:
                    _draw_shape(axes, split, category, points, is_label=False)
    return figure


def write_plots(report: dict[str, Any], split: Split, hard: list[int], models: Any, shapes: Any, folder: Path) -> None:
    """Writes every plot. The `hard` images are drawn with the detections of one model for each arm."""
    gradients = {f"gradient {name}": f"|dL/d{name}| times the object's size" for name in COORDINATES}
    with rc_context(text_settings([*models, *split.names.values(), *report["hard_images"]])):
        save(_differences(report), folder / "differences")
        save(ap_by_epoch(report), folder / "ap_by_epoch")
        save(_precision(report), folder / "precision_recall")
        save(_loss_curves(report), folder / "loss_curves")
        save(_histograms(report, {"shape error": "error in ln(w/h)"}), folder / "shape_error")
        save(_histograms(report, gradients), folder / "gradients")
        save(images_with_boxes(split, hard, models, shapes), folder / "hard_images")
