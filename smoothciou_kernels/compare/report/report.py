"""Gathers a finished study's figures, and writes its report."""

from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ..._files import write_versioned
from ..scoring import verdicts
from ..scoring.evaluation import Evaluator, Scored
from ..scoring.metrics import CURVES, METRICS, Scorer
from ..scoring.statistics import spread, summary
from ..study.provenance import conditions
from ..study.recipe import WEIGHTS
from ..study.runs import Run
from ..study.study import Study
from . import figures as diagnostics
from . import plots, tables
from . import text as markdown

FORMAT_VERSION = 2
EXPLORATORY = "exploratory"
_COSTS = ("seconds", "cpu_seconds", "peak_bytes")


def _explored(seeds: list[dict[str, Any]], baseline: list[dict[str, Any]] | None) -> dict[str, Any]:
    """Each metric over the seeds, with a plain 95% interval and no verdict."""
    figures: dict[str, Any] = {"detections": [seed["detections"] for seed in seeds]}
    for metric in METRICS:
        figure = summary([seed[metric] for seed in seeds], [seed[metric] for seed in baseline] if baseline else None)
        figures[metric] = figure | ({"verdict": EXPLORATORY} if baseline else {})
    return figures


def _slices(scorer: Scorer, scored: dict[str, list[Scored]]) -> list[dict[str, Any]]:
    baseline, slices = next(iter(scored)), []
    for index, (part, objects) in enumerate(scorer.slices):
        rows = {name: [seed.slices[index] for seed in seeds] for name, seeds in scored.items()}
        losses = {name: _explored(rows[name], None if name == baseline else rows[baseline]) for name in rows}
        slices.append({"by": part.by, "name": part.name, "objects": objects, "losses": losses})
    return slices


def _training(study: Study, runs: list[Run]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """How an arm was trained, and each run's loss curves."""
    facts, curves = [], []
    for run in runs:
        with FileLock(run.lock):
            saved, record = run.saved(), study.record_of(run)
        if not (saved and record and "weights" in record):
            raise ValueError(f"{run.folder} is no longer a finished run: repeat the command")
        facts.append(conditions(saved, record))
        facts[-1]["deviations"] = verdicts.deviations(run, facts[-1])
        curves.append(diagnostics.loss_curves(saved["train_results"]))
    costs = {name: spread([fact[name] for fact in facts]) for name in _COSTS}
    return {"loss": runs[0].recipe["loss"], "training": _shown(runs[0].arm.training), "runs": facts, **costs}, curves


def _shown(arguments: dict[str, Any]) -> dict[str, str]:
    """Without folders, since a report is passed on."""
    files = ("model", "data", *WEIGHTS)
    return {name: Path(str(value)).name if name in files else str(value) for name, value in arguments.items()}


def _judge(overall: dict[str, Any], arms: dict[str, Any], early_stopping: bool) -> dict[str, dict[str, Any]]:
    """Gives overall AP, the one figure that gets a verdict, intervals that allow for the number of arms."""

    def unplanned(name: str) -> list[dict[str, Any]]:
        return [run["deviations"] | ({"epochs": None} if early_stopping else {}) for run in arms[name]["runs"]]

    baseline, *others = overall
    base = overall[baseline]["AP"]
    for name in others:
        figure = summary(overall[name]["AP"]["by_seed"], base["by_seed"], len(others))
        figure["verdict"] = verdicts.withheld(figure, base, unplanned(name) == unplanned(baseline)) or figure["verdict"]
        overall[name]["AP"] = figure
    return {name: overall[name]["AP"] for name in overall}


def _mean_precision(seeds: list[Scored]) -> dict[str, list[float]]:
    return {
        name: np.mean([seed.slices[0]["precision"][name] for seed in seeds], 0).round(2).tolist() for name in CURVES
    }


def write_report(study: Study, evaluate: Evaluator) -> dict[str, Any]:
    """Returns what report.json holds."""
    split, folder, baseline = study.scored, study.project, study.arms[0].name
    runs = {arm.name: study.runs[at :: len(study.arms)] for at, arm in enumerate(study.arms)}
    arms, curves = {}, {}
    for name in runs:
        arms[name], curves[name] = _training(study, runs[name])
    scored = {name: list(map(evaluate, seeds)) for name, seeds in runs.items()}
    found = {name: [seed.confident for seed in seeds] for name, seeds in scored.items()}
    first_seed = {name: seeds[0] for name, seeds in found.items()}
    hard = diagnostics.hard_images(split.samples, list(first_seed.values()))

    slices = _slices(evaluate.scorer, scored)
    judged = _judge(slices[0]["losses"], arms, any(run.arguments.get("patience") for run in study.runs))
    reach = verdicts.sensitivity({name: judged[name] for name in runs if name != baseline}, study.seeds)
    report: dict[str, Any] = {
        "answer": verdicts.answer(baseline, judged, study.seeds, reach),
        "sensitivity": reach,
        "warnings": study.warnings,
        "training": _shown(study.given),
        "seeds": study.seeds,
        "split": study.split,
        "images": len(split.samples),
        "baseline": baseline,
        "arms": arms,
        "slices": slices,
        "soft_nms": {
            name: _explored([seed.soft_nms for seed in seeds], [seed.slices[0] for seed in seeds])
            for name, seeds in scored.items()
        },
        "precision": {name: _mean_precision(seeds) for name, seeds in scored.items()},
        "curves": curves,
        "histograms": {
            name: diagnostics.histograms(runs[name][0], found[name], split.samples, evaluate.contrasts) for name in runs
        },
        "hard_images": [Path(split.samples[image].file).name for image in hard],
    }
    with FileLock(folder / "study.lock"):
        write_versioned(folder / "report.json", FORMAT_VERSION, report)
        tables.write(report, folder / "report.csv")
        plots.plot_figures(report, folder)
        plots.plot_images(split, hard, first_seed, folder / "hard_images.png")
        (folder / "report.md").write_text(markdown.render(report), encoding="utf-8")
    return {"format_version": FORMAT_VERSION, **report}
