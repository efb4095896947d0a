"""Finds what a user has changed in a live Ultralytics criterion, which the fused criterion would otherwise ignore.

Checkpoints store the descriptions of these edits, and a resume compares them, so their words must not change.
"""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from torch import Tensor, nn
from ultralytics.utils import loss

from ..._adapters.scanner import Snapshot, is_plain, name_of
from ...detection.dense.types import METRIC_EPS
from ..releases import ULTRALYTICS
from .tasks import task_of
from .tasks.task import Extra

GAINS = ("box", "cls", "dfl", "angle", "pose", "kobj", "rle")
# The fused criterion reads these once, or has their meaning built in.
FIXED_ATTRIBUTES = ("stride", "proj", "reg_max", "use_dfl", "nc")
# The settings of the mask and keypoint modules that ours have built in.
_SETTINGS = {
    **{"reduction": "mean", "weight": None, "pos_weight": None, "weight_bce": 0.5, "weight_dice": 0.5, "smooth": 1},
    **dict.fromkeys(("size_average", "use_target_weight", "residual"), True),
}


def is_stock(module: Any) -> bool:
    return ULTRALYTICS.owns(module) and is_plain(module)


def is_plain_bce(bce: Any) -> bool:
    return (
        type(bce) is nn.BCEWithLogitsLoss
        and bce.reduction == "none"
        and bce.weight is None
        and bce.pos_weight is None
        and is_plain(bce)
    )


def _assigner_edit(assigner: Any) -> str | None:
    if not is_stock(assigner):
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
    if not ULTRALYTICS.owns(stock):
        yield f"the criterion is {name_of(stock)}"
    if edit := _assigner_edit(stock.assigner):
        yield edit
    classes = [cls for cls in task_of(stock).classes if isinstance(stock, cls)]
    methods = {name for cls in (loss.v8DetectionLoss, *classes) for name in vars(cls)}
    for name, value in vars(stock).items():
        if name in methods or not _same(value, fixed.get(name, value)):
            yield f"{name} is the user's"
    weights = getattr(stock, "class_weights", None)
    one_a_class = isinstance(weights, Tensor) and weights.shape[-1:] == (weights.numel(),) == (stock.nc,)
    if weights is not None and (not one_a_class or weights.requires_grad):
        yield "class_weights is not one constant for each class"
    if not all(isinstance(getattr(stock.hyp, name, 0), Real) for name in GAINS):
        yield "a gain in hyp is not a number"


def _is_unchanged(module: Any, class_names: list[str]) -> bool:
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    settings = [(getattr(part, name, usual), usual) for part in parts for name, usual in _SETTINGS.items()]
    return (
        [type(part).__name__ for part in parts] == class_names
        and all(map(is_stock, parts))
        and all(not isinstance(value, Tensor) and value == usual for value, usual in settings)
    )


def extra_edits(stock: Any, extra: Extra) -> Iterator[str]:
    """The edits that keep Ultralytics' own mask or keypoint losses in use."""
    for name, value in vars(stock).items():
        is_edited_module = name in extra.modules and value is not None and not _is_unchanged(value, extra.modules[name])
        if is_edited_module or callable(getattr(type(stock), name, None)):
            yield f"{name} is the user's"
    yield from extra.edits(stock)


def snapshot(stock: Any) -> Snapshot:
    """Of all that this file's checks read. It is ten times quicker than they are."""
    modules = (value for name, value in vars(stock).items() if isinstance(value, nn.Module) and name != "flow_model")
    gains = [(stock.hyp, name) for name in GAINS if hasattr(stock.hyp, "__dict__")]
    return Snapshot(gains, [stock, *(part for module in modules for part in module.modules())])
