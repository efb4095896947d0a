"""Writes report.md from the contents of report.json."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import mean
from typing import Any

from ..scoring.detections import CONFIDENT, OFFSET_IOU
from ..scoring.metrics import METRICS
from ..scoring.statistics import HIGHER, LOWER, spread

_SLICINGS = {
    "size": "These are COCO's sizes, in the image's own pixels: small is under 32², and large is 96² or more.",
    "class": "",
    "aspect ratio": "The aspect ratio is a box's long side divided by its short side.",
    "contrast": "The images are split into thirds by the standard deviation of their grey level (0 to 1).",
}
_CONDITIONS = {
    "workers": "numbers of loader workers, which changes the augmentation",
    "device": "devices",
    "ultralytics": "versions of Ultralytics",
}
_PLOTS = {
    "loss_curves": ("Loss curves", "Each line is one run. Box losses differ in scale, so compare only their shapes."),
    "shape_error": ("Shape error", "The error in aspect ratio of the confident detections that overlap an object."),
    "gradients": ("Box gradients", "The gradient of each arm's own loss at those detections, for x, y, w and h."),
    "hard_images": ("Hard images", "The images with the most errors: their labels, and the first seed's detections."),
}


def literal(text: object) -> str:
    """Escapes text so that Markdown shows it exactly as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", str(text)))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _mean_and_sd(figure: dict[str, Any], seeds: int, sign: str = "") -> str:
    if figure["mean"] is None:
        return "none"
    text = f"{figure['mean']:{sign}.1f}" + ("" if figure["sd"] is None else f" ± {figure['sd']:.1f}")
    return text if figure["seeds"] == seeds else f"{text} ({figure['seeds']} of {seeds} seeds)"


def _difference(figure: dict[str, Any]) -> str:
    if figure.get("difference") is None:
        return ""
    interval = "" if figure["interval"] is None else " ({:+.1f} to {:+.1f})".format(*figure["interval"])
    return f"{figure['difference']:+.1f}{interval}"


def _duration(figure: dict[str, Any]) -> str:
    seconds = figure["mean"]
    if seconds is None:
        return "unknown"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _on_cpu(report: dict[str, Any]) -> bool:
    return any(run["device_type"] == "cpu" for arm in report["arms"].values() for run in arm["runs"])


def _main_table(report: dict[str, Any]) -> str:
    times = {"seconds": "training time", **({"cpu_seconds": "CPU time"} if _on_cpu(report) else {})}
    rows = []
    for name, arm in report["arms"].items():
        figure, memory = report["slices"][0]["losses"][name]["AP"], arm["peak_bytes"]["mean"]
        verdict = figure.get("verdict", "baseline")
        rows.append(
            [
                f"{literal(name)} †" if any(run["resumed"] for run in arm["runs"]) else literal(name),
                str(figure["seeds"]),
                _mean_and_sd(figure, report["seeds"]),
                _difference(figure),
                f"**{verdict}**" if verdict in (HIGHER, LOWER) else verdict,
                *(_duration(arm[cost]) for cost in times),
                "unknown" if memory is None else f"{memory / 2**20:,.0f} MiB",
            ]
        )
    return _table(["arm", "seeds", "AP ± sd", "difference", "verdict", *times.values(), "peak memory"], rows)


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


def _detections(figures: dict[str, Any]) -> str:
    return f"{mean(figures['detections']):,.0f}"


def _other_measures(report: dict[str, Any]) -> str:
    rows = (
        [
            literal(name),
            *(_mean_and_sd(figures[metric], report["seeds"]) for metric in METRICS[1:]),
            _detections(figures),
        ]
        for name, figures in report["slices"][0]["losses"].items()
    )
    return _table(["arm", *METRICS[1:], "confident detections"], rows)


def _slice_table(report: dict[str, Any], by: str, metric: str) -> str:
    def cell(figures: dict[str, Any]) -> str:
        figure = figures[metric]
        if "difference" in figure:
            text = _mean_and_sd(spread(figure["differences"]), report["seeds"], sign="+")
        else:
            text = _mean_and_sd(figure, report["seeds"])
        return f"{text} of {_detections(figures)}" if metric == "offset rate" else text

    parts = (part for part in report["slices"] if part["by"] == by)
    rows = ([literal(part["name"]), f"{part['objects']:,}", *map(cell, part["losses"].values())] for part in parts)
    return _table([f"{metric} by {by}", "objects", *map(literal, report["arms"])], rows)


