"""Segment models: the mask loss, and YOLO26's semantic loss."""

from typing import Any

import torch
from torch import Tensor
from ultralytics.nn.tasks import SegmentationModel
from ultralytics.utils.loss import v8SegmentationLoss

from ....detection import Labels, Masks, mask_loss, semantic_loss
from ....detection.dense.masks import resized
from ..scene import IMAGE_SIZE, Scene
from ..step import Step, release
from .task import Extra, Task

# The true masks have another size than the prototypes, because releases differ in which of the two they resize.
_PROTOTYPES, _PROTOTYPE_STRIDE, _MASK_STRIDE, _SEMANTIC_STRIDE = 32, 4, 8, 16


def _ranks(stock: Any) -> bool:
    return type(stock.assigner).__name__ == "SegTaskAlignedAssigner"


def _losses(step: Step, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
    (head, labels, assigner), stock = step.read(outputs, batch), step.stock
    options = {"gain": stock.hyp.box, "backend": step.backend}
    prototypes, semantic = outputs["proto"] if isinstance(outputs["proto"], tuple) else (outputs["proto"], None)
    masks = Masks(outputs["mask_coefficient"], prototypes, release.true_masks(batch, prototypes), stock.overlap)
    losses, assignment = step.losses(head, labels, assigner._replace(overlap=masks) if _ranks(stock) else assigner)
    box, class_and_dfl = losses.split((1, 2))
    terms = [box, mask_loss(head, labels, assignment, masks, **options).view(1), class_and_dfl]
    if semantic is not None:
        term = semantic_loss(semantic, _true_classes(semantic, batch, labels, stock.overlap), **options)
        terms.append(term.view(1) * (assignment.label.max() >= 0))  # a batch without positives has no such term
    elif hasattr(stock, "bcedice_loss"):
        terms.append(box.new_zeros(1))
    return step.result(head, torch.cat(terms))


def _true_classes(logits: Tensor, batch: dict[str, Any], labels: Labels, overlap: bool) -> Tensor:
    """Each pixel's class at the logits' size, or -1 where there is no object."""
    covered, classes = (resized(batch[name], logits.shape[2:]).to(logits.device) for name in ("masks", "sem_masks"))
    if not overlap:  # adds up each image's masks
        own = torch.arange(logits.shape[0], device=logits.device)[:, None] == labels.image
        covered = (own.float() @ covered.flatten(1).float()).view(classes.shape)
    return classes.float().masked_fill(covered == 0, -1)


def _add_masks(scene: Scene, stock: Any) -> None:
    y, x = (torch.arange(0, side, _MASK_STRIDE) for side in IMAGE_SIZE)
    (x1, y1), (x2, y2) = scene.low.T[..., None, None], scene.high.T[..., None, None]
    masks = ((x >= x1) & (x < x2) & (y[:, None] >= y1) & (y[:, None] < y2)).float()
    if stock.overlap:
        by_image = [masks[scene.image[:, 0] == image] for image in range(2)]
        masks = torch.stack([(own * torch.arange(1, len(own) + 1)[:, None, None]).amax(0) for own in by_image])
    scene.batch["masks"] = masks
    sizes = {"mask_coefficient": [len(scene.grid.points)], "proto": [n // _PROTOTYPE_STRIDE for n in IMAGE_SIZE]}
    for name, size in sizes.items():  # in quarters, a logit is exact, so its sign cannot depend on a sum's order
        scene.outputs[name] = (2 * scene.noise(2, _PROTOTYPES, *size)).round() / 4
    if hasattr(stock, "bcedice_loss"):
        scene.batch["sem_masks"] = ((x // 40 + y[:, None] // 40) % stock.nc).float().repeat(2, 1, 1)
        scene.outputs["semantic"] = scene.noise(2, stock.nc, *(n // _SEMANTIC_STRIDE for n in IMAGE_SIZE))


_MODULES = {"bcedice_loss": ["BCEDiceLoss", "BCEWithLogitsLoss", "MultiChannelDiceLoss"]}
# Our mask loss in PyTorch loops over the objects, which suits only a CPU.
_EXTRA = Extra(_losses, _MODULES, _ranks, needs_triton=True)
SEGMENT = Task(SegmentationModel, v8SegmentationLoss, ("mask_coefficient", "proto"), _add_masks, _EXTRA)
