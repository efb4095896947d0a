"""The `smoothciou` command."""

import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .core.backends import backends
from .core.backends.interface import UnusableError

# What a user can put right, and so gets as one line.
_MISTAKES = (ValueError, SyntaxError, FileNotFoundError, ModuleNotFoundError, UnusableError)

USAGE = """\
usage:
  smoothciou train model=yolo11n.pt data=night.yaml epochs=160 [kind=smooth_ciou lambda_dist=3 ...]
  smoothciou train model=runs/detect/train/weights/last.pt resume
  smoothciou compare model=yolo11n.yaml data=night.yaml epochs=30 [seeds=3 project=study loss=ciou loss=...]
  smoothciou info

train takes kind, lambda_dist, eps_shape, diagonal, backend and scope, and hands the rest to `yolo train`.
compare takes one loss= for each loss, the baseline first, such as loss=ciou loss=lambda_dist=5,eps_shape=0.3."""


def _pairs(words: list[str]) -> list[tuple[str, Any]]:
    """Reads key=value as `yolo` does. A bare switch, such as `resume`, is true."""
    from ultralytics.cfg import DEFAULT_CFG_DICT, TASKS, merge_equals_args, parse_key_value_pair

    pairs: list[tuple[str, Any]] = []
    for word in merge_equals_args(words):
        word = word.removeprefix("--").removesuffix(",")
        if word in TASKS:
            pairs.append(("task", word))
        elif isinstance(DEFAULT_CFG_DICT.get(word), bool):
            pairs.append((word, True))
        elif all(word.partition("=")):
            pairs.append(parse_key_value_pair(word))
        else:
            raise ValueError(f"{word!r} must be key=value")
    return pairs


def _take_loss_options(arguments: dict[str, Any]) -> dict[str, Any]:
    from .yolo.settings import NAMES

    return {name: arguments.pop(name) for name in NAMES if name in arguments}


def _check_types(arguments: dict[str, Any]) -> None:
    from ultralytics.cfg import check_cfg

    try:
        check_cfg(dict(arguments))
    except TypeError as error:
        raise ValueError(error) from error


def train(words: list[str]) -> None:
    from .yolo import patch

    from ultralytics import YOLO  # isort: skip  (after ours, which says how to install it)
    from ultralytics.cfg import DEFAULT_CFG_DICT, check_dict_alignment
    from ultralytics.utils import YAML
    from ultralytics.utils.checks import check_yaml

    from .yolo.settings import NAMES

    arguments = dict(_pairs(words))
    if file := arguments.pop("cfg", None):
        arguments = {name: value for name, value in YAML.load(check_yaml(file)).items() if name != "cfg"} | arguments
    check_dict_alignment(DEFAULT_CFG_DICT | dict.fromkeys(NAMES), arguments)
    options = _take_loss_options(arguments)
    model = arguments.pop("model", None)
    if isinstance(arguments.get("resume"), str):
        model = arguments["resume"]
    if not model:
        raise ValueError("train needs model=, such as model=yolo11n.pt")
    patched = patch(YOLO(model, task=arguments.pop("task", None)), **options)
    if not (arguments.get("data") or arguments.get("resume")):
        raise ValueError("train needs data=, such as data=night.yaml")
    _check_types(arguments)
    patched.train(**arguments)


def _loss_options(text: str) -> dict[str, Any]:
    """Reads "ciou" or "lambda_dist=(5,2),eps_shape=0.3"."""
    parts = [part.strip() for part in re.split(r",(?![^(\[]*[)\]])", text)]
    given = dict(_pairs([part if "=" in part else f"kind={part}" for part in parts]))
    if len(given) < len(parts):
        raise ValueError(f"loss={text} gives a setting twice: write one loss= for each loss")
    options = _take_loss_options(given)
    if given:
        raise ValueError(f"loss={text} has no setting {', '.join(given)}: use kind, lambda_dist, eps_shape or diagonal")
    return options


def compare(words: list[str]) -> None:
    from .yolo.settings import LossSettings

    try:
        from .compare.report import write_report
        from .compare.study import Study
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'{error}: run `pip install ".[compare]"` in the source folder') from error

    pairs = _pairs(words)
    texts = [str(value) for name, value in pairs if name == "loss"] or ["ciou", "smooth_ciou"]
    arguments = {name: value for name, value in pairs if name != "loss"}
    shared = {name: arguments.pop(name) for name in ("backend", "scope") if name in arguments}
    if stray := _take_loss_options(arguments):
        raise ValueError(f"{', '.join(stray)} belongs to one loss: write loss=ciou loss=lambda_dist=5,eps_shape=0.3")
    _check_types({name: value for name, value in arguments.items() if name != "project"})
    losses = [LossSettings(**shared | _loss_options(text)) for text in texts]
    study = Study(Path(str(arguments.pop("project", "study"))), losses, arguments.pop("seeds", 3), arguments)
    study.train()
    print(f"The report is {write_report(study)}")


def info(words: list[str]) -> None:
    if words:
        raise ValueError("info takes no arguments")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for package in ("smoothciou_kernels", "torch", "triton", "numpy", "ultralytics"):
        print(package, next((found.version for found in metadata.distributions(name=package)), "is not installed"))
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        print(f"cuda:{index} is {torch.cuda.get_device_name(index)}, sm_{major}{minor}, CUDA {torch.version.cuda}")
    for name, status in backends().items():
        print(f"backend {name}")
        for device, detail in status.devices.items():
            print(f"  {device}: usable ({detail})")
        for device, reason in status.reasons.items():
            print(f"  {device}: not usable: {reason}")


def main(argv: list[str] | None = None) -> None:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["help"]
    commands = {"train": train, "compare": compare, "info": info}
    if {command, *words} & {"help", "-h", "--help"}:
        print(USAGE)
    elif command not in commands:
        sys.exit(f"smoothciou: there is no command {command!r}\n{USAGE}")
    else:
        try:
            commands[command](words)
        except (RuntimeError, *_MISTAKES) as error:
            # Ultralytics wraps what is wrong with a data set in a RuntimeError.
            if not (isinstance(error, _MISTAKES) or isinstance(error.__cause__, _MISTAKES)):
                raise
            sys.exit(f"smoothciou: {error}")
