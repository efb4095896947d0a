"""Reads a segment or pose model's outputs and batch for our mask and keypoint losses, and orders the results."""

from typing import Any

import torch
from torch import Tensor

from ....core import backends
from ....detection import Assigner, Flow, Head, Keypoints, Labels, Masks, keypoint_losses, mask_loss, semantic_loss
from ....detection.dense.masks import resized
from ... import compat
from ..step import Fusion


def is_segment(stock: Any) -> bool:
    return hasattr(stock, "calculate_segmentation_loss")


def is_pose(stock: Any) -> bool:
    return hasattr(stock, "calculate_keypoints_loss")


def is_faster(stock: Any, backend: str, device: torch.device) -> bool:
    """Whether we have faster task losses. Our mask loss in PyTorch loops over the objects, which suits only a CPU."""
    if is_segment(stock):
        return device.type == "cpu" or backends.choose(backend, device).name == "triton"
    return is_pose(stock)


class TaskFusion(Fusion):
    """Like `Fusion`, but the mask or keypoint losses are ours too."""

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        levels, outputs = compat.read_task_outputs(outputs, self.stock)
        head, labels, assigner = self.read(levels, batch)
        terms_of = self._segment_terms if is_segment(self.stock) else self._pose_terms
        losses = torch.cat(terms_of(head, labels, assigner, outputs, batch))
        return losses * head.box_logits.shape[0], compat.as_logged(self.stock, losses)

    def _segment_terms(self, head: Head, labels: Labels, assigner: Assigner, outputs: Any, batch: Any) -> list[Tensor]:
        stock, options = self.stock, {"gain": self.stock.hyp.box, "backend": self.backend}
        prototypes, semantic = outputs["proto"] if isinstance(outputs["proto"], tuple) else (outputs["proto"], None)
        masks = Masks(outputs["mask_coefficient"], prototypes, compat.true_masks(batch, prototypes), stock.overlap)
        if type(stock.assigner).__name__ == "SegTaskAlignedAssigner":
            assigner = assigner._replace(overlap=masks)
        losses, assignment = self.loss_and_assignment(head, labels, assigner)
        box, class_and_dfl = losses.split((1, 2))
        terms = [box, mask_loss(head, labels, assignment, masks, **options).view(1), class_and_dfl]
        if semantic is not None:
            term = semantic_loss(semantic, _true_classes(semantic, batch, labels, stock.overlap), **options)
            terms.append(term.view(1) * (assignment.label.max() >= 0))  # a batch without positives has no such term
        elif hasattr(stock, "bcedice_loss"):
            terms.append(box.new_zeros(1))
        return terms

    def _pose_terms(self, head: Head, labels: Labels, assigner: Assigner, outputs: Any, batch: Any) -> list[Tensor]:
        stock, flow = self.stock, None
        scale_and_shift = (1.0, 0.0) if hasattr(stock, "rle_loss") else (2.0, -0.5)
        keypoints = Keypoints(outputs["kpts"], batch["keypoints"], stock.keypoint_loss.sigmas, *scale_and_shift)
        if hasattr(stock.assigner, "sigmas"):
            assigner = assigner._replace(overlap=keypoints._replace(sigmas=stock.assigner.sigmas))
        losses, assignment = self.loss_and_assignment(head, labels, assigner)
        gains: tuple[float, ...] = stock.hyp.pose, stock.hyp.kobj
        has_flow = getattr(stock, "rle_loss", None) is not None
        if has_flow and outputs.get("kpts_sigma") is not None:  # in evaluation there is none
            flow = Flow(outputs["kpts_sigma"], stock.target_weights, stock.flow_model.log_prob)
            gains = *gains, stock.hyp.rle
        found = keypoint_losses(head, labels, assignment, keypoints, flow, gains=gains, backend=self.backend)
        box, class_and_dfl = losses.split((1, 2))
        if not has_flow:
            return [box, found, class_and_dfl]
        first_two, likelihood = found.split((2, 1)) if flow else (found, box.new_zeros(1))
        return [box, first_two, class_and_dfl, likelihood]


def _true_classes(logits: Tensor, batch: dict[str, Any], labels: Labels, overlap: bool) -> Tensor:
    """Each pixel's class at the logits' size, or -1 where there is no object."""
    covered, classes = (resized(batch[name], logits.shape[2:]).to(logits.device) for name in ("masks", "sem_masks"))
    if not overlap:  # adds up each image's masks
        own = torch.arange(logits.shape[0], device=logits.device)[:, None] == labels.image
        covered = (own.float() @ covered.flatten(1).float()).view(classes.shape)
    return classes.float().masked_fill(covered == 0, -1)
