"""Writes report.csv, which has a row for each arm, seed and slice."""

import csv
import re
from pathlib import Path
from typing import Any

from ..scoring.metrics import METRICS

_OF_THE_RUN = ("resumed", "epochs", "batch", "seconds", "cpu_seconds", "peak_bytes")
_TITLES = {name: f"{name} at best F1" for name in ("precision", "recall")} | {
    name: f"box {name}" for name in METRICS[:3]
}
# What a spreadsheet may take for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I)


def as_text(name: str) -> str:
    return f"'{name}" if _NOT_TEXT.match(name) else name


def _row(report: dict[str, Any], arm: str, seed: int, part: dict[str, Any]) -> dict[str, Any]:
    overall, figures = part["by"] == "all", part["losses"][arm]
    softened = overall and report["soft_nms"].get(arm)
    soft = {metric: softened[metric]["by_seed"][seed] if softened else None for metric in METRICS}
    results = {_TITLES.get(name, name): figure for name, figure in report["results"][arm].items()}
    return {
        "arm": as_text(arm),
        "seed": seed,
        "slice": "all" if overall else f"{part['by']} {part['name']}",  # "class 007" stays text, as "007" would not
        "objects": part["objects"],
        "detections": figures["detections"][seed],
        **{metric: figures[metric]["by_seed"][seed] for metric in METRICS},
        **{f"Soft-NMS {metric}": value for metric, value in soft.items()},
        **{name: report["arms"][arm]["runs"][seed][name] for name in _OF_THE_RUN},
        **{name: results[name]["by_seed"][seed] if overall else None for name in results},
        "metric": report["metric"],
    }


def write_csv(report: dict[str, Any], path: Path) -> None:
    seeds, slices = range(report["seeds"]), report["slices"]
    rows = [_row(report, arm, seed, part) for arm in report["arms"] for seed in seeds for part in slices]
    with path.open("w", newline="", encoding="utf-8-sig") as file:  # Excel needs the BOM to read UTF-8
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
