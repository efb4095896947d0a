"""Runs an Ultralytics criterion with ours as its detection part. Masks and keypoints stay its own business."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss

from ...detection import Assigner, Assignment, Head, Labels, Terms, loss_and_assignment
from ...detection.dense.arguments import checked_labels
from ...detection.dense.pytorch.geometry import grid_of, label_corners
from .live import is_evaluation

# How releases enlarge a small box in the search for anchors, the newest first.
SMALL_BOX_RULES = ("under the second stride", "under the first stride", "none")
_HAS_DETECTION_PART = hasattr(v8DetectionLoss, "get_assigned_targets_and_loss")


class _Objects:
    """The labels as Ultralytics counts them: by image, and by their place in it. Worked out only if asked for."""

    def __init__(self, head: Head, labels: Labels) -> None:
        self.head, self.labels = head, checked_labels(labels, head.box_logits.device)

    @functools.cached_property
    def corners(self) -> Tensor:
        return label_corners(self.head, self.labels)

    @functools.cached_property
    def places(self) -> Tensor:
        """(images, labels): how many of each image's labels come before each row."""
        mine = torch.arange(len(self.head.box_logits), device=self.labels.image.device)[:, None] == self.labels.image
        return mine.cumsum(1) - mine.long()

    def their_overlap(self, theirs: Any, extra: dict[str, Tensor], *pairs: Tensor) -> Tensor:
        """YOLO26 ranks anchors by its masks or keypoints too. Its assigner scores our list of pairs."""
        row, image, anchor, predicted = pairs
        if not len(row):
            return predicted.new_zeros(0)
        theirs, owner = copy.copy(theirs), self.labels.image.long()
        truth = next(value for name, value in extra.items() if name.startswith("gt_"))
        theirs.bs, theirs.n_max_boxes = truth.shape[:2]
        place = self.places.gather(0, owner[None])[0]
        padded = predicted.new_zeros(theirs.bs, theirs.n_max_boxes, 5)
        padded[owner, place] = torch.cat((self.labels.category[:, None], self.corners), 1)
        extra = {name: value for name, value in extra.items() if name != "anc_strides"}
        if "proto" in extra:
            extra |= {"scores": self.head.class_logits.sigmoid().mT, "labels": padded[..., :1]}
        return theirs.pair_overlaps((image, place[row], anchor), padded[..., 1:], predicted, **extra)


class _Targets(Sequence[Tensor]):
    """The assignment as Ultralytics' mask and keypoint losses take it. A detection model never asks for it."""

    def __init__(self, objects: _Objects, assignment: Assignment) -> None:
        self.objects, self.label = objects, assignment.label

    @functools.cached_property
    def _parts(self) -> tuple[Tensor, ...]:
        """The foreground, each anchor's object by its place in the image, that object's box, points and strides."""
        objects, row, grid = self.objects, self.label.clamp(min=0).long(), grid_of(self.objects.head)
        if len(objects.labels.box):
            place, boxes = objects.places.gather(1, row), objects.corners[row]
        else:
            place, boxes = row, grid.points.new_zeros(*row.shape, 4)
        return self.label >= 0, place, boxes, grid.points, grid.strides

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def __len__(self) -> int:
        return 5


