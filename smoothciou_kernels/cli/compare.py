"""`smoothciou compare`."""

import re
from pathlib import Path

from .parser import one_each

HELP = """\
usage: smoothciou compare model=yolo11n.pt data=night.yaml epochs=30 [loss=... loss=...] [key=value ...]

Trains each loss with the same seeds, and writes <project>/report.md. Run it again to resume, or to add losses or seeds.

  model=, data=      as in `yolo train`; a detect, segment, pose or OBB model
  loss=              one for each arm, the baseline first (default: loss=ciou loss=smooth_ciou)
                       loss=stock                         Ultralytics untouched
                       loss=siou                          a kind
                       loss=nwd,constant=20               with its settings
                       "loss=lambda_dist=(5,2)"           a schedule, here for the default kind, smooth_ciou
                       loss=ciou,box=10                   with training arguments of its own
                       loss=my_module:my_iou              your own kind
                       loss=nwd,name=ours                 with a name for the report; renaming does not retrain
                       loss=nwd,sweep_constant=8/12/20    one arm for each value
  seeds=3            runs for each arm
  project=study      the folder
  split=val          the images that are scored: val or test
  import=my_modules  modules with your own layers and kinds, joined by commas
  backend=, scope=   as in `smoothciou train`, for every loss
  conf=, iou=, max_det=, agnostic_nms=      for the scoring

Any other argument of `yolo train` goes to every run, such as imgsz=, batch=, device=, classes= or single_cls.
These are refused: seed=, resume, cfg=, save=False, time= and batch=-1."""


def main(given: list[str]) -> None:
    from ..compare.api import DEFAULT_LOSSES, DEFAULT_PROJECT, compare
    from ..yolo.arguments import read_pair

    pairs = [read_pair(text) for text in given]
    losses = [str(value) for name, value in pairs if name == "loss"]
    imports = [module for name, value in pairs if name == "import" for module in re.findall(r"[^][,'\" ]+", str(value))]
    shared = (pair for pair in pairs if pair[0] not in ("loss", "import"))
    arguments = one_each(shared, ". For one arm, write loss=ciou,{name}={value}")
    for name in arguments.keys() & {"losses", "imports"}:
        raise ValueError(f"there is no argument {name}: write loss= for each loss, and import= for your modules")
    project = Path(str(arguments.pop("project", DEFAULT_PROJECT)))
    model, data = (arguments.pop(name, None) for name in ("model", "data"))
    report = compare(model, data, losses or DEFAULT_LOSSES, project=project, imports=imports, **arguments)
    print(f"{report['answer']}\nThe report is {project.resolve() / 'report.md'}")
