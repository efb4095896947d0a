"""`smoothciou train`."""

from pathlib import Path

from .. import kinds
from .parser import one_each

LOSS_HELP = """\
  kind=smooth_ciou     the box loss: a name below, in any letter case; a composed name, such as
                       wise_inner_mpdiou or 0.7*ciou+0.3*nwd; or my_module:my_iou
  <setting>=           one of the kind's settings; two numbers, as in lambda_dist=5,2, move from the first epoch
                       to the last. If Ultralytics has the name too, write kind_scale= or yolo_scale=
  contrast_below=      use the kind only on images whose contrast is below this, such as 0.15,
  otherwise=ciou       and this kind on the rest; otherwise_<setting>= is a setting for it alone
  assign_with=ciou     the kind by which the assigner ranks anchors; assign_<setting>= is a setting for it
  assign_top_k=        with assign_alpha= and assign_beta=, the assigner's numbers; by default the model's own
  match_with=giou      for RT-DETR, the kind in the matcher's cost; match_<setting>= is a setting for it
  class_loss=bce       or focal or varifocal, with class_gamma= and class_alpha=
  backend=auto         or triton, native or reference
  scope=auto           or criterion, to replace the whole criterion, or box, to replace only its box term"""


def _with_defaults(name: str) -> str:
    defaults = kinds.resolve(name).defaults.items()
    return f"  {name:<21}" + " ".join(f"{key}={value}" for key, value in defaults if value is not kinds.REQUIRED)


KINDS_HELP = "\n".join(_with_defaults(name).rstrip() for name in kinds.KINDS)
HELP = f"""\
usage: smoothciou train model=yolo11n.pt data=night.yaml [epochs=160 kind=smooth_ciou ...]
       smoothciou train model=runs/detect/train/weights/last.pt resume

Trains a YOLO or RT-DETR model with the fused loss. Every argument of `yolo train` works, and these:

{LOSS_HELP}

The kinds, with their settings:

{KINDS_HELP}"""


def main(given: list[str]) -> None:
    from ..yolo import patch
    from ..yolo.arguments import check_training, load_model, read_pair, take_loss_options, with_cfg_file
    from ..yolo.training.record import read_record

    arguments = with_cfg_file(one_each(map(read_pair, given)))
    name, resume = arguments.pop("model", None), arguments.get("resume")
    if isinstance(resume, str):
        name = resume
    if not name:
        raise ValueError("train needs model=, such as model=yolo11n.pt, or a run's weights/last.pt to resume")
    if "loss" in arguments:
        raise ValueError("loss= belongs to compare: train takes kind= and the kind's settings")
    if resume and not Path(str(name)).is_file():  # Ultralytics would look for it on the network
        raise FileNotFoundError(f"nothing to resume: {name} is not a file. Name the run's weights/last.pt.")
    record = read_record(Path(name)) if resume else None
    options = take_loss_options(arguments, record.loss if record else ())
    check_training(arguments)
    model = patch(load_model(name, arguments.pop("task", None)), **options)
    if not (arguments.get("data") or resume):
        raise ValueError("train needs data=, such as data=night.yaml")
    model.train(**arguments)
