"""Reads and checks the arguments of a training run, and separates ours from those of Ultralytics."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from ultralytics import RTDETR, YOLO
from ultralytics.cfg import DEFAULT_CFG_DICT, TASKS, get_cfg, parse_key_value_pair
from ultralytics.nn.tasks import guess_model_task
from ultralytics.utils import YAML
from ultralytics.utils.checks import check_yaml

from .. import kinds
from .._checks import did_you_mean
from ..core.roles import PREFIXES, ROLES
from ..kinds.definition import BUILT_IN_SETTINGS
from .options import COMMON

# Prefixes for a name that both a kind and Ultralytics have, such as `scale`.
KIND_PREFIX, _YOLO_PREFIX = "kind_", "yolo_"


def read_pair(text: str) -> tuple[str, Any]:
    """Reads `key=value` as `yolo` does. A task's name may stand alone, and so may a switch such as `resume`."""
    if text in TASKS:
        return "task", text
    if isinstance(DEFAULT_CFG_DICT.get(text), bool):
        return text, True
    if not all(part.strip() for part in text.partition("=")):
        raise ValueError(f"{text!r} must be key=value")
    return parse_key_value_pair(text)


def read_cfg(file: object) -> dict[str, Any]:
    try:
        content = YAML.load(check_yaml(str(file)))
    except (AssertionError, yaml.YAMLError) as error:
        raise ValueError(f"cfg={file} is not a YAML file of arguments: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"cfg={file} must hold lines such as `epochs: 30`")
    return {str(name): value for name, value in content.items() if name != "cfg"}


def with_cfg_file(arguments: dict[str, Any]) -> dict[str, Any]:
    """Adds the arguments in the file that `cfg=` names, except for those that are already given."""
    file = arguments.pop("cfg", None)
    stored = read_cfg(file) if file else {}
    # The file is often a run's args.yaml, so there a name such as `scale` means Ultralytics' argument.
    shared = _settings_of_named_kinds(stored | arguments) & set(DEFAULT_CFG_DICT)
    return {_YOLO_PREFIX + name if name in shared else name: value for name, value in stored.items()} | arguments


def _settings_of_named_kinds(arguments: dict[str, Any]) -> set[str]:
    """Of the kinds whose settings need no prefix."""
    named = [arguments[role.option] for role in ROLES if not role.must_rank and arguments.get(role.option) is not None]
    return {name for kind in map(kinds.resolve, named) for name in (*kind.defaults, *kind.shared)}


def take_loss_options(arguments: dict[str, Any], also: Iterable[str] = ()) -> dict[str, Any]:
    """Takes the loss's options out of `arguments`. `also` names further settings, such as a resumed run's."""
    own = _settings_of_named_kinds(arguments) | set(also)
    options = {}
    for name in list(arguments):
        if name in own and name in DEFAULT_CFG_DICT:
            raise ValueError(
                f"both the kind and Ultralytics have {name}: write {KIND_PREFIX}{name}= or {_YOLO_PREFIX}{name}="
            )
        if name.startswith(_YOLO_PREFIX):
            arguments[name.removeprefix(_YOLO_PREFIX)] = arguments.pop(name)
        elif name not in DEFAULT_CFG_DICT and (
            name in (*COMMON, *own, *BUILT_IN_SETTINGS) or name.startswith((KIND_PREFIX, *PREFIXES))
        ):
            value = options[name.removeprefix(KIND_PREFIX)] = arguments.pop(name)
            if value is None and name != "contrast_below":
                advice = (
                    "YOLO's own loss is kind=ciou, OBB's is kind=probiou, and RT-DETR's is kind=giou"
                    if name == "kind"
                    else "leave it out for its default"
                )
                raise ValueError(f"{name}=none is not allowed: {advice}")
    return options


def check_training(arguments: dict[str, Any]) -> None:
    """Raises a ValueError for what Ultralytics' trainer would refuse, or would accept and then ignore."""
    if arguments.get("mode", "train") != "train":
        raise ValueError(f"mode={arguments['mode']} does not train: use `yolo {arguments['mode']}`, or leave mode out")
    for name in arguments:
        if name in (*COMMON, *BUILT_IN_SETTINGS) and name not in DEFAULT_CFG_DICT:
            raise ValueError(f"{name} is a setting of the loss, not of training: pass it to patch")
    # Called like this, get_cfg checks the values and updates old names, but lets unknown names through.
    try:
        renamed = vars(get_cfg(DEFAULT_CFG_DICT | arguments))
    except TypeError as error:
        raise ValueError(error) from error
    for name in renamed:
        if name not in (*DEFAULT_CFG_DICT, "augmentations", "save_dir"):
            hint = did_you_mean(name, [*DEFAULT_CFG_DICT, *COMMON, *BUILT_IN_SETTINGS])
            raise ValueError(f"there is no argument {name}{hint}")


def load_model(name: object, task: str | None = None) -> Any:
    """`ultralytics.YOLO(name)`, with a ValueError for a file that holds no model."""
    path = Path(str(name))
    try:
        model = (RTDETR if "rtdetr" in path.stem.lower() else YOLO)(str(name))  # as the `yolo` command chooses
    except AttributeError as error:
        raise ValueError(f"model={name} holds no model that Ultralytics can load: {error}") from error
    except KeyError as error:
        if path.suffix not in (".yaml", ".yml"):
            raise ValueError(f"model={name} is not an Ultralytics checkpoint") from error
        if error.args[0] in ("backbone", "head"):
            is_data = path.is_file() and "train" in read_cfg(path)
            hint = ". It looks like a data set, which goes in data=" if is_data else ""
            raise ValueError(f"model={name} describes no model: it has no {error.args[0]}{hint}") from error
        raise ValueError(f"model={name} needs {error}, which is not in the file or in Ultralytics") from error
    except (AssertionError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError, yaml.YAMLError) as error:
        raise ValueError(f"model={name} cannot be loaded: {error}") from error
    if task and task != guess_model_task(model.model):
        raise ValueError(f"task={task} does not match {name}, which is a {model.task} model")
    return model
