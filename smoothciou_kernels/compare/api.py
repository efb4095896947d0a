"""A whole study in one call."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ultralytics.cfg import DEFAULT_CFG_DICT

from ..yolo.arguments import take_loss_options
from ..yolo.options import MACHINERY
from .report.report import write_report
from .scoring.evaluation import Evaluator
from .study.arms import Description, make_arms
from .study.models import Layers, import_modules
from .study.study import Study

DEFAULT_LOSSES = ("ciou", "smooth_ciou")
DEFAULT_PROJECT = "study"


def compare(
    model: str | Path,
    data: str | Path,
    losses: Mapping[str, Description] | Iterable[Description] = DEFAULT_LOSSES,
    *,
    seeds: int = 3,
    project: str | Path = DEFAULT_PROJECT,
    imports: str | ModuleType | Iterable[str | ModuleType] = (),
    **training: Any,
) -> dict[str, Any]:
    """Trains what is missing of a study, writes its report, and returns the figures that report.json holds.

    Args:
        model, data: the files, as `yolo train` takes them.
        losses: the arms, with the baseline first; a dict's keys name them. Each is text such as "stock" or
            "ciou,box=10", your own function, or a dict such as {"kind": "nwd", "constant": 20, "box": 10}.
        seeds: how many runs each arm gets.
        project: the study's folder.
        imports: modules, or their names, with your own layers and kinds.
        training: for `yolo train`, and `backend` and `scope` for every loss.
    """
    modules = import_modules([imports] if isinstance(imports, str | ModuleType) else imports)
    shared = {name: training.pop(name) for name in MACHINERY if name in training}
    if stray := take_loss_options({name: training[name] for name in training if name not in DEFAULT_CFG_DICT}):
        raise ValueError(f"{', '.join(stray)} belongs to one loss: write loss=ciou loss=lambda_dist=5,eps_shape=0.3")
    arms = make_arms(losses, shared, modules)
    study = Study(Path(project), arms, seeds, {"model": model, "data": data, **training}, Layers.of(modules))
    evaluate = Evaluator(study.scored)
    study.train(then=evaluate)
    return write_report(study, evaluate)
