"""Builds the report's tables from the contents of report.json. A table is rows of plain text, the header first."""

from statistics import mean
from typing import Any

from ..scoring.metrics import METRICS, result_name
from ..scoring.statistics import signed, spread, summary
from ..study.data import OUTPUTS

Table = list[list[str]]
# COCO's recall is averaged over IoU thresholds. The table of results has another recall, the one at the best F1.
TITLES = {metric: metric for metric in METRICS} | {"recall": "average recall"}


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def title(report: dict[str, Any], metric: str, output: str | None = None) -> str:
    """If the model has masks or keypoints, this says what is scored: `output`, or else the study's choice."""
    if report["task"] not in OUTPUTS:
        return TITLES[metric]
    return f"{'box' if metric == 'offset rate' else output or report['metric']} {TITLES[metric]}"


def on_cpu(report: dict[str, Any]) -> bool:
    return any(run["device_type"] == "cpu" for arm in report["arms"].values() for run in arm["runs"])


def _mean_and_sd(figure: dict[str, Any], seeds: int, unit: float = 1, is_difference: bool = False) -> str:
    if figure["mean"] is None:
        return "n/a"
    text = signed(figure["mean"]) if is_difference else f"{figure['mean'] / unit:.1f}"
    text += "" if figure["sd"] is None else f" ± {figure['sd'] / unit:.1f}"
    return text if figure["seeds"] == seeds else f"{text} ({figure['seeds']} of {seeds} seeds)"


def _difference(figure: dict[str, Any]) -> str:
    if figure.get("difference") is None:
        return ""
    interval = "" if figure["interval"] is None else " ({} to {})".format(*map(signed, figure["interval"]))
    return signed(figure["difference"]) + interval


def _time_column(report: dict[str, Any], title: str, cost: str) -> list[str]:
    """All arms get the same unit."""
    figures = [arm[cost] for arm in report["arms"].values()]
    longest = max(figure["mean"] or 0 for figure in figures)
    name, unit = ("s", 1) if longest < 90 else ("min", 60) if longest < 5400 else ("h", 3600)
    return [f"{title} ({name})", *(_mean_and_sd(figure, report["seeds"], unit=unit) for figure in figures)]


def _size(value: float | None, unit: float, decimals: int) -> str:
    """With two significant digits if the value is too small for these decimals."""
    if value is None:
        return "n/a"
    return f"{value / unit:.{decimals}f}" if value >= unit else f"{value / unit:.2g}"


def _detections(figures: dict[str, Any]) -> str:
    return f"{mean(figures['detections']):,.0f}"


def verdicts(report: dict[str, Any]) -> Table:
    rows = [["arm", "seeds", f"{title(report, 'AP')} ± sd", "difference", "verdict"]]
    for name, arm in report["arms"].items():
        figure = report["slices"][0]["losses"][name]["AP"]
        marked = f"{name} †" if any(run["resumed"] for run in arm["runs"]) else name
        level = _mean_and_sd(figure, report["seeds"])
        rows.append([marked, str(figure["seeds"]), level, _difference(figure), figure.get("verdict", "baseline")])
    return rows


def _result_title(report: dict[str, Any], name: str) -> str:
    return f"box {name}" if report["task"] in OUTPUTS and " " not in name else name


def results(report: dict[str, Any]) -> Table:
    """The table that a paper prints."""
    arms, figures = report["arms"], list(report["results"].values())
    percentages = {name: _result_title(report, name) for name in figures[0] if name not in ("parameters", "GFLOPs")}
    columns = [
        ["arm", *arms],
        ["settings", *(arm["settings"] for arm in arms.values())],
        *([percentages[name], *(_mean_and_sd(arm[name], report["seeds"]) for arm in figures)] for name in percentages),
        ["parameters (M)", *(_size(arm["parameters"]["mean"], 1e6, 2) for arm in figures)],
        ["GFLOPs", *(_size(arm["GFLOPs"]["mean"], 1, 1) for arm in figures)],
        _time_column(report, "training time", "seconds"),
    ]
    return [list(row) for row in zip(*columns, strict=True)]


def results_caption(report: dict[str, Any]) -> str:
    seeds = "from one seed" if report["seeds"] == 1 else f"as mean ± standard deviation over {report['seeds']} seeds"
    return (
        f"Results on the {report['split']} split ({counted(report['images'], 'image')}), {seeds}. Accuracy is in "
        "percent. Precision, recall and F1 are taken at IoU 0.5, at the confidence with the best F1. AP is averaged "
        f"over IoU 0.5 to 0.95. Parameters and GFLOPs are for the fused model and a 640 px image."
    )


def other_output(report: dict[str, Any]) -> Table:
    """The differences in the APs that get no verdict. Empty if the model predicts only boxes."""
    (_, baseline), *others = report["results"].items()
    outputs = (output for output in OUTPUTS.get(report["task"], ()) if output != report["metric"])
    metrics = [result_name(output, name) for output in outputs for name in ("AP50", "AP75", "AP")]

    def cell(figures: dict[str, Any], metric: str) -> str:
        return _difference(summary(figures[metric]["by_seed"], baseline[metric]["by_seed"])) or "n/a"

    rows = [[name, *(cell(figures, metric) for metric in metrics)] for name, figures in others]
    return [["arm", *(_result_title(report, name) for name in metrics)], *rows] if metrics else []


def costs(report: dict[str, Any]) -> Table:
    peaks = [_mean_and_sd(arm["peak_bytes"], report["seeds"], unit=2**20) for arm in report["arms"].values()]
    columns = [["arm", *report["arms"]], ["peak memory (MiB)", *peaks]]
    if on_cpu(report):
        columns.append(_time_column(report, "CPU time", "cpu_seconds"))
    return [list(row) for row in zip(*columns, strict=True)]


def other_measures(report: dict[str, Any]) -> Table:
    metrics = ("recall", "offset rate")
    rows = [
        [name, *(_mean_and_sd(figures[metric], report["seeds"]) for metric in metrics), _detections(figures)]
        for name, figures in report["slices"][0]["losses"].items()
    ]
    return [["arm", *(title(report, metric) for metric in metrics), "confident detections"], *rows]


def slices(report: dict[str, Any], by: str, metric: str) -> Table:
    def cell(figures: dict[str, Any]) -> str:
        figure = figures[metric]
        text = _mean_and_sd(figure, report["seeds"])
        if figure.get("difference") is not None:
            text += f" ({_mean_and_sd(spread(figure['differences']), report['seeds'], is_difference=True)})"
        return f"{text} of {_detections(figures)}" if metric == "offset rate" else text

    parts = (part for part in report["slices"] if part["by"] == by)
    rows = [[part["name"], f"{part['objects']:,}", *map(cell, part["losses"].values())] for part in parts]
    return [[f"{title(report, metric)} by {by}", "objects", *report["arms"]], *rows]


def soft_nms(report: dict[str, Any]) -> Table:
    rows = [
        [name, *(_difference(figures[metric]) or "n/a" for metric in METRICS), _detections(figures)]
        for name, figures in report["soft_nms"].items()
    ]
    return [["arm", *(title(report, metric, "box") for metric in METRICS), "confident detections"], *rows]
