"""The loss of DETR and YOLOS, which score classes by a softmax, and of Conditional and Deformable DETR."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..detection.queries.class_losses import focal_loss, softmax_loss
from ..detection.queries.matcher import Costs, match
from ..detection.upload import upload
from .labels import Labels, RowLosses, gather_objects, l1_loss, matched_pairs

# The total, its terms by name, and the auxiliary layers' predictions.
Result = tuple[Tensor, dict[str, Tensor], list[dict[str, Tensor]] | None]


def processes() -> int:
    """How many train together under accelerate. Asking it for its state would start one."""
    accelerate = sys.modules.get("accelerate")
    return accelerate.PartialState().num_processes if accelerate and accelerate.PartialState._shared_state else 1


def _divisor(objects: int, device: torch.device) -> Tensor | int:
    if (sharing := processes()) == 1:
        return max(objects, 1)
    from accelerate.utils import reduce

    # transformers divides the mean over processes by their number once more.
    return (reduce(torch.full((), float(objects), device=device), "mean") / sharing).clamp(min=1)


@torch.no_grad()
def _cardinality_error(logits: Tensor, counts: Tensor, softmax: bool) -> Tensor:
    found = logits[..., :-1].amax(-1) >= logits[..., -1] if softmax else logits.amax(-1).sigmoid() > 0.5
    return (found.sum(2) - counts).abs().mean(1)


def detr_loss(
    softmax: bool,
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
    **_: Any,
) -> Result:
    """From `logits` on, the arguments are those of transformers' own function."""
    objects, auxiliary = gather_objects(labels, pred_boxes), None
    logits, boxes = logits[None], pred_boxes[None]
    if config.auxiliary_loss:
        earlier_logits, earlier_boxes = outputs_class[:-1], outputs_coord[:-1]
        auxiliary = [{"logits": a, "pred_boxes": b} for a, b in zip(earlier_logits, earlier_boxes, strict=True)]
        logits, boxes = torch.cat((logits, earlier_logits)), torch.cat((boxes, earlier_boxes))
    costs = Costs(config.class_cost, config.bbox_cost, config.giou_cost, None if softmax else (0.25, 2.0))
    matches = match(logits, boxes, objects, costs, backend)

    divisor, classes = _divisor(len(objects.classes), logits.device), objects.classes[matches.objects]
    if softmax:
        class_loss = softmax_loss(logits, matches.queries, classes, config.eos_coefficient)
    else:
        class_loss = focal_loss(logits, matches.queries, classes, config.focal_alpha) / divisor
    pred, target = matched_pairs(boxes, objects, matches)
    l1 = l1_loss(pred, target) / divisor
    overlap = row_losses(pred, target, objects.images[matches.objects]).sum(1) / divisor
    total = class_loss.add(l1, alpha=config.bbox_loss_coefficient).add(overlap, alpha=config.giou_loss_coefficient)

    miscount = _cardinality_error(logits, upload(np.array(objects.counts, np.float32), logits.device), softmax)
    terms = {"loss_ce": class_loss, "loss_bbox": l1, "loss_giou": overlap, "cardinality_error": miscount}
    suffixes = ["", *(f"_{layer}" for layer in range(len(logits) - 1))]
    named = {name + suffix: term[layer] for layer, suffix in enumerate(suffixes) for name, term in terms.items()}
    return total.sum(), named, auxiliary
