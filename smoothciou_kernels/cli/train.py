"""`smoothciou train`."""

from pathlib import Path

from ..yolo import patch
from ..yolo.arguments import check_training, load_model, read_pair, take_loss_options, with_cfg_file
from ..yolo.training.record import read_record
from .parser import one_each


def main(given: list[str]) -> None:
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
