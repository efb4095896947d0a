"""Scores a finished study and writes its report."""

from pathlib import Path
from typing import Any

from filelock import FileLock
from ultralytics.utils import TQDM

from ..yolo.settings import write_versioned
from . import diagnostics, markdown, plots
from .detections import Detections, detect
from .scoring import METRICS, Scorer, contrast
from .statistics import summary
from .study import Study

FORMAT_VERSION = 1


def _slices(scorer: Scorer, scores: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """`scores` holds, for each row of the report, each seed's scores. The first is the baseline."""
    baseline = next(iter(scores))

    def figures(name: str, index: int, metric: str) -> dict[str, Any]:
        values, base = ([seed[index][metric] for seed in scores[row]] for row in (name, baseline))
        return summary(values, None if name == baseline else base)

    return [
        {
            "by": part.by,
            "name": part.name,
            "objects": objects,
            "losses": {
                name: {metric: figures(name, index, metric) for metric in METRICS}
                for name, seeds in scores.items()
                if index < len(seeds[0])
            },
        }
        for index, (part, objects) in enumerate(scorer.slices)
    ]


def write_report(study: Study) -> Path:
    samples, names, folder = study.scored.samples, study.scored.names, study.project
    scorer = Scorer(samples, names, [contrast(sample.file) for sample in samples])
    runs = {arm.name: study.runs[at :: len(study.arms)] for at, arm in enumerate(study.arms)}
    found: dict[str, list[Detections]] = {name: [] for name in runs}
    scores: dict[str, list[Any]] = {row: [] for row in (*runs, *(f"{name} + Soft-NMS" for name in runs))}
    for name, run in TQDM([(loss, run) for loss, seeds in runs.items() for run in seeds], desc="smoothciou: scoring"):
        found[name].append(detect(run, samples, study.arguments, soft=False))
        scores[name].append(scorer.score(found[name][-1]))
        softened = detect(run, samples, study.arguments, soft=True)
        scores[f"{name} + Soft-NMS"].append(scorer.score(softened, overall_only=True))

    first_seed = {name: seeds[0] for name, seeds in found.items()}
    hard = diagnostics.hard_images(samples, list(first_seed.values()))
    files = {name: Path(study.arguments[name]).name for name in ("model", "data")}
    report: dict[str, Any] = {
        "training": {name: str(value) for name, value in (study.arguments | files).items()},
        "seeds": study.seeds,
        "images": len(samples),
        "baseline": study.arms[0].name,
        "slices": _slices(scorer, scores),
        "curves": {name: [diagnostics.loss_curves(run) for run in seeds] for name, seeds in runs.items()},
        "histograms": {name: diagnostics.histograms(runs[name][0], found[name]) for name in runs},
        "hard_images": [Path(samples[image].file).name for image in hard],
    }
    with FileLock(folder / "study.lock"):
        write_versioned(folder / "report.json", FORMAT_VERSION, report)
        plots.plot_curves(report["curves"], folder / "loss_curves.png")
        plots.plot_histograms(report["histograms"], folder)
        plots.plot_images(samples, hard, first_seed, names, folder / "hard_images.png")
        (folder / "report.md").write_text(markdown.render(report), encoding="utf-8")
    return folder / "report.md"
