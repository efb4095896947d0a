"""Checks whether Ultralytics' source is that of a published release, or has been edited.

Comparing results is not enough: an edit may act only with some training argument, or from a later step on.
"""

import ast
import base64
import functools
import hashlib
import importlib.metadata
import inspect
import re
import textwrap
from pathlib import Path
from types import CodeType
from typing import Any

import ultralytics
from torch import nn
from ultralytics.utils import loss, metrics, tal
from ultralytics.utils.checks import parse_version

from ..compat import KNOWN_BOX_FUNCTIONS, KNOWN_RELEASES
from ..errors import UnsupportedError, edited_box_loss_error
from .edits import detection_code, is_stock, name_of

PACKAGE = Path(ultralytics.__file__ or "").parent
_DISTRIBUTIONS = ("ultralytics", "ultralytics-opencv-headless")
_DIGEST_LENGTH = 16


def _digest(content: bytes) -> str:
    """The start of the hash that a wheel's RECORD gives for a file."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()[:_DIGEST_LENGTH]


def _record_from_index() -> str:
    """The hashes that the installer recorded. Empty if this may be a fork, or if we know the release's own hashes."""
    for found in importlib.metadata.distributions(path=[str(PACKAGE.parent)]):
        if found.name in _DISTRIBUTIONS and found.version not in KNOWN_RELEASES:
            # Installers note a folder, a repository or a file as a direct URL. Conda's packages are built from one.
            is_direct = found.read_text("direct_url.json") and "conda" not in (found.read_text("INSTALLER") or "")
            if not is_direct and "+" not in found.version:
                return found.read_text("RECORD") or ""
    return ""


@functools.cache
def is_published(file: str) -> bool:
    """Whether this is a file of Ultralytics, and we can show that it is as it was released."""
    path = Path(file)
    if not (path.is_relative_to(PACKAGE) and path.is_file()):
        return False
    digest = _digest(path.read_bytes().replace(b"\r\n", b"\n"))
    if any(digest in digests for digests in KNOWN_RELEASES.values()):
        return True
    return f"{path.relative_to(PACKAGE.parent).as_posix()},sha256={digest}" in _record_from_index()


def function_digest(source: str) -> str:
    """A hash of a function's code. It ignores layout, comments, annotations, the docstring and Python's version."""
    function = ast.parse(textwrap.dedent(source)).body[0]
    if not isinstance(function, ast.FunctionDef):
        return ""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    parts = [*(argument.arg for argument in function.args.args), *map(ast.dump, (*function.args.defaults, *body))]
    return _digest(re.sub(r"\w+=\[\]|[, ]", "", ";".join(parts)).encode())


def is_published_box_function(function: Any) -> bool:
    """Whether this function is as it was released, even if the rest of its file is not."""
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return False
    try:
        return is_published(code.co_filename) or function_digest(inspect.getsource(code)) in KNOWN_BOX_FUNCTIONS
    except (OSError, SyntaxError):  # it has no source, or is a lambda
        return False


def replaced_code(stock: Any) -> list[str]:
    return [
        f"{owner.__name__}.{name} is replaced by {name_of(value)}"
        for owner, name, value in detection_code(stock)
        if not is_stock(value)
    ]


def unpublished_files(stock: Any) -> list[str]:
    """Ultralytics' files that hold code of this criterion, and that we cannot show to be a published release's."""
    parts = stock, stock.assigner, stock.bbox_loss, stock.bbox_loss.dfl_loss
    modules = [loss, tal, *(inspect.getmodule(cls) for part in parts for cls in type(part).__mro__)]
    files = {getattr(module, "__file__", None) or "" for module in modules}
    for _, _, value in detection_code(stock):
        functions = value, inspect.unwrap(value)
        files |= {function.__code__.co_filename for function in functions if hasattr(function, "__code__")}
    inside = (file for file in sorted(files) if Path(file).is_relative_to(PACKAGE))
    return [file for file in inside if not is_published(file)]


def unpublished_box_code(box_loss: nn.Module) -> list[str]:
    """The names of the box term's functions that we cannot show to be a published release's."""
    functions = {
        f"{cls.__name__}.{name}": value
        for cls in type(box_loss).__mro__
        if cls not in nn.Module.__mro__
        for name, value in vars(cls).items()
        if name in ("forward", "__call__")
    }
    called = getattr(box_loss.forward, "__globals__", {})
    names = ["bbox_iou", "bbox2dist"]
    if isinstance(box_loss, loss.RotatedBboxLoss):
        names, called = [*names, "probiou", "_get_covariance_matrix", "rbox2dist"], vars(metrics) | called
    functions |= {name: called[name] for name in names if name in called}
    return [name for name, function in functions.items() if not is_published_box_function(function)]


def refuse_edited_box_code(names: list[str], replaced: list[str], scope: str) -> None:
    """No scope can keep an edit of the box term. But in a release newer than ours, it may not be an edit at all."""
    if replaced:
        raise edited_box_loss_error("; ".join(replaced))
    if parse_version(ultralytics.__version__) <= max(map(parse_version, KNOWN_RELEASES)):
        raise edited_box_loss_error(f"The source of {' and '.join(names)} in {PACKAGE} has been edited")
    if scope == "auto":
        raise UnsupportedError(
            f"smoothciou_kernels replaces {' and '.join(names)}, and cannot tell whether you have edited that code in "
            f"{PACKAGE}. If not, set scope='box' or 'criterion'. If so, undo it and pass your loss as kind=my_function."
        )
