"""Describes a function's Python code, and all that it refers to, as plain data. Comments and places are left out."""

import dis
import inspect
import sys
from argparse import Namespace
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..kinds.compose import Composed

# Their functions are known by name alone.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "scipy", "smoothciou_kernels"}
_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget")


def plain(value: Any) -> Any:
    """A value that is the same in every process."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, slice):
        return plain(("slice", value.start, value.stop, value.step))
    if isinstance(value, float):
        return f"{value:.12g}"  # the last digits of `math`'s results differ between machines
    if isinstance(value, str | bytes | int | range | Enum | torch.dtype | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *inner]


def _parts(value: Any, names: list[str]) -> dict[str, Any]:
    """What an object refers to. Of a module, only the `names` that the code at hand uses."""
    if isinstance(value, ModuleType):
        return {} if _is_library(value.__name__) else {name: vars(value)[name] for name in names if name in vars(value)}
    if isinstance(value, Composed):
        return {"parts": [(part.weight, part.prefixes, part.base.function) for part in value.parts]}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"code": value.__code__, "values": (value.__defaults__, value.__kwdefaults__, cells), "globals": used}
    parts = {name: getattr(value, name) for name in _WRAPPED if inspect.getattr_static(value, name, None)}
    classes = (value if isinstance(value, type) else type(value)).__mro__
    holders: list[Any] = [vars(each) for each in reversed(classes) if not _is_library(each.__module__)]
    if not isinstance(value, type) and (holders or isinstance(value, torch.nn.Module | SimpleNamespace | Namespace)):
        holders.append(getattr(value, "__dict__", {}))
    members = (member for holder in holders for member in holder.items())
    return parts | {name: part for name, part in members if not name.startswith("__") or callable(part)}


def described(root: Any) -> Any:
    seen: dict[tuple[Any, ...], Any] = {}

    def describe(value: Any, names: list[str]) -> Any:
        if isinstance(value, CodeType):
            # A local variable goes by its number, so that it may be renamed.
            steps = dis.get_instructions(value)
            return [(at.opname, at.arg if "FAST" in at.opname else describe(at.argval, [])) for at in steps]
        if isinstance(value, set | frozenset):
            return sorted(repr(plain(item)) for item in value)
        if isinstance(value, str | int | float | torch.Tensor | Enum | None):
            return plain(value)
        names = _names_in(value.__code__) if isinstance(value, FunctionType) else names
        if (key := (id(value), *names)) in seen:
            return "seen"
        seen[key] = value
        if isinstance(value, list | tuple):
            return [describe(item, names) for item in value]
        parts = value if isinstance(value, dict) else _parts(value, names)
        return {repr(plain(name)): describe(part, names) for name, part in parts.items()} or plain(value)

    return describe(root, [])


def unchanged(before: Any, after: Any) -> Any:
    """Two descriptions as one, without what a call changed between them, such as a counter or a log."""
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        return {name: unchanged(before[name], after[name]) for name in before}
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return list(map(unchanged, before, after))
    return before if before == after else None
