"""One function for each family of models. It reads the config and the arguments of transformers' loss function."""

import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..detection.queries import terms
from ..detection.queries.matcher import Costs, Objects, denoising_matches, match
from ..detection.queries.set_loss import Layers, Term
from ..detection.upload import upload


class Step(NamedTuple):
    config: Any
    objects: Objects
    logits: Tensor  # of the last layer
    boxes: Tensor
    backend: str


def processes() -> int:
    """How many processes train together under accelerate. Asking it for its state would create one."""
    accelerate = sys.modules.get("accelerate")
    return accelerate.PartialState().num_processes if accelerate and accelerate.PartialState._shared_state else 1


def _shared_divisor(objects: Objects) -> Tensor | int:
    if processes() == 1:
        return max(len(objects.classes), 1)
    count = torch.full((), float(len(objects.classes)), device=objects.boxes.device)
    # transformers takes the mean over processes, and then divides by their number again.
    return (sys.modules["accelerate"].utils.reduce(count, "mean") / processes()).clamp(min=1)


def _cardinality_error(softmax: bool, layers: Layers) -> Tensor:
    logits = layers.logits.detach()
    found = logits[..., :-1].amax(-1) >= logits[..., -1] if softmax else logits.amax(-1).sigmoid() > 0.5
    return (found.sum(2) - upload(np.array(layers.objects.counts, np.float32), logits.device)).abs().mean(1)


def _detr(softmax: bool, step: Step, outputs_class: Any = None, outputs_coord: Any = None, **_: Any) -> list[Layers]:
    """DETR and YOLOS score classes with a softmax. Conditional and Deformable DETR use the focal loss."""
    config, objects, logits, boxes = step.config, step.objects, step.logits[None], step.boxes[None]
    if config.auxiliary_loss:
        logits, boxes = torch.cat((logits, outputs_class[:-1])), torch.cat((boxes, outputs_coord[:-1]))
    costs = Costs(config.class_cost, config.bbox_cost, config.giou_cost, None if softmax else (0.25, 2.0))
    matches = match(logits, boxes, objects, costs, step.backend)
    loss, setting = (terms.softmax, config.eos_coefficient) if softmax else (terms.focal, config.focal_alpha)
    scored_by = [
        Term("loss_ce", 1, partial(loss, setting)),
        Term("loss_bbox", config.bbox_loss_coefficient, terms.l1),
        Term("loss_giou", config.giou_loss_coefficient, terms.box),
        Term("cardinality_error", 0, partial(_cardinality_error, softmax)),
    ]
    suffixes = ["", *(f"_{layer}" for layer in range(len(logits) - 1))]
    return [Layers(logits, boxes, objects, matches, _shared_divisor(objects), scored_by, suffixes, step.backend)]


def rt_detr(step: Step, outputs_class: Any = None, outputs_coord: Any = None, **outputs: Any) -> list[Layers]:
    """Also scores the encoder's proposals, and the denoising queries, which come first in each layer."""
    config, objects, meta = step.config, step.objects, outputs.get("denoising_meta_values")
    noisy, divisor = meta["dn_num_split"][0] if meta else 0, max(len(objects.classes), 1)
    logits, boxes = step.logits[None, :, noisy:], step.boxes[None, :, noisy:]
    if config.auxiliary_loss:
        (noisy_logits, layer_logits), (noisy_boxes, layer_boxes) = (
            values.transpose(0, 1).split((noisy, logits.shape[2]), 2) for values in (outputs_class, outputs_coord)
        )
        logits = torch.cat((logits, layer_logits[:-1], outputs["enc_topk_logits"][None]))
        boxes = torch.cat((boxes, layer_boxes[:-1], outputs["enc_topk_bboxes"][None]))
    focal = (config.matcher_alpha, config.matcher_gamma) if config.use_focal_loss else None
    costs = Costs(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost, focal)
    varifocal = partial(terms.varifocal, config.focal_loss_alpha, config.focal_loss_gamma)
    scored_by = [
        Term("loss_vfl", config.weight_loss_vfl, varifocal),
        Term("loss_bbox", config.weight_loss_bbox, terms.l1),
        Term("loss_giou", config.weight_loss_giou, terms.box),
    ]
    matches = match(logits, boxes, objects, costs, step.backend)
    suffixes = ["", *(f"_aux_{layer}" for layer in range(len(logits) - 1))]
    parts = [Layers(logits, boxes, objects, matches, divisor, scored_by, suffixes, step.backend)]
    if config.auxiliary_loss and meta:
        matches = denoising_matches(noisy_boxes, objects, meta["dn_positive_idx"], meta["dn_num_group"])
        divisor, suffixes = divisor * meta["dn_num_group"], [f"_dn_{layer}" for layer in range(len(noisy_boxes))]
        parts.append(Layers(noisy_logits, noisy_boxes, objects, matches, divisor, scored_by, suffixes, step.backend))
    return parts


detr, focal_detr = partial(_detr, True), partial(_detr, False)
FAMILIES = {
    "DetrForObjectDetection": detr,
    "YolosForObjectDetection": detr,
    "ConditionalDetrForObjectDetection": focal_detr,
    "DeformableDetrForObjectDetection": focal_detr,
    "RTDetrForObjectDetection": rt_detr,
    "RTDetrV2ForObjectDetection": rt_detr,
}
