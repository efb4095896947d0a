"""The `compare` function, which runs a whole study."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ultralytics.cfg import DEFAULT_CFG_DICT

from .._checks import did_you_mean
from ..yolo.arguments import take_loss_options
from ..yolo.criterion.criterion import own_kind
from ..yolo.options import EXECUTION_OPTIONS
from .report.report import write_report
from .scoring.evaluation import Evaluator
from .study.arms import make_arms
from .study.descriptions import SWEEP, Description
from .study.models import Layers, import_modules, starting_model
from .study.recipe import checked_arguments
from .study.study import Study

DEFAULT_LOSSES = ("ciou", "smooth_ciou")  # the first becomes the model's own loss, if that is another
DEFAULT_PROJECT = "study"
_OWN = ("loss", "losses", "seeds", "metric", "import", "imports")


def compare(
    model: str | Path,
    data: str | Path,
    losses: Mapping[str, Description] | Iterable[Description] = DEFAULT_LOSSES,
    *,
    seeds: int = 3,
    project: str | Path = DEFAULT_PROJECT,
    metric: str = "box",
    imports: str | ModuleType | Iterable[str | ModuleType] = (),
    **training: Any,
) -> dict[str, Any]:
    """Trains one YOLO model with several losses and seeds, and reports whether their AP differs.

    Each loss is an "arm" of the study, and is trained once for each seed. You can call this again with the same
    `project`: finished runs are kept, an interrupted run resumes, and you may add losses or seeds.

    Args:
        model: A detect, segment, pose or OBB model, as `yolo train` takes it, such as "yolo11n.pt".
        data: The data set's .yaml file. The images must already be on disk.
        losses: From 2 to 100 losses. The first is the baseline. Each one is text, such as "stock" (Ultralytics' own
            loss), "siou" or "nwd,constant=20,box=10"; a dict, such as {"kind": "nwd", "constant": 20, "box": 10}; or
            your own function. Pass a dict of losses to name them. If you pass a list, the names are generated.
            A sweep, such as {"kind": "nwd", "sweep_constant": [8, 12, 20]}, makes an arm for each value.
        seeds: The number of runs for each arm, up to 1,000. A confidence interval needs at least two.
        project: The folder for the runs and the report.
        metric: The AP that gets the verdict, the slices and the curves: "box", "mask" or "keypoint".
        imports: Modules, or their names, that define your own layers and kinds.
        **training: Arguments of `yolo train` for every run, such as `epochs` or `imgsz`. `split`, `conf`, `iou`,
            `max_det` and `agnostic_nms` affect only the scoring. `backend` and `scope` apply to every loss.

    Returns:
        The contents of `<project>/report.json`, which docs/compare.md describes. "answer" is the result in words, and
        `["slices"][0]["losses"][arm]["AP"]` holds an arm's overall AP. The report to read is `<project>/report.md`.

    Raises:
        ValueError: If an argument or the data set cannot be used, or if `project` holds runs that were trained
            differently. This is checked before anything trains.

    Example:
        >>> from smoothciou_kernels.compare import compare
        >>> losses = {"baseline": "stock", "small objects": {"kind": "nwd", "constant": 20}}
        >>> report = compare("yolo11n.pt", "night.yaml", losses, seeds=3, epochs=30)  # doctest: +SKIP
        >>> print(report["answer"])  # doctest: +SKIP
    """
    modules = import_modules([imports] if isinstance(imports, str | ModuleType) else imports)
    shared = {name: training.pop(name) for name in EXECUTION_OPTIONS if name in training}
    unknown = {name: training[name] for name in training if name not in DEFAULT_CFG_DICT}
    if stray := [*take_loss_options(unknown), *(name for name in unknown if name.startswith(SWEEP))]:
        raise ValueError(f"{', '.join(stray)} belongs to one loss: write it there, as in loss=nwd,constant=20")
    for name in unknown:  # Ultralytics' own arguments are suggested later
        if (hint := did_you_mean(name, _OWN)) and hint == did_you_mean(name, [*_OWN, *DEFAULT_CFG_DICT]):
            raise ValueError(f"there is no argument {name}{hint}")
    arguments, layers = {"model": model, "data": data, **training}, Layers.of(modules)
    if losses is DEFAULT_LOSSES:
        losses = own_kind(starting_model(checked_arguments(arguments)).model), *DEFAULT_LOSSES[1:]
    arms = make_arms(losses, shared, modules)
    study = Study(Path(project), arms, seeds, arguments, layers, metric)
    evaluate = Evaluator(study.scored, study.outputs)
    study.train(then=evaluate)
    return write_report(study, evaluate)
