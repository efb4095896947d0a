"""Notices what a user has changed in Ultralytics' mask and keypoint losses. Such an edit keeps those losses in use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from ultralytics.utils import loss, tal

from .edits import function_of, is_plain, is_stock, methods_of, name_of
from .source import PACKAGE

# The criterion's modules that ours stand in for, each with the classes of itself and of its children.
_MODULES = {
    "bcedice_loss": ["BCEDiceLoss", "BCEWithLogitsLoss", "MultiChannelDiceLoss"],
    "bce_pose": ["BCEWithLogitsLoss"],
    "keypoint_loss": ["KeypointLoss"],
    "rle_loss": ["RLELoss"],
}
# The settings of those modules that ours have built in.
_SETTINGS = {
    **{"reduction": "mean", "weight": None, "pos_weight": None, "weight_bce": 0.5, "weight_dice": 0.5, "smooth": 1},
    **dict.fromkeys(("size_average", "use_target_weight", "residual"), True),
}
_HELPERS = ("crop_mask", "xyxy2xywh")


def task_modules(stock: Any) -> list[nn.Module]:
    modules = (getattr(stock, name, None) for name in _MODULES)
    return [part for module in modules if isinstance(module, nn.Module) for part in module.modules()]


def task_code(stock: Any) -> list[tuple[Any, str]]:
    """The owner and name of each of Ultralytics' functions that our mask and keypoint losses replace."""
    if type(stock) is loss.v8DetectionLoss:
        return []
    classes = [*type(stock).__mro__, *map(type, task_modules(stock))]
    classes = [cls for cls in classes if cls.__module__ == loss.__name__ and cls is not loss.v8DetectionLoss]
    methods = [(cls, name) for cls in classes for name in methods_of(cls)]
    return methods + [(module, name) for module in (loss, tal) for name in _HELPERS if name in vars(module)]


def _is_original(owner: Any, name: str) -> bool:
    """`is_stock` would also pass any other of Ultralytics' functions."""
    function = function_of(vars(owner)[name])
    return (
        hasattr(function, "__code__")
        and Path(function.__code__.co_filename).is_relative_to(PACKAGE)
        and function.__qualname__ == (f"{owner.__name__}.{name}" if isinstance(owner, type) else name)
    )


def _is_unchanged(module: Any, class_names: list[str]) -> bool:
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    settings = [(getattr(part, name, usual), usual) for part in parts for name, usual in _SETTINGS.items()]
    return (
        [type(part).__name__ for part in parts] == class_names
        and all(is_stock(part) and is_plain(part) for part in parts)
        and all(not isinstance(value, Tensor) and value == usual for value, usual in settings)
    )


def task_edits(stock: Any) -> Iterator[str]:
    for owner, name in task_code(stock):
        if not _is_original(owner, name):
            yield f"{owner.__name__}.{name} is replaced by {name_of(vars(owner)[name])}"
    for name, value in vars(stock).items():
        is_edited_module = name in _MODULES and value is not None and not _is_unchanged(value, _MODULES[name])
        if is_edited_module or callable(getattr(type(stock), name, None)):
            yield f"{name} is the user's"
    # Ours gives the flow spare rows, which is safe only if it treats each row by itself.
    if (flow := getattr(stock, "flow_model", None)) is not None and not is_stock(flow):
        yield "flow_model is the user's"
    constants = {
        "keypoint_loss.sigmas": getattr(getattr(stock, "keypoint_loss", None), "sigmas", None),
        "assigner.sigmas": getattr(stock.assigner, "sigmas", None),
        "target_weights": getattr(stock, "target_weights", None),
    }
    for name, values in constants.items():
        is_usual = isinstance(values, Tensor) and values.shape == (stock.kpt_shape[0],) and not values.requires_grad
        if values is not None and not is_usual:
            yield f"{name} is not one constant for each keypoint"
