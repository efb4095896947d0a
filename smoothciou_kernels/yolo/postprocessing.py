"""Soft-NMS in Ultralytics' predictor and validator."""

import math
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..nms import Decay, suppress

MAX_CANDIDATES = 30_000  # as in Ultralytics' NMS


def _wanted(categories: Tensor, classes: Any) -> Tensor:
    return torch.isin(categories, torch.as_tensor(classes).to(categories))


def _candidates(output: Tensor, conf: float, classes: Any, every_class: bool) -> tuple[Tensor, Tensor]:
    """Rows (images, n, 6) of xyxy, score and class, and each one's anchor."""
    if output.shape[2] == 6:  # what a head without NMS gives
        rows = output.float().clone()
        if classes is not None:
            rows[..., 4].masked_fill_(~_wanted(rows[..., 5], classes), -math.inf)
        return rows, torch.arange(rows.shape[1], device=rows.device).expand(rows.shape[:2])
    centre, size, scores = output.float().mT.split((2, 2, output.shape[1] - 4), 2)
    boxes, categories = torch.cat((centre - size / 2, centre + size / 2), 2), None
    if not every_class:
        scores, categories = scores.max(2, keepdim=True)
        if classes is not None:
            scores = scores.where(_wanted(categories, classes), -math.inf)
    usable = (scores > conf) & boxes.isfinite().all(2, keepdim=True)
    count = min(MAX_CANDIDATES, int(usable.sum((1, 2)).max()))
    score, place = scores.where(usable, -math.inf).flatten(1).topk(count)
    anchors = place // scores.shape[2]
    category = place % scores.shape[2] if categories is None else categories[..., 0].gather(1, place)
    return torch.cat((boxes.take_along_dim(anchors[..., None], 1), score[..., None], category[..., None]), 2), anchors


def _detections(outputs: Any, args: Any, decay: Decay, validating: bool) -> tuple[Tensor, Tensor]:
    """As in Ultralytics, a validator lets an anchor stand for every class, and leaves `classes` to its data set."""
    output = outputs[0] if isinstance(outputs, list | tuple) else outputs
    rows, anchors = _candidates(output, args.conf, None if validating else args.classes, validating)
    categories = None if args.agnostic_nms or (validating and args.single_cls) else rows[..., 5]
    kept, scores = suppress(rows[..., :4], rows[..., 4], categories, decay, args.conf, args.max_det)
    kept = kept.clamp(min=0)
    rows = rows.take_along_dim(kept[..., None], 1)
    rows[..., 4] = scores
    return rows, anchors.gather(1, kept)


def soft_predictor(base: Any, decay: Decay) -> type:
    """Its `iou` argument is the decay's threshold. Ultralytics passes six columns through without NMS."""

    class SoftPredictor(base):
        def postprocess(self, outputs: Any, *rest: Any, **named: Any) -> Any:
            threshold = named.pop("iou", self.args.iou)  # a tracker may ask for another
            rows, anchors = _detections(outputs, self.args, decay._replace(iou_threshold=threshold), False)
            features = getattr(self, "_feats", None)
            # A tracker's features are looked up by anchor, and Ultralytics would take a row's number for that.
            with mock.patch.object(self, "_feats", None, create=True):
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
