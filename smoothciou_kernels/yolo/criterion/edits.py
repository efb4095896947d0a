"""Finds what a user has changed in a live Ultralytics criterion, which the fused criterion would otherwise ignore.

Checkpoints store the descriptions of these edits, and a resume compares them, so their words must not change.
"""

import inspect
import itertools
import operator
import os
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
import ultralytics
from torch import Tensor, nn
from ultralytics.utils import loss, metrics, tal

from ...detection.dense.types import METRIC_EPS

_LIBRARIES = tuple(os.path.dirname(library.__file__ or "") + os.sep for library in (ultralytics, torch))
_HELPERS = ("bbox_iou", "bbox2dist", "dist2bbox", "make_anchors", "xywh2xyxy")
_OBB_HELPERS = ("probiou", "_get_covariance_matrix", "rbox2dist", "dist2rbox", "xywhr2xyxyxyxy")
GAINS = ("box", "cls", "dfl", "angle", "pose", "kobj", "rle")
# The fused criterion reads these once, or has their meaning built in.
FIXED_ATTRIBUTES = ("stride", "proj", "reg_max", "use_dfl", "nc")


def name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def function_of(method: Any) -> Any:
    """The plain function inside a property, a classmethod or a staticmethod. Anything else is returned as it is."""
    return method.fget if isinstance(method, property) else getattr(method, "__func__", method)


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, comes from Ultralytics or torch."""
    function = function_of(thing)
    if not hasattr(function, "__code__"):
        return type(thing).__module__.startswith(("ultralytics.", "torch."))
    # The user's function may be a wrapper, or be inside one of torch's. functools.wraps cannot disguise the code.
    inner = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return all(code.co_filename.startswith(_LIBRARIES) for code in (function.__code__, inner))


def methods_of(cls: type) -> list[str]:
    """The names of its own methods. A classmethod or a partialmethod is not callable, but has `__get__`."""
    names = (name for name, value in vars(cls).items() if callable(value) or hasattr(value, "__get__"))
    return [name for name in names if name not in ("__init__", "__dict__", "__weakref__")]


def detection_code(stock: Any) -> Iterator[tuple[Any, str, Any]]:
    """The owner, name and value of each function that the fused criterion replaces."""
    assigners = [cls for cls in type(stock.assigner).__mro__ if cls.__module__ == tal.__name__]
    oriented = (loss.v8OBBLoss, loss.RotatedBboxLoss) if isinstance(stock, loss.v8OBBLoss) else ()
    for cls in (loss.v8DetectionLoss, loss.BboxLoss, loss.DFLoss, *assigners, *oriented):
        yield from ((cls, name, vars(cls)[name]) for name in methods_of(cls))
    if is_stock(stock) and "__call__" in vars(type(stock)) and type(stock) not in (loss.v8DetectionLoss, *oriented):
        yield type(stock), "__call__", vars(type(stock))["__call__"]
    for module in (loss, tal):
        yield from ((module, name, vars(module)[name]) for name in _HELPERS if name in vars(module))
    for module in (loss, tal, metrics) if oriented else ():
        yield from ((module, name, vars(module)[name]) for name in _OBB_HELPERS if name in vars(module))


def is_plain(module: nn.Module) -> bool:
    """Whether nobody has added a hook to this module, or assigned it a method."""
    return not any(value if "hook" in name else callable(value) for name, value in vars(module).items())


def is_plain_bce(bce: Any) -> bool:
    return (
        type(bce) is nn.BCEWithLogitsLoss
        and bce.reduction == "none"
        and bce.weight is None
        and bce.pos_weight is None
        and is_plain(bce)
    )


def _assigner_edit(assigner: Any) -> str | None:
    if not (is_stock(assigner) and is_plain(assigner)):
        return "assigner is the user's"
    numbers = all(isinstance(getattr(assigner, name, None), Real) for name in ("alpha", "beta", "topk"))
    if not (numbers and isinstance(assigner.topk, int) and assigner.alpha >= 0 < assigner.beta and assigner.topk > 0):
        return "assigner has an unusual topk, alpha or beta"
    if getattr(assigner, "topk2", 1) not in (1, assigner.topk):
        return f"assigner.topk2 is {assigner.topk2}, which is neither 1 nor its topk of {assigner.topk}"
    return None if assigner.eps == METRIC_EPS else "assigner.eps is the user's"


def is_ultralytics_criterion(criterion: Any) -> bool:
    return any(cls.__module__ in (loss.__name__, "ultralytics.models.utils.loss") for cls in type(criterion).__mro__)


def numbers(stock: Any) -> dict[str, Any]:
    """The values that the fused criterion reads at every step. `hyp` is normally the run's arguments."""
    found = {f"assigner.{name}": getattr(stock.assigner, name, None) for name in ("topk", "topk2", "alpha", "beta")}
    found |= {"hyp": stock.hyp, "class_weights": getattr(stock, "class_weights", None)}
    found["bbox_loss.floor"] = getattr(stock.bbox_loss, "floor", None)
    return {name: value.tolist() if isinstance(value, Tensor) else value for name, value in found.items()}


