"""Writes report.md from the contents of report.json."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..scoring.detections import CONFIDENT, OFFSET_IOU
from ..scoring.metrics import METRICS
from ..scoring.statistics import HIGHER, LOWER
from . import tables
from .tables import TITLES, counted

_SLICINGS = {
    "size": "These are COCO's sizes of a box, in the image's own pixels: small is under 32², and large is 96² or more.",
    "class": "",
    "aspect ratio": "The aspect ratio is a box's long side divided by its short side.",
    "contrast": "The images are split into thirds by the standard deviation of the mean of their channels (0 to 1).",
}
_CONDITIONS = {
    "workers": "numbers of loader workers, which changes the augmentation",
    "device": "devices",
    "ultralytics": "versions of Ultralytics",
}
_ORIENTED = (
    "The boxes are oriented. They are matched by the exact IoU of the rectangles, and sliced by their own sides. "
    "Ultralytics matches by ProbIoU, so its log and the plot of AP by epoch usually show a higher AP."
)
_PLOTS = {
    "loss_curves": ("Loss curves", "Each line is one run. Box losses differ in scale, so compare only their shapes."),
    "shape_error": ("Shape error", "The error in aspect ratio of the confident detections that overlap an object."),
    "gradients": ("Box gradients", "The gradient of each arm's own loss at those detections, for x, y, w and h."),
    "hard_images": (
        "Hard images",
        "The images with the most box errors: labels, and the first seed's detections.",
    ),
}


def literal(text: object) -> str:
    """Escapes text so that Markdown shows it exactly as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", str(text)))