def _slices(report: dict[str, Any]) -> Iterable[str]:
    for by, note in _SLICINGS.items():
        yield from (f"### By {by}", note, _slice_table(report, by, "AP"))
        yield f"<details><summary>{', '.join(METRICS[1:])} (with the number of detections)</summary>"
        yield from (*(_slice_table(report, by, metric) for metric in METRICS[1:]), "</details>")


def _soft_nms(report: dict[str, Any]) -> str:
    rows = (
        [literal(name), *(_difference(figures[metric]) or "none" for metric in METRICS), _detections(figures)]
        for name, figures in report["soft_nms"].items()
    )
    return _table(["arm", *METRICS, "confident detections"], rows)


def _method(report: dict[str, Any]) -> Iterable[str]:
    def seen(condition: str) -> str:
        values = (run[condition] for arm in report["arms"].values() for run in arm["runs"])
        return literal(", ".join(dict.fromkeys(filter(None, values))))

    def listed(arguments: dict[str, str]) -> str:
        return literal(" ".join(f"{name}={value}" for name, value in arguments.items()))

    devices = f" on {seen('device')}" if seen("device") else ""
    yield (
        f"Each arm trained with {counted(report['seeds'], 'seed')} and {listed(report['training'])}, in Ultralytics "
        f"{seen('ultralytics')}{devices}. The boxes that the last epoch's weights predict are scored. AP and recall "
        "are COCO's, averaged over IoU 0.5 to 0.95, but without COCO's limit of 100 detections for each image."
    )
    if any(name != arm["loss"] or arm["training"] for name, arm in report["arms"].items()):
        rows = ([literal(name), literal(arm["loss"]), listed(arm["training"])] for name, arm in report["arms"].items())
        yield _table(["arm", "loss", "its own arguments"], rows)


def markdown(report: dict[str, Any]) -> str:
    seeds, baseline, others = counted(report["seeds"], "seed"), literal(report["baseline"]), len(report["arms"]) - 1
    memory = "the tensors of the first step took on a CPU" if _on_cpu(report) else "torch allocated on one GPU"
    blocks = [
        "# Box losses compared",
        literal(report["answer"]),
        "![Each arm's difference in AP, with its interval](differences.png)",
        _main_table(report),
        f"An arm is one loss with its settings. AP is in percent, measured on {report['slices'][0]['objects']:,} "
        f"objects in {report['images']:,} images of the {report['split']} split, and sd is its standard deviation over "
        f"the seeds. The difference is the arm's AP minus that of {baseline} with the same seed. Its 95% confidence "
        f"interval, in brackets, is corrected for {counted(others, 'comparison')}. It covers the variation between "
        f"seeds, but not the choice of images. Times are for one run. Peak memory is the most that {memory}.",
        _notes(report),
        "## Exploratory",
        "The figures below get no verdict, because among so many some will stand out by chance. If one of them looks "
        "promising, test it in a new study.",
        "### Other measures",
        f"Each value is the mean ± sd over {seeds}. A confident detection has a score of {CONFIDENT} or more. The "
        f"offset rate is the share of those whose IoU with every object of their class is under {OFFSET_IOU}, so lower "
        "is better.",
        _other_measures(report),
        "![Precision and recall](precision_recall.png)",
        f"The next tables split the objects into slices. For {baseline} they give the mean ± sd over {seeds}. For each "
        "other arm they give its difference from that, ± the sd of the difference. AP is a mean over classes, so it is "
        "noisy if a class has few objects in a slice. report.csv has the figures for every seed.",
        *_slices(report),
        "### Soft-NMS",
        "How each measure changes when the same weights use Gaussian Soft-NMS (sigma 0.5) instead of NMS. The 95% "
        "intervals are not corrected for the number of comparisons.",
        _soft_nms(report),
    ]
    for file, (title, note) in _PLOTS.items():
        blocks += [f"### {title}", note, f"![{title}]({file}.png)"]
    blocks += ["## Method", *_method(report)]
    return "\n\n".join(filter(None, blocks)) + "\n"