def _same(value: Any, earlier: Any) -> bool:
    return value is earlier or (isinstance(value, int) and value == earlier)


def edits(stock: Any, fixed: dict[str, Any]) -> Iterator[str]:
    """The edits that only Ultralytics' own code can apply. The caller checks `bce` and `bbox_loss`."""
    if not is_stock(stock):
        yield f"the criterion is {name_of(stock)}"
    if edit := _assigner_edit(stock.assigner):
        yield edit
    methods = {*vars(loss.v8DetectionLoss), *(vars(loss.v8OBBLoss) if isinstance(stock, loss.v8OBBLoss) else ())}
    for name, value in vars(stock).items():
        if name in methods or not _same(value, fixed.get(name, value)):
            yield f"{name} is the user's"
    weights = getattr(stock, "class_weights", None)
    one_a_class = isinstance(weights, Tensor) and weights.shape[-1:] == (weights.numel(),) == (stock.nc,)
    if weights is not None and (not one_a_class or weights.requires_grad):
        yield "class_weights is not one constant for each class"
    if not all(isinstance(getattr(stock.hyp, name, 0), Real) for name in GAINS):
        yield "a gain in hyp is not a number"


class Snapshot:
    """Everything that this file's checks read. Comparing it with the criterion is ten times quicker than they are."""

    def __init__(self, stock: Any, more_modules: list[nn.Module], more_code: list[tuple[Any, str]]) -> None:
        modules = stock.bce, stock.bbox_loss, getattr(stock.bbox_loss, "dfl_loss", None), *more_modules
        self.parts = [part for part in (stock, stock.assigner, *modules) if part is not None]
        code = [(owner, name) for owner, name, _ in detection_code(stock)] + more_code
        tables: list[Any] = [vars(owner) for owner in {owner for owner, _ in code if isinstance(owner, type)}]
        self.helpers = [(vars(owner), name) for owner, name in code if not isinstance(owner, type)]
        for part in self.parts:  # a module keeps its hooks, buffers and children in tables of its own
            tables += [vars(part), *(value for value in vars(part).values() if isinstance(value, dict))]
        self.views = [table.values() for table in tables]  # a view shows later changes
        self.seen = self._now()

    def _now(self) -> list[Any]:
        hyp = self.parts[0].hyp
        gains = [getattr(hyp, name, 0) for name in GAINS]
        helpers = [names.get(name) for names, name in self.helpers]
        return [*map(type, self.parts), *map(type, gains), *helpers, *itertools.chain.from_iterable(self.views)]

    def is_current(self) -> bool:
        now = self._now()
        return len(now) == len(self.seen) and all(map(operator.is_, now, self.seen))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the criterion takes a snapshot of its own