@dataclass
class Fusion:
    """One call's worth of what `stock` does not hold itself."""

    stock: Any
    strides: tuple[int, ...]
    small_box_rule: str
    terms: Terms
    backend: str

    def assigner(self) -> Assigner:
        theirs, first = self.stock.assigner, self.strides[0]
        side = getattr(theirs, "stride_val", self.strides[min(1, len(self.strides) - 1)])
        small_sides = ((side, side), (first, side), None)[SMALL_BOX_RULES.index(self.small_box_rule)]
        one_to_one = getattr(theirs, "topk2", theirs.topk) != theirs.topk
        level_range = getattr(theirs, "level_range", None)
        return Assigner(theirs.topk, theirs.alpha, theirs.beta, one_to_one, small_sides, level_range)

    def detect(self, outputs: Any, batch: dict[str, Any], extra: dict[str, Tensor]) -> tuple[Tensor, _Targets]:
        if isinstance(outputs, dict):
            finest, box_logits, class_logits = outputs["feats"][0], outputs["boxes"], outputs["scores"]
        else:  # Ultralytics 8.3 gives one tensor a level
            finest, joined = outputs[0], torch.cat([level.flatten(2) for level in outputs], 2)
            box_logits, class_logits = joined.split([4 * self.stock.reg_max, self.stock.nc], 1)
        rows, columns = finest.shape[2:]
        head = Head(box_logits, class_logits, (rows * self.strides[0], columns * self.strides[0]), self.strides)
        objects, assigner = _Objects(head, Labels(batch["batch_idx"], batch["cls"], batch["bboxes"])), self.assigner()
        if extra:
            assigner = assigner._replace(overlap=functools.partial(objects.their_overlap, self.stock.assigner, extra))
        self.terms.gains = self.stock.hyp.box, self.stock.hyp.cls, self.stock.hyp.dfl
        self.terms.class_weights = getattr(self.stock, "class_weights", None)
        losses, assignment = loss_and_assignment(head, objects.labels, assigner, self.terms, backend=self.backend)
        return losses, _Targets(objects, assignment)

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        if not _HAS_DETECTION_PART:
            return self._as_one_method(outputs, batch)
        stock_class: type = type(self.stock)
        twin: Any = object.__new__(_with_our_detection_part(stock_class))
        vars(twin).update(vars(self.stock), fusion=self)
        return twin(outputs, batch)

    def _as_one_method(self, outputs: Any, batch: dict[str, Any]) -> Any:
        """Ultralytics 8.3 has no detection part to override, so we call its mask and keypoint losses ourselves."""
        outputs = outputs[1] if is_evaluation(outputs) else outputs
        levels, *others = (outputs,) if type(self.stock) is v8DetectionLoss else outputs
        losses, targets = self.detect(levels, batch, {})
        if others:
            is_segment = hasattr(self.stock, "calculate_segmentation_loss")
            if targets[0].any():
                further = (_mask_term if is_segment else _keypoint_terms)(self.stock, targets, batch, *others)
            else:  # zeros that keep these outputs in the graph
                zero = torch.stack([output[..., :0].sum().float() for output in others]).sum()
                further = [zero] if is_segment else [zero, zero]
            box, classes, sides = losses
            losses = torch.stack((box, *further, classes, sides))
        return losses * len(levels[0]), losses.detach()


def _mask_term(stock: Any, targets: _Targets, batch: dict[str, Any], mixes: Tensor, prototypes: Tensor) -> list[Tensor]:
    foreground, place, boxes, _, _ = targets
    masks, image = batch["masks"].to(boxes), targets.objects.labels.image
    if masks.shape[1:] != prototypes.shape[2:]:
        masks = torch.nn.functional.interpolate(masks[None], prototypes.shape[2:])[0]
    size = grid_of(targets.objects.head).extent[1:3]
    term = stock.calculate_segmentation_loss(
        foreground, masks, place, boxes, image, prototypes, mixes.mT, size, stock.overlap
    )
    return [term * stock.hyp.box]


def _keypoint_terms(stock: Any, targets: _Targets, batch: dict[str, Any], guesses: Tensor) -> list[Tensor]:
    foreground, place, boxes, points, strides = targets
    truth, image = batch["keypoints"].to(boxes, copy=True), targets.objects.labels.image
    truth[..., :2].mul_(grid_of(targets.objects.head).extent[:2])
    guesses = stock.kpts_decode(points, guesses.mT.unflatten(2, stock.kpt_shape))
    where, seen = stock.calculate_keypoints_loss(foreground, place, truth, image, strides, boxes / strides, guesses)
    return [where * stock.hyp.pose, seen * stock.hyp.kobj if isinstance(seen, Tensor) else torch.zeros_like(where)]


class _DetectionPart(v8DetectionLoss):
    fusion: Fusion

    def get_assigned_targets_and_loss(self, preds: Any, batch: dict[str, Any], **extra: Tensor) -> tuple[Any, ...]:
        losses, targets = self.fusion.detect(preds, batch, extra)
        names = getattr(self, "loss_names", None)
        return targets, losses, losses.detach() if names is None else dict(zip(names, losses.detach(), strict=False))


@functools.cache
def _with_our_detection_part(stock: type) -> type:
    """Ours goes between v8DetectionLoss and its subclass, whose own overrides still come first."""
    return _DetectionPart if stock is v8DetectionLoss else type(stock.__name__, (stock, _DetectionPart), {})
