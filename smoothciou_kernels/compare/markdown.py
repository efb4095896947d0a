"""The report as text, from the figures that report.json holds."""

import re
from typing import Any

from .detections import CONFIDENT, OFFSET_IOU
from .scoring import METRICS

_SECTIONS = {
    "all": ("Overall", ""),
    "class": ("By class", ""),
    "aspect ratio": ("By aspect ratio", "Long side over short side. A detection without an object goes by its own."),
    "contrast": ("By contrast", "Thirds of the images, by the standard deviation of their grey level (0 to 1)."),
}


def literal(text: object) -> str:
    """Whatever a name holds, Markdown shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", str(text)))


def _cell(figure: dict[str, Any]) -> str:
    if figure["mean"] is None:
        return "none"
    text = f"{figure['mean']:.1f}"
    if figure.get("difference") is None:
        return text
    interval = "" if figure["interval"] is None else " ({:+.1f} to {:+.1f})".format(*figure["interval"])
    verdict = f"**{figure['verdict']}**" if figure["verdict"] in ("higher", "lower") else figure["verdict"]
    return f"{text}<br>{figure['difference']:+.1f}{interval}<br>{verdict}"


def _table(slices: list[dict[str, Any]], by: str) -> list[str]:
    header = [*([] if by == "all" else [by, "objects"]), "loss", *METRICS]
    rows = [header, ["---"] * len(header)]
    for part in slices:
        lead = [] if by == "all" else [literal(part["name"]), str(part["objects"])]
        for name, figures in part["losses"].items():
            rows.append([*lead, literal(name), *(_cell(figures[metric]) for metric in METRICS)])
    return [f"| {' | '.join(row)} |" for row in rows]


def render(report: dict[str, Any]) -> str:
    settings = " ".join(f"{name}={value}" for name, value in report["training"].items())
    lines = [
        "# Box losses compared",
        "",
        f"Each loss trained with {report['seeds']} seed(s) and {literal(settings)}. The last epoch's weights are "
        f"scored on {report['images']} validation images with {report['slices'][0]['objects']} objects.",
        "",
        f"A cell gives the mean over the seeds in percent, then its difference from {literal(report['baseline'])} with "
        "the 95% interval, pairing runs by seed. The interval covers the seeds' luck, not the choice of images, and "
        "one cell in twenty looks clear by chance.",
        "",
        "AP and recall are COCO's, over IoU 0.5 to 0.95. The offset rate is the share of confident detections "
        f"(score {CONFIDENT} or more) whose best IoU with an object of their class is under {OFFSET_IOU}: lower is "
        "better. Soft-NMS is Gaussian, with sigma 0.5.",
    ]
    for by, (title, note) in _SECTIONS.items():
        table = _table([part for part in report["slices"] if part["by"] == by], by)
        lines += ["", f"## {title}", "", *([note, ""] if note else []), *table]
    hard = ", ".join(map(literal, report["hard_images"]))
    plots = {
        "loss_curves": ("Loss curves", "One line a run. Different box losses are on different scales."),
        "shape_error": ("Shape error", "Confident detections that meet an object, over all seeds."),
        "gradients": ("Box gradients", "Each model's own loss at those same detections, for centre, width and height."),
        "hard_images": ("Hard images", f"The first seed's confident detections in {hard}."),
    }
    for file, (title, note) in plots.items():
        lines += ["", f"## {title}", "", note, "", f"![{title}]({file}.png)"]
    return "\n".join(lines) + "\n"
