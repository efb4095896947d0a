"""Loads the model that a run starts from, including the user's own layers."""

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
    """Imports the modules that are given by name. Like `python`, it also looks in the current folder."""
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
    """Lets a model's .yaml use these layers. It is a callback because Ultralytics sends callbacks to every GPU."""

    def __init__(self, classes: dict[str, type]) -> None:
        self.classes = classes
        for name, layer in classes.items():
            # Ultralytics looks for a layer only among the globals of its `tasks` module.
            if getattr(getattr(tasks, name, layer), "__module__", None) == layer.__module__:
                setattr(tasks, name, layer)

    @classmethod
    def of(cls, modules: list[ModuleType]) -> "Layers":
        found = (pair for module in modules for pair in inspect.getmembers(module, inspect.isclass))
        return cls({name: layer for name, layer in found if issubclass(layer, nn.Module) and _is_own(layer)})

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Layers, (self.classes,)

    def __call__(self, _trainer: Any) -> None:
        """Does nothing: the layers were registered when this object was unpickled."""

    def warn_of_clashes(self, model: Any) -> None:
        named = {row[2] for row in model.model.yaml["backbone"] + model.model.yaml["head"]}
        for name in sorted(named & set(self.classes)):
            if getattr(tasks, name) is not self.classes[name]:
                theirs, yours = getattr(tasks, name).__module__, self.classes[name].__module__
                LOGGER.warning(f"smoothciou: {name} is taken from {theirs}. To use the one in {yours}, rename it.")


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
    """The class's source without comments or formatting. Only its name if it has no source, as in a notebook."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(layer))))
    except (OSError, TypeError):
        return layer.__qualname__


def model_digest(model: Any, arguments: dict[str, Any]) -> str:
    """A hash of the weight files (or of the architecture, if there are none) and of the user's own layers' code."""
    layout = {name: value for name, value in model.model.yaml.items() if name != "yaml_file"}
    parts = [file_digest(model.ckpt_path) if model.ckpt else layout]
    for name in WEIGHTS:
        if isinstance(file := arguments.get(name), str):
            # Download it now. If the first run did that, the file would seem to have changed.
            if (found := file_digest(attempt_download_asset(file))) is None:
                raise FileNotFoundError(f"{name}={file} does not exist")
            parts.append(found)
    own = {type(layer) for layer in model.model.modules() if _is_own(type(layer))}
    return digest([*parts, *sorted(map(_code, own))])
