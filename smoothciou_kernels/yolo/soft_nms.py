"""The one line that gives a model Soft-NMS."""

from functools import cache, partial
from typing import Any

from ..nms import Decay
from .criterion.criterion import UnsupportedError
from .patching import keep_stock
from .postprocessing import soft_predictor, soft_validator

# A model keeps its predictor only while it is asked for the same class.
_soft_predictor = cache(soft_predictor)


def _predict(model: Any, source: Any = None, stream: bool = False, predictor: Any = None, **arguments: Any) -> Any:
    decay = model.soft_nms_decay
    soft = _soft_predictor(predictor or model.task_map["detect"]["predictor"], decay)
    arguments["iou"] = decay.under(model.overrides | arguments).iou_threshold
    return type(model).predict(model, source, stream=stream, predictor=soft, **arguments)


def _val(model: Any, validator: Any = None, **arguments: Any) -> Any:
    decay = model.soft_nms_decay.under(model.overrides | arguments)
    soft = soft_validator(validator or model.task_map["detect"]["validator"], decay)
    return type(model).val(model, validator=soft, **arguments)


def _export(model: Any, **arguments: Any) -> Any:
    if arguments.get("nms") is True:
        raise UnsupportedError("nms=True would export plain NMS: leave it out, and call use_soft_nms on the export")
    return type(model).export(model, **arguments)


def use_soft_nms(
    model: Any, *, method: str = "gaussian", sigma: float | None = None, iou_threshold: float | None = None
) -> Any:
    """Makes this `ultralytics.YOLO` use Soft-NMS in `predict`, `track`, `val` and the validation inside `train`.

    The settings are those of `soft_nms`. Under either method, boxes that overlap by no more than a call's own `iou=`
    leave each other's scores alone.
    """
    decay = Decay.checked(method, sigma, iou_threshold)
    if "RTDETR" in type(model).__name__ + type(model.model).__name__:
        raise UnsupportedError("Soft-NMS serves YOLO's detection models, not RT-DETR")
    if model.task != "detect":
        raise UnsupportedError(f"Soft-NMS serves detection models, not {model.task}")
    model.soft_nms_decay, model.predictor = decay, None
    model.predict, model.val, model.export = (partial(call, model) for call in (_predict, _val, _export))
    return model if "train" in vars(model) else keep_stock(model)
