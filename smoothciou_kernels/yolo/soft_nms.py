"""Soft-NMS in Ultralytics' predictor and validator."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..nms import Decay, suppress
from .compat import without_tracker_features

MAX_CANDIDATES = 30_000  # as in Ultralytics' NMS


def _wanted(categories: Tensor, classes: Any) -> Tensor:
    return torch.isin(categories, torch.as_tensor(classes).to(categories))


def _candidates(output: Tensor, conf: float, classes: Any, every_class: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns boxes (images, n, 4) in xyxy, and each one's score, class and anchor."""
    if output.shape[2] == 6:  # what a head without NMS gives
        scores, category = output[..., 4], output[..., 5]
        if classes is not None:
            scores = scores.masked_fill(~_wanted(category, classes), -math.inf)
        anchors = torch.arange(output.shape[1], device=output.device).expand(scores.shape)
        return output[..., :4], scores, category, anchors
    boxes, scores, categories = output[:, :4].mT, output[:, 4:], None
    if not every_class:
        scores, categories = scores.max(1, keepdim=True)
        if classes is not None:
            scores = scores.masked_fill(~_wanted(categories, classes), -math.inf)
    count = min(MAX_CANDIDATES, int((scores > conf).sum((1, 2)).max()))
    score, place = scores.nan_to_num(-math.inf, math.inf, -math.inf).flatten(1).topk(count)
    if categories is None:
        category, anchors = place // scores.shape[2], place % scores.shape[2]
    else:
        category, anchors = categories[:, 0].gather(1, place), place
    centre, size = _boxes_at(boxes, anchors).chunk(2, 2)
    return torch.cat((centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)), 2), score, category, anchors


def _boxes_at(boxes: Tensor, places: Tensor) -> Tensor:
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))


def _detections(outputs: Any, args: Any, decay: Decay, validating: bool) -> tuple[Tensor, Tensor]:
    """Rows (images, n, 6) of xyxy, score and class, and each one's anchor.

    As in Ultralytics, validation lets an anchor give a box for every class, and its data set filters `classes`.
    """
    output = (outputs[0] if isinstance(outputs, list | tuple) else outputs).float()
    boxes, scores, categories, anchors = _candidates(
        output, args.conf, None if validating else args.classes, validating
    )
    as_one_class = args.agnostic_nms or (validating and args.single_cls)
    kept, scores = suppress(boxes, scores, None if as_one_class else categories, decay, args.conf, args.max_det)
    kept = kept.clamp(min=0)
    rows = torch.cat((_boxes_at(boxes, kept), scores[..., None], categories.gather(1, kept)[..., None]), 2)
    return rows, anchors.gather(1, kept)


@cache  # a model keeps its predictor only while it is given the same class
def _soft_predictor(base: Any, decay: Decay) -> type:
    """Ultralytics runs no NMS of its own on our rows, because they have six columns."""

    class SoftPredictor(base):
        def postprocess(self, outputs: Any, *rest: Any, **named: Any) -> Any:
            threshold = named.pop("iou", self.args.iou)  # a tracker may ask for another
            rows, anchors = _detections(outputs, self.args, decay._replace(iou_threshold=threshold), False)
            features = getattr(self, "_feats", None)
            with without_tracker_features(self):
                results = super().postprocess(rows, *rest, **named)
            if features is not None:
                found = [indices[: len(result)] for indices, result in zip(anchors, results, strict=True)]
                for result, own in zip(results, self.get_obj_feats(features, found), strict=True):
                    result.feats = own
            return results

    return SoftPredictor


def soft_validator(base: Any, decay: Decay) -> type:
    class SoftValidator(base):
        def postprocess(self, outputs: Any) -> Any:
            return super().postprocess(_detections(outputs, self.args, decay, True)[0])

    return SoftValidator


def predict(model: Any, source: Any = None, stream: bool = False, predictor: Any = None, **arguments: Any) -> Any:
    soft = _soft_predictor(predictor or model.task_map["detect"]["predictor"], model.soft_nms_decay)
    arguments["iou"] = model.soft_nms_decay.under(model.overrides | arguments).iou_threshold
    return type(model).predict(model, source, stream=stream, predictor=soft, **arguments)


def val(model: Any, validator: Any = None, **arguments: Any) -> Any:
    decay = model.soft_nms_decay.under(model.overrides | arguments)
    soft = soft_validator(validator or model.task_map["detect"]["validator"], decay)
    return type(model).val(model, validator=soft, **arguments)
