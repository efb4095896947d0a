"""Runs an Ultralytics criterion with our fused detection losses. It computes its own mask and keypoint losses."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss

from ...core.box_term import BoxTerm
from ...detection import Assigner, Assignment, Head, Labels, Terms, loss_and_assignment
from ...detection.dense.arguments import checked_labels
from ...detection.dense.geometry import grid_of, label_corners
from .. import compat

_PROBIOU = BoxTerm.checked("probiou", {})


class _Objects:
    """The labels as Ultralytics indexes them: by image, and by their place in that image. Computed only if needed."""

    def __init__(self, head: Head, labels: Labels) -> None:
        self.head, self.labels = head, labels

    @functools.cached_property
    def corners(self) -> Tensor:
        return label_corners(self.head, self.labels)

    @functools.cached_property
    def places(self) -> Tensor:
        """(images, labels): how many of each image's labels come before each row."""
        mine = torch.arange(len(self.head.box_logits), device=self.labels.image.device)[:, None] == self.labels.image
        return mine.cumsum(1) - mine.long()

    def their_overlap(self, theirs: Any, extra: dict[str, Tensor], *pairs: Tensor) -> Tensor:
        """YOLO26 also ranks anchors by their masks or keypoints, so its own assigner scores our list of pairs."""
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

    def targets(self, label: Tensor) -> Iterator[Tensor]:
        """The assignment for Ultralytics' mask and keypoint losses. As a generator, it costs other models nothing.

        Yields the foreground, the place and the box of each anchor's object, and the anchors' points and strides.
        """
        row, grid = label.clamp(min=0).long(), grid_of(self.head)
        if len(self.labels.box):
            place, boxes = self.places.gather(1, row), self.corners[row]
        else:
            place, boxes = row, grid.points.new_zeros(*row.shape, 4)
        yield from (label >= 0, place, boxes, grid.points, grid.strides)


@dataclass
class Fusion:
    """Is called like the criterion `stock`. One is made for each step."""

    stock: Any
    strides: tuple[int, ...]
    small_box_rule: str
    terms: Terms
    backend: str
    ranking: BoxTerm | None = None  # that of `assign_with`

    def read(self, outputs: Any, batch: dict[str, Any]) -> tuple[Head, Labels, Assigner]:
        is_oriented = compat.is_oriented(self.stock)
        head = (compat.read_oriented_head if is_oriented else compat.read_head)(outputs, self.stock, self.strides)
        labels = Labels(batch["batch_idx"], batch["cls"], batch["bboxes"])
        labels = checked_labels(labels, head.box_logits.device, is_oriented)
        assigner = compat.read_assigner(self.stock.assigner, self.strides, self.small_box_rule)
        ranking = self.ranking or (_PROBIOU if is_oriented else None)
        return head, labels, assigner if ranking is None else assigner._replace(kind=ranking)

    def loss_and_assignment(self, head: Head, labels: Labels, assigner: Assigner) -> tuple[Tensor, Assignment]:
        self.terms.gains = compat.gains(self.stock)
        self.terms.class_weights = getattr(self.stock, "class_weights", None)
        return loss_and_assignment(head, labels, assigner, self.terms, backend=self.backend)

    def detect(self, outputs: Any, batch: dict[str, Any], **extra: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
        """Returns the box, class and DFL losses, and the targets for any other losses."""
        head, labels, assigner = self.read(outputs, batch)
        objects = _Objects(head, labels)
        if extra:
            assigner = assigner._replace(overlap=functools.partial(objects.their_overlap, self.stock.assigner, extra))
        losses, assignment = self.loss_and_assignment(head, labels, assigner)
        return losses, objects.targets(assignment.label)

    def _oriented(self, outputs: Any, batch: dict[str, Any]) -> Any:
        head, labels, assigner = self.read(outputs, batch)
        self.terms.variance_floor = compat.variance_floor(self.stock.bbox_loss)
        self.terms.dfl_turns = compat.OBB_DFL_TURNS
        losses = self.loss_and_assignment(head, labels, assigner)[0]
        losses = losses if len(self.terms.gains) == len(losses) else losses[:-1]  # 8.3 has no angle loss
        return losses * len(head.box_logits), compat.as_logged(self.stock, losses)

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        if compat.is_oriented(self.stock):
            return self._oriented(outputs, batch)
        if not compat.HAS_DETECTION_METHOD:
            return compat.criterion_of_8_3(self.stock, self.detect, outputs, batch)
        stock_class: type = type(self.stock)
        twin: Any = object.__new__(_with_our_detection_part(stock_class))
        vars(twin).update(vars(self.stock), fusion=self)
        return twin(outputs, batch)


class _DetectionPart(v8DetectionLoss):
    fusion: Fusion

    def get_assigned_targets_and_loss(self, preds: Any, batch: dict[str, Any], **extra: Tensor) -> tuple[Any, ...]:
        losses, targets = self.fusion.detect(preds, batch, **extra)
        return targets, losses, compat.as_logged(self, losses)


@functools.cache
def _with_our_detection_part(stock: type) -> type:
    """Puts our class between v8DetectionLoss and its subclass, so that the subclass's own methods still come first."""
    return _DetectionPart if stock is v8DetectionLoss else type(stock.__name__, (stock, _DetectionPart), {})
