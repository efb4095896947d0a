"""The functions of ultralytics_8_4.py for Ultralytics 8.3. To drop that release, delete this file and its import."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...detection.dense.masks import resized
from ..compat import is_evaluation


def read_outputs(outputs: Any, stock: Any, names: Sequence[str]) -> dict[str, Any]:
    """A head returns one tensor for each level, and then its task's other outputs, which get these `names`."""
    outputs = outputs[1] if is_evaluation(outputs) else outputs
    levels, *others = outputs if names else (outputs,)
    boxes, scores = torch.cat([level.flatten(2) for level in levels], 2).split([4 * stock.reg_max, stock.nc], 1)
    return {"feats": levels, "boxes": boxes, "scores": scores, **dict(zip(names, others, strict=True))}


def as_outputs(tensors: dict[str, Tensor], levels: list[Tensor]) -> Any:
    _boxes, _scores, *others = tensors.values()
    return (levels, *others) if others else levels


def true_masks(batch: dict[str, Any], prototypes: Tensor) -> Tensor:
    """The masks get the prototypes' size. Later releases resize the prototypes, as `mask_loss` does."""
    return resized(batch["masks"], prototypes.shape[2:])


def size_and_strides(points: Tensor, level_strides: Tensor, *_given: Tensor) -> tuple[Tensor, ...]:
    """The box loss is given neither the image's size nor the anchors' strides, so they come from the points."""
    level = (points == 0.5).all(1).cumsum(0) - 1
    strides = level_strides.to(points.device)[level, None]
    return ((points.float() + 0.5) * strides).amax(0).flip(0), strides


def call_with(detect: Callable[..., Any], stock: Any, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
    """Each criterion computes everything in its `__call__`, so this does that method's work."""
    losses, targets = detect(outputs, batch)
    if others := list(outputs.values())[3:]:
        losses = torch.stack((losses[0], *_other_losses(stock, targets, batch, others), *losses[1:]))
    return losses * len(outputs["boxes"]), losses.detach()


def _other_losses(stock: Any, targets: Any, batch: dict[str, Any], outputs: list[Tensor]) -> list[Tensor]:
    """The mask loss or the two keypoint losses."""
    foreground, place, boxes, points, strides = targets
    image, is_segment = batch["batch_idx"].flatten().to(boxes.device), hasattr(stock, "calculate_segmentation_loss")
    if not foreground.any():  # zeros that keep these outputs in the graph
        zero = torch.stack([output[..., :0].sum().float() for output in outputs]).sum()
        return [zero] if is_segment else [zero, zero]
    size = ((points + 0.5) * strides).amax(0).flip(0)  # the image's height and width
    if is_segment:
        (coefficients, prototypes), masks = outputs, batch["masks"].to(boxes)
        if masks.shape[1:] != prototypes.shape[2:]:
            masks = torch.nn.functional.interpolate(masks[None], prototypes.shape[2:])[0]
        term = stock.calculate_segmentation_loss(
            foreground, masks, place, boxes, image, prototypes, coefficients.mT, size, stock.overlap
        )
        return [term * stock.hyp.box]
    truth = batch["keypoints"].to(boxes, copy=True)
    truth[..., :2].mul_(size.flip(0))
    pred = stock.kpts_decode(points, outputs[0].mT.unflatten(2, stock.kpt_shape))
    where, seen = stock.calculate_keypoints_loss(foreground, place, truth, image, strides, boxes / strides, pred)
    return [where * stock.hyp.pose, seen * stock.hyp.kobj if isinstance(seen, Tensor) else torch.zeros_like(where)]
