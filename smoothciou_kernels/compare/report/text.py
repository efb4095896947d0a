"""The report as text, from the figures that report.json holds."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import mean
from typing import Any

from ..scoring.detections import CONFIDENT, OFFSET_IOU
from ..scoring.metrics import METRICS
from ..scoring.statistics import HIGHER, LOWER

_SLICINGS = {
    "size": "COCO's ranges of a box's area in the image's own pixels: small is under 32², large from 96².",
    "class": "",
    "aspect ratio": "Long side over short side.",
    "contrast": "Thirds of the images, by the standard deviation of their grey level (0 to 1).",
}
_CONDITIONS = {"workers": "loader workers, which change the samples", "device": "devices", "ultralytics": "Ultralytics"}


def literal(text: object) -> str:
    """Whatever a name holds, Markdown shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", re.sub(r"[\r\n]+", " ", str(text)))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _level(figure: dict[str, Any], seeds: int) -> str:
    if figure["mean"] is None:
        return "none"
    text = f"{figure['mean']:.1f}" + ("" if figure["sd"] is None else f" ± {figure['sd']:.1f}")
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
                literal(name) + " †" * any(run["resumed"] for run in arm["runs"]),
                str(figure["seeds"]),
                _level(figure, report["seeds"]),
                _difference(figure),
                f"**{verdict}**" if verdict in (HIGHER, LOWER) else verdict,
                *(_duration(arm[cost]) for cost in times),
                "unknown" if memory is None else f"{memory / 2**20:,.0f} MiB",
            ]
        )
    return _table(["arm", "seeds", "AP ± sd", "difference", "verdict", *times.values(), "peak memory"], rows)


def _notes(report: dict[str, Any]) -> str:
    """Whatever set one run's training apart from another's."""
    runs = {f"{name} seed {seed}": run for name, arm in report["arms"].items() for seed, run in enumerate(arm["runs"])}
    notes = list(report["warnings"])
    if resumed := [name for name, run in runs.items() if run["resumed"]]:
        notes.append(
            f"† Resumed after an interruption: {'; '.join(resumed)}. Such a run sees other batches, and can end a "
            "point of AP away. Delete its folder to train it again in one go."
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
        notes.append(f"No record of the files' contents exists for {'; '.join(adopted)}: only paths and dates agree.")
    return "\n".join(f"- {literal(note)}" for note in notes)


def _detections(figures: dict[str, Any]) -> str:
    return f"{mean(figures['detections']):,.0f}"


def _other_measures(report: dict[str, Any]) -> str:
    rows = (
        [literal(name), *(_level(figures[metric], report["seeds"]) for metric in METRICS[1:]), _detections(figures)]
        for name, figures in report["slices"][0]["losses"].items()
    )
    return _table(["arm", *METRICS[1:], "confident detections"], rows)


def _slice_table(report: dict[str, Any], by: str, metric: str) -> str:
    def cell(figures: dict[str, Any]) -> str:
        figure = figures[metric]
        if "difference" not in figure or figure["difference"] is None:
            text = _level(figure, report["seeds"]) if "difference" not in figure else "none"
        else:
            gaps = {"mean": figure["difference"], "sd": figure["difference_sd"]}
            paired = sum(gap is not None for gap in figure["differences"])
            text = "+" * (figure["difference"] >= 0) + _level(gaps | {"seeds": paired}, report["seeds"])
        return f"{text} of {_detections(figures)}" if metric == "offset rate" else text

    parts = (part for part in report["slices"] if part["by"] == by)
    rows = ([literal(part["name"]), f"{part['objects']:,}", *map(cell, part["losses"].values())] for part in parts)
    return _table([f"{metric} by {by}", "objects", *map(literal, report["arms"])], rows)


def _slices(report: dict[str, Any]) -> Iterable[str]:
    for by, note in _SLICINGS.items():
        yield from (f"### By {by}", note, _slice_table(report, by, "AP"))
        yield f"<details><summary>{', '.join(METRICS[1:])} (of so many detections)</summary>"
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

    def words(arguments: dict[str, str]) -> str:
        return literal(" ".join(f"{name}={value}" for name, value in arguments.items()))

    devices = seen("device")
    yield (
        f"Each arm trained with {counted(report['seeds'], 'seed')} and {words(report['training'])}, in Ultralytics "
        f"{seen('ultralytics')}{' on ' * bool(devices)}{devices}. The last epoch's weights are scored on their boxes. "
        "AP and recall are COCO's, over IoU 0.5 to 0.95, without its limit of 100 detections."
    )
    if any(name != arm["loss"] or arm["training"] for name, arm in report["arms"].items()):
        rows = ([literal(name), literal(arm["loss"]), words(arm["training"])] for name, arm in report["arms"].items())
        yield _table(["arm", "loss", "its own arguments"], rows)


def render(report: dict[str, Any]) -> str:
    seeds, baseline, others = counted(report["seeds"], "seed"), literal(report["baseline"]), len(report["arms"]) - 1
    objects = f"{report['slices'][0]['objects']:,} objects"
    memory = "that of the first step's tensors on a CPU" if _on_cpu(report) else "what torch allocated on one GPU"
    blocks = [
        "# Box losses compared",
        literal(report["answer"]),
        "![Each arm's difference in AP, with its interval](differences.png)",
        _main_table(report),
        f"AP is in percent, on {objects} in {report['images']:,} images of the {report['split']} split. A difference "
        f"is from {baseline}, pairing runs by seed. Its 95% interval allows for {counted(others, 'comparison')}, "
        "and covers the seeds' luck, not the choice of images. Times are one run's mean, and peak memory is "
        f"{memory}.",
        _notes(report),
        "## Exploratory",
        "Nothing below has a verdict: among so many figures, some stand out by chance. To test one, run a new study.",
        "### Other measures",
        f"Mean ± sd over {seeds}, on {objects}. The offset rate is the share of confident detections (score "
        f"{CONFIDENT} or more) whose best IoU with an object of their class is under {OFFSET_IOU}: lower is better.",
        _other_measures(report),
        "![Precision and recall](precision_recall.png)",
        f"In the slices, {baseline} has its mean ± sd over {seeds}. Each other arm has its difference from that, ± "
        "the difference's sd. AP is a mean over classes, so a class with few objects in a slice makes it jump. "
        "report.csv has every seed's figures.",
        *_slices(report),
        "### Soft-NMS",
        f"What Gaussian Soft-NMS (sigma 0.5) adds to the same weights under NMS, over {seeds} and {objects}, with "
        "plain 95% intervals.",
        _soft_nms(report),
    ]
    plots = {
        "loss_curves": ("Loss curves", "One line a run. Different box losses are on different scales."),
        "shape_error": ("Shape error", "Confident detections that meet an object, over all seeds."),
        "gradients": ("Box gradients", "Each arm's own loss at those same detections, for centre, width and height."),
        "hard_images": ("Hard images", "The first seed's confident detections with their scores, over the labels."),
    }
    for file, (title, note) in plots.items():
        blocks += [f"### {title}", note, f"![{title}]({file}.png)"]
    blocks += ["## Method", *_method(report)]
    return "\n\n".join(filter(None, blocks)) + "\n"