def _table(table: tables.Table, ends_in_verdicts: bool = False) -> str:
    header, *rows = ([literal(cell) for cell in row] for row in table)
    if ends_in_verdicts:
        rows = [[*cells, f"**{verdict}**" if verdict in (HIGHER, LOWER) else verdict] for *cells, verdict in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _notes(report: dict[str, Any]) -> str:
    """Lists the warnings about the data, and every way in which some runs were trained differently."""
    runs = {f"{name} seed {seed}": run for name, arm in report["arms"].items() for seed, run in enumerate(arm["runs"])}
    notes = list(report["warnings"])
    if resumed := [name for name, run in runs.items() if run["resumed"]]:
        notes.append(
            f"† Resumed after an interruption: {'; '.join(resumed)}. A resumed run sees different batches, which can "
            "change its AP by about a point. To train it again without a break, delete its folder."
        )
    unplanned = defaultdict(list)
    for name, run in runs.items():
        for argument, value in run["deviations"].items():
            unplanned[f"{argument}={value}"].append(name)
    notes += [
        f"Trained with {what}, which is not what was asked: {'; '.join(names)}." for what, names in unplanned.items()
    ]
    for condition, title in _CONDITIONS.items():
        groups = defaultdict(list)
        for name, run in runs.items():
            if run[condition]:
                groups[run[condition]].append(name)
        if len(groups) > 1:
            *fewer, most = sorted(groups, key=lambda value: len(groups[value]))
            listed = "".join(f"{value} for {'; '.join(groups[value])}, " for value in fewer)
            notes.append(f"The runs had different {title}: {listed}and {most} for the rest.")
    if adopted := [name for name, run in runs.items() if run["adopted"]]:
        notes.append(f"The data and model files were checked only by path and date for: {'; '.join(adopted)}.")
    return "\n".join(f"- {literal(note)}" for note in notes)


def _ap_by_epoch(report: dict[str, Any]) -> Iterable[str]:
    yield "### AP by epoch"
    yield "These are Ultralytics' own figures on the val split, so they can differ from the table's."
    if unvalidated := [literal(name) for name, arm in report["arms"].items() if not arm["validated"]]:
        yield f"With val=False, only the last epoch is validated. So there is no curve for: {'; '.join(unvalidated)}."
    if len(unvalidated) < len(report["arms"]):
        yield "![AP by epoch](ap_by_epoch.png)"


def _other_output(report: dict[str, Any]) -> Iterable[str]:
    if table := tables.other_output(report):
        yield f"### Differences in {table[0][-1]}"
        yield (
            f"Each arm's difference from {literal(report['baseline'])}, with a 95% interval that is not corrected for "
            "the number of comparisons."
        )
        yield _table(table)


def _slices(report: dict[str, Any]) -> Iterable[str]:
    for by, note in _SLICINGS.items():
        yield from (f"### By {by}", note, _table(tables.slices(report, by, "AP")))
        yield f"<details><summary>{', '.join(map(TITLES.__getitem__, METRICS[1:]))} (with detection counts)</summary>"
        yield from (*(_table(tables.slices(report, by, metric)) for metric in METRICS[1:]), "</details>")


def _soft_nms(report: dict[str, Any]) -> Iterable[str]:
    if report["soft_nms"]:
        yield "### Soft-NMS"
        yield (
            "How each measure changes when the same weights use Gaussian Soft-NMS (sigma 0.5) instead of NMS. The 95% "
            "intervals are not corrected for the number of comparisons."
        )
        yield _table(tables.soft_nms(report))


def _method(report: dict[str, Any]) -> str:
    def seen(condition: str) -> str:
        values = (run[condition] for arm in report["arms"].values() for run in arm["runs"])
        return literal(", ".join(dict.fromkeys(filter(None, values))))

    arguments = literal(" ".join(f"{name}={value}" for name, value in report["training"].items()))
    devices = f" on {seen('device')}" if seen("device") else ""
    return (
        f"Each arm trained with {counted(report['seeds'], 'seed')} and {arguments}, in Ultralytics "
        f"{seen('ultralytics')}{devices}. The last epoch's weights are scored. AP and average recall are COCO's, "
        "averaged over IoU 0.5 to 0.95, but without COCO's limit of 100 detections for each image."
    )


def markdown(report: dict[str, Any]) -> str:
    seeds, baseline, others = counted(report["seeds"], "seed"), literal(report["baseline"]), len(report["arms"]) - 1
    memory = "the tensors of the first step took on a CPU" if tables.on_cpu(report) else "torch allocated on one GPU"
    blocks = [
        "# Box losses compared",
        literal(report["answer"]),
        "![Each arm's difference in AP, with its interval](differences.png)",
        _table(tables.verdicts(report), ends_in_verdicts=True),
        f"An arm is one loss with its settings. AP is in percent, for the {report['metric']} predictions of "
        f"{report['slices'][0]['objects']:,} objects in {report['images']:,} images of the {report['split']} split, "
        "and sd is its standard deviation over the seeds. "
        f"The difference is the arm's AP minus that of {baseline} with the same seed. Its 95% confidence "
        f"interval, in brackets, is corrected for {counted(others, 'comparison')}. It covers the variation between "
        "seeds, but not the choice of images.",
        _notes(report),
        "## Results",
        _table(tables.results(report)),
        f"{tables.results_caption(report)} report.tex has this table for LaTeX. Each plot is also saved as PDF.",
        *_ap_by_epoch(report),
        "## Exploratory",
        "The figures below get no verdict, because among so many some will stand out by chance. If one of them looks "
        "promising, test it in a new study.",
        *_other_output(report),
        "### Other measures",
        f"Each value is the mean ± sd over {seeds}. A confident detection has a score of {CONFIDENT} or more. The "
        f"offset rate is the share of those whose IoU with every object of their class is under {OFFSET_IOU}, so lower "
        "is better.",
        _table(tables.other_measures(report)),
        f"Peak memory is the most that {memory}.",
        _table(tables.costs(report)),
        "![Precision and recall](precision_recall.png)",
        f"The next tables split the objects into slices. Each cell has the mean ± sd over {seeds}. In brackets is the "
        f"difference from {baseline}, ± the sd of that difference. AP is a mean over classes, so it is noisy if a "
        "class has few objects in a slice. report.csv has the figures for every seed.",
        *_slices(report),
        *_soft_nms(report),
    ]
    for file, (title, note) in _PLOTS.items():
        blocks += [f"### {title}", note, f"![{title}]({file}.png)"]
    blocks += ["## Method", _method(report), _ORIENTED if report["task"] == "obb" else ""]
    return "\n\n".join(filter(None, blocks)) + "\n"
