"""Checks whether Ultralytics' source is that of a published release, or has been edited.

Comparing results is not enough: an edit may act only with some training argument, or from a later step on.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

import ultralytics
from torch import nn
from ultralytics.utils import loss, metrics, tal
from ultralytics.utils.checks import parse_version

from ..errors import UnsupportedError, edited_box_loss_error
from ..releases import KNOWN_RELEASES, ULTRALYTICS
from .edits import detection_code, is_stock, name_of

PACKAGE = Path(ultralytics.__file__ or "").parent
is_published = functools.cache(ULTRALYTICS.is_published)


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
    return [name for name, function in functions.items() if not ULTRALYTICS.knows(function)]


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
