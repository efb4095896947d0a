"""The model that a run starts from, with the user's own layers."""

import ast
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from ultralytics.nn import tasks
from ultralytics.utils import LOGGER
from ultralytics.utils.downloads import attempt_download_asset

from ...yolo.arguments import load_model
from .digests import digest, file_digest
from .recipe import WEIGHTS

_LIBRARIES = ("torch", "torchvision", "ultralytics")


def import_modules(names: Iterable[str | ModuleType]) -> list[ModuleType]:
    """Looks in the current folder too, as `python` would."""
    modules = []
    for name in names:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            modules.append(pkgutil.resolve_name(name.removesuffix(".py")) if isinstance(name, str) else name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"import={name} failed: {error}") from error
    return modules


class Layers:
    """Lets a model's .yaml name these layers. It is a callback so as to reach the ranks of several GPUs."""

    def __init__(self, classes: dict[str, type]) -> None:
        self.classes = classes
        for name, layer in classes.items():
            # Ultralytics looks a layer up among its own globals, and nowhere else.
            if getattr(getattr(tasks, name, layer), "__module__", None) == layer.__module__:
                setattr(tasks, name, layer)

    @classmethod
    def of(cls, modules: list[ModuleType]) -> "Layers":
        found = (pair for module in modules for pair in inspect.getmembers(module, inspect.isclass))
        return cls({name: layer for name, layer in found if issubclass(layer, nn.Module) and _is_own(layer)})

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Layers, (self.classes,)

    def __call__(self, _trainer: Any) -> None:
        """Unpickling has done the work."""

    def warn_of_clashes(self, model: Any) -> None:
        named = {row[2] for row in model.model.yaml["backbone"] + model.model.yaml["head"]}
        for name in sorted(named & set(self.classes)):
            if getattr(tasks, name) is not self.classes[name]:
                theirs, yours = getattr(tasks, name).__module__, self.classes[name].__module__
                LOGGER.warning(f"smoothciou: the model's {name} is that of {theirs}. To use {yours}'s, rename it.")


def _is_own(layer: type) -> bool:
    return layer.__module__.partition(".")[0] not in _LIBRARIES


def starting_model(arguments: dict[str, Any]) -> Any:
    try:
        return load_model(arguments["model"], arguments.get("task"))
    except ValueError as error:
        if isinstance(error.__cause__, KeyError) and error.__cause__.args[0] not in ("backbone", "head"):
            raise ValueError(f"{error}. If it is your own layer, name its module: import=my_modules") from error
        raise


def _code(layer: type) -> str:
    """Without comments or layout. A class that was typed into a notebook has no source, and goes by its name."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(layer))))
    except (OSError, TypeError):
        return layer.__qualname__


def model_digest(model: Any, arguments: dict[str, Any]) -> str:
    """Of the weights' files or else the architecture, and of the code of the user's own layers."""
    layout = {name: value for name, value in model.model.yaml.items() if name != "yaml_file"}
    parts = [file_digest(model.ckpt_path) if model.ckpt else layout]
    for name in WEIGHTS:
        if isinstance(file := arguments.get(name), str):
            # Found as training finds it: a file that the first run fetched would look like a changed one.
            if (found := file_digest(attempt_download_asset(file))) is None:
                raise FileNotFoundError(f"{name}={file} does not exist")
            parts.append(found)
    own = {type(layer) for layer in model.model.modules() if _is_own(type(layer))}
    return digest([*parts, *sorted(map(_code, own))])
