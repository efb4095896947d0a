"""RT-DETR's loss: its decoder's layers, its encoder's proposals, and the queries that it denoises."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..detection.queries.class_losses import varifocal_loss
from ..detection.queries.matcher import Costs, Matches, Objects, match
from ..detection.upload import upload
from .detr import Result
from .labels import Labels, RowLosses, gather_objects, l1_loss, matched_pairs, own_losses


class _Layers(NamedTuple):
    """Predictions of one shape, (layers, images, queries, ...), and what they are held to."""

    logits: Tensor
    boxes: Tensor
    matches: Matches
    divisor: int
    suffixes: list[str]


def _denoised(logits: Tensor, boxes: Tensor, objects: Objects, meta: Mapping[str, Any]) -> _Layers:
    """These queries were made from the objects, once for each group, so they need no matching."""
    (layers, images, queries, _), groups = logits.shape, meta["dn_num_group"]
    spans = pairwise(accumulate(objects.counts, initial=0))
    sources = upload(
        np.concatenate([np.tile(np.arange(*span, dtype=np.int64), groups) for span in spans]), boxes.device
    )
    first_images = torch.arange(0, layers * images, images, device=boxes.device)[:, None]
    rows = torch.cat(tuple(meta["dn_positive_idx"])).add(first_images + objects.images[sources], alpha=queries)
    divisor, suffixes = max(len(objects.classes), 1) * groups, [f"_dn_{layer}" for layer in range(layers)]
    return _Layers(logits, boxes, Matches(rows, sources.expand_as(rows)), divisor, suffixes)


def _score(
    parts: list[_Layers], objects: Objects, config: Any, row_losses: RowLosses, backend: str
) -> tuple[Tensor, dict[str, Tensor]]:
    pairs = [matched_pairs(part.boxes, objects, part.matches) for part in parts]
    # One call for all parts, since a kind's running mean moves once a step.
    every_pred, every_target = (torch.cat([rows.flatten(0, 1) for rows in side]) for side in zip(*pairs, strict=True))
    images = objects.images[torch.cat([part.matches.objects.flatten() for part in parts])]
    sizes = [part.matches.objects.numel() for part in parts]
    overlaps = row_losses(every_pred, every_target, images).split(sizes)
    ious = (1 - own_losses("iou", every_pred.detach(), every_target, backend)).split(sizes)

    focus = config.focal_loss_alpha, config.focal_loss_gamma
    weighted: list[Tensor] = []
    named: dict[str, Tensor] = {}
    for part, (pred, target), overlap, iou in zip(parts, pairs, overlaps, ious, strict=True):
        rows, classes = part.matches.queries, objects.classes[part.matches.objects]
        class_loss = varifocal_loss(part.logits, rows, classes, iou.view_as(rows), *focus)
        terms = {
            "loss_vfl": class_loss * (config.weight_loss_vfl / part.divisor),
            "loss_bbox": l1_loss(pred, target) * (config.weight_loss_bbox / part.divisor),
            "loss_giou": overlap.view_as(rows).sum(1) * (config.weight_loss_giou / part.divisor),
        }
        weighted += terms.values()
        named |= {name + end: term[layer] for layer, end in enumerate(part.suffixes) for name, term in terms.items()}
    return torch.cat(weighted).sum(), named


def rt_detr_loss(
    row_losses: RowLosses,
    backend: str,
    /,
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Any = None,
    outputs_coord: Any = None,
    enc_topk_logits: Any = None,
    enc_topk_bboxes: Any = None,
    denoising_meta_values: Mapping[str, Any] | None = None,
    **_: Any,
) -> Result:
    """From `logits` on, the arguments are those of transformers' own function."""
    objects, meta = gather_objects(labels, pred_boxes), denoising_meta_values
    noisy = meta["dn_num_split"][0] if meta else 0
    logits, boxes = logits[None, :, noisy:], pred_boxes[None, :, noisy:]
    auxiliary, denoised = None, []
    if config.auxiliary_loss:
        (noisy_logits, layer_logits), (noisy_boxes, layer_boxes) = (
            outputs.transpose(0, 1).split((noisy, logits.shape[2]), 2) for outputs in (outputs_class, outputs_coord)
        )
        logits = torch.cat((logits, layer_logits[:-1], enc_topk_logits[None]))
        boxes = torch.cat((boxes, layer_boxes[:-1], enc_topk_bboxes[None]))
        auxiliary = [{"logits": a, "pred_boxes": b} for a, b in zip(logits[1:], boxes[1:], strict=True)]
        denoised = [_denoised(noisy_logits, noisy_boxes, objects, meta)] if meta else []
    focal = (config.matcher_alpha, config.matcher_gamma) if config.use_focal_loss else None
    costs = Costs(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost, focal)
    suffixes = ["", *(f"_aux_{layer}" for layer in range(len(logits) - 1))]
    matches = match(logits, boxes, objects, costs, backend)
    matched = _Layers(logits, boxes, matches, max(len(objects.classes), 1), suffixes)
    return *_score([matched, *denoised], objects, config, row_losses, backend), auxiliary
