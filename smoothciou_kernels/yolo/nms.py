"""Soft-NMS in Ultralytics' predictor and validator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..nms import check_decay, soft_nms
from .criterion import UnsupportedError

MAX_CANDIDATES = 3000


def _candidates(output: Tensor, args: Any, every_class: bool) -> Tensor:
    """(images, n, 6): xyxy, score and class, from a head's (images, 4 + classes, anchors)."""
    centre, size, scores = output.float().mT.split((2, 2, output.shape[1] - 4), 2)
    if not every_class:
        scores = torch.zeros_like(scores).scatter(2, scores.argmax(2, keepdim=True), scores.amax(2, keepdim=True))
    if args.classes is not None:
        scores = scores * torch.isin(torch.arange(scores.shape[2]), torch.as_tensor(args.classes)).to(scores)
    flat = scores.flatten(1)
    score, place = flat.topk(min(MAX_CANDIDATES, int((flat > args.conf).sum(1).max())))
    boxes = torch.cat((centre - size / 2, centre + size / 2), 2).take_along_dim(place[..., None] // scores.shape[2], 1)
    return torch.cat((boxes, score[..., None], place[..., None] % scores.shape[2]), 2)


def _with_soft_nms(base: type, decay: dict[str, Any], every_class: bool) -> type:
    def postprocess(self: Any, outputs: Any, *rest: Any, **named: Any) -> Any:
        output = outputs[0] if isinstance(outputs, list | tuple) else outputs
        # Six columns are what a head without NMS gives, and Ultralytics passes those through.
        rows = output.float() if output.shape[2] == 6 else _candidates(output, self.args, every_class)
        classes = None if self.args.agnostic_nms or self.args.single_cls else rows[..., 5]
        limits = {"score_threshold": self.args.conf, "max_detections": self.args.max_det}
        kept, scores = soft_nms(rows[..., :4], rows[..., 4], classes, **limits, **decay)
        rows = rows.take_along_dim(kept.clamp(min=0)[..., None], 1)
        rows[..., 4] = scores
        return base.postprocess(self, rows, *rest, **named)  # type: ignore[attr-defined]

    return type(f"SoftNMS{base.__name__}", (base,), {"postprocess": postprocess})


def use_soft_nms(model: Any, *, method: str = "gaussian", sigma: float = 0.5, iou_threshold: float = 0.3) -> Any:
    """Makes this `ultralytics.YOLO`'s `predict` and `val` use `soft_nms`. Returns it."""
    check_decay(method, sigma, iou_threshold)
    if model.task != "detect":
        raise UnsupportedError(f"Soft-NMS serves detection models, not {model.task}")
    decay, stock = {"method": method, "sigma": sigma, "iou_threshold": iou_threshold}, model.task_map["detect"]
    model.predictor = None
    # As in Ultralytics, an anchor stands for its best class when predicting, and for every class when validating.
    model.predict = partial(type(model).predict, model, predictor=_with_soft_nms(stock["predictor"], decay, False))
    model.val = partial(type(model).val, model, validator=_with_soft_nms(stock["validator"], decay, True))
    return model
