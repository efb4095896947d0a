"""Collects the results of a finished study, and writes the files of its report."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ..._files import write_versioned
from ..scoring.evaluation import Evaluator
from ..scoring.metrics import CURVES, METRICS, Scorer, result_name
from ..scoring.statistics import spread, summary
from ..scoring.verdicts import answer, judge, sensitivity
from ..study.arms import Arm
from ..study.meter import conditions
from ..study.ownership import report_drafts
from ..study.provenance import verified_record
from ..study.recipe import WEIGHTS
from ..study.runs import Run
from ..study.study import Study
from .figures import hard_images, histograms, logged_curves
from .latex import latex
from .plots import write_plots
from .spreadsheet import write_csv
from .text import markdown

FORMAT_VERSION = 2


def _over_seeds(seeds: list[dict[str, Any]], baseline: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Sums up each metric over the seeds. A difference gets an uncorrected 95% interval, and no verdict."""
    figures: dict[str, Any] = {"detections": [seed["detections"] for seed in seeds]}
    for metric in METRICS:
        figure = summary([seed[metric] for seed in seeds], [seed[metric] for seed in baseline] if baseline else None)
        figures[metric] = figure | ({"verdict": "exploratory"} if baseline else {})
    return figures


def _training(study: Study, runs: list[Run]) -> tuple[dict[str, Any], list[dict[str, Any]], str]:
    """Returns how an arm was trained, the logged curves of each of its runs, and a hash of all their weights."""
    facts, curves, weights = [], [], hashlib.sha256()
    for run in runs:
        with FileLock(run.lock):
            saved = run.saved()
            record = verified_record(run, saved, study.training)
        if "weights" not in record:
            raise ValueError(f"{run.folder} no longer holds a finished run. Run the same command again.")
        for tensor in (saved.get("ema") or saved["model"]).state_dict().values():
            weights.update(tensor.float().numpy().tobytes())
        facts.append(conditions(saved, record))
        curves.append(logged_curves(saved["train_results"], run.argument("val")))
    costs = {name: spread([fact[name] for fact in facts]) for name in ("seconds", "cpu_seconds", "peak_bytes")}
    arm = runs[0].arm
    described = {"loss": runs[0].recipe["loss"], "training": _shown(arm.training), "settings": arm.settings}
    described |= {"folder": runs[0].folder.parent.name, "validated": runs[0].argument("val"), "runs": facts}
    return described | costs, curves, weights.hexdigest()


def _shown(arguments: dict[str, Any]) -> dict[str, str]:
    """The arguments as text. Files appear without their folders, because a report is shared with others."""
    files = ("model", "data", *WEIGHTS)
    return {name: Path(str(value)).name if name in files else str(value) for name, value in arguments.items()}


def _slices(scorer: Scorer, scores: dict[str, list[list[dict[str, Any]]]]) -> list[dict[str, Any]]:
    baseline, slices = next(iter(scores)), []
    for index, (part, objects) in enumerate(scorer.slices):
        rows = {name: [seed[index] for seed in seeds] for name, seeds in scores.items()}
        losses = {name: _over_seeds(rows[name], None if name == baseline else rows[baseline]) for name in rows}
        slices.append({"by": part.by, "name": part.name, "objects": objects, "losses": losses})
    return slices


def _unequal_arms(study: Study, arms: dict[str, Any]) -> list[str]:
    """The arms whose training departed from the plan in another way than the baseline's did."""
    ignored = {"epochs": None} if any(run.argument("patience") for run in study.runs) else {}  # early stopping
    deviations = {name: [run["deviations"] | ignored for run in arm["runs"]] for name, arm in arms.items()}
    return [name for name in arms if deviations[name] != deviations[study.arms[0].name]]


def _same_weights(arms: list[Arm], weights: dict[str, str]) -> Iterator[str]:
    first: dict[str, Arm] = {}
    for arm in arms:
        if (twin := first.setdefault(weights[arm.name], arm)) is not arm:
            different = " or ".join(sorted(set(twin.settings.split(", ")) ^ set(arm.settings.split(", "))))
            yield f"{twin.name} and {arm.name} ended with the same weights: training is the same with {different}."


def _results(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: spread([seed["results"][name] for seed in seeds]) for name in seeds[0]["results"]}


def _mean_precision(seeds: list[dict[str, Any]]) -> dict[str, list[float]]:
    return {name: np.mean([seed["precision"][name] for seed in seeds], 0).round(2).tolist() for name in CURVES}


def write_report(study: Study, evaluate: Evaluator) -> dict[str, Any]:
    """Writes the report into the study's folder, and returns the contents of report.json."""
    split = study.scored
    runs = {arm.name: [run for run in study.runs if run.arm is arm] for arm in study.arms}
    arms, curves, weights = {}, {}, {}
    for name in runs:
        arms[name], curves[name], weights[name] = _training(study, runs[name])
    scores = {name: [evaluate(run) for run in runs[name]] for name in runs}
    chosen = {name: [seed["slices"][study.metric] for seed in scores[name]] for name in runs}
    overall = {name: [seed[0] for seed in chosen[name]] for name in runs}
    boxes = {name: [seed["slices"]["box"][0] for seed in scores[name]] for name in runs}
    softened = {name: [seed["soft_nms"] for seed in scores[name]] for name in runs}
    found = {name: [seed["confident"] for seed in scores[name]] for name in runs}
    first_seed = {name: found[name][0] for name in runs}
    hard = hard_images(split.samples, list(first_seed.values()))

    slices = _slices(evaluate.scorers[study.metric], chosen)
    judged = judge({name: [seed["AP"] for seed in overall[name]] for name in runs}, _unequal_arms(study, arms))
    for name, figure in judged.items():
        slices[0]["losses"][name]["AP"] = figure
    results = {name: _results(scores[name]) for name in runs}
    words = answer(judged, study.seeds, f"{study.metric} AP")
    for other in study.outputs:
        if other != study.metric and (ap := results[study.arms[0].name][result_name(other, "AP")]["mean"]) is not None:
            words += f" The baseline's {other} AP is {ap:.1f}. For a verdict on that, add metric={other}."
    report: dict[str, Any] = {
        "answer": words,
        "metric": study.metric,
        "sensitivity": sensitivity(judged, study.seeds),
        "warnings": study.warnings + list(_same_weights(study.arms, weights)),
        "training": _shown(study.given),
        "task": study.arguments["task"],
        "seeds": study.seeds,
        "split": study.split,
        "images": len(split.samples),
        "baseline": study.arms[0].name,
        "arms": arms,
        "results": results,
        "slices": slices,
        "soft_nms": {name: _over_seeds(seeds, boxes[name]) for name, seeds in softened.items() if all(seeds)},
        "precision": {name: _mean_precision(overall[name]) for name in runs},
        "curves": curves,
        "histograms": {
            name: histograms(runs[name][0], found[name], split.samples, evaluate.contrasts) for name in runs
        },
        "hard_images": [Path(split.samples[image].file).name for image in hard],
    }
    shapes = {name: evaluate.shapes(runs[name][0], hard) for name in runs} if len(study.outputs) > 1 else {}
    with report_drafts(study.project) as folder:
        write_versioned(folder / "report.json", FORMAT_VERSION, report)
        write_csv(report, folder / "report.csv")
        write_plots(report, split, hard, first_seed, shapes, folder)
        (folder / "report.tex").write_text(latex(report), encoding="utf-8")
        (folder / "report.md").write_text(markdown(report), encoding="utf-8")
    return {"format_version": FORMAT_VERSION, **report}
