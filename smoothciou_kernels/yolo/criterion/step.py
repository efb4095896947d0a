"""One training step on a fused route: reads the head, the labels and the assigner, and calls `detection`."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.box_term import BoxTerm
from ...detection import Assigner, Assignment, Head, Labels, Terms, loss_and_assignment
from ...detection.dense.arguments import checked_labels
from ...detection.dense.geometry import grid_of, label_corners
from .. import compat
from . import ultralytics_8_3, ultralytics_8_4

release = ultralytics_8_4 if compat.HAS_DETECTION_METHOD else ultralytics_8_3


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
        return mine.cumsum(1).add_(mine, alpha=-1)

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
class Step:
    """Its methods take the outputs that `release.read_outputs` gives."""

    stock: Any
    strides: tuple[int, ...]
    small_box_rule: str
    terms: Terms
    backend: str
    ranking: BoxTerm | None = None  # that of `assign_with`

    def read(self, outputs: dict[str, Any], batch: dict[str, Any]) -> tuple[Head, Labels, Assigner]:
        (rows, columns), stride = outputs["feats"][0].shape[2:], self.strides[0]
        size = rows * stride, columns * stride
        head = Head(outputs["boxes"], outputs["scores"], size, self.strides, outputs.get("angle"))
        labels = Labels(batch["batch_idx"], batch["cls"], batch["bboxes"])
        labels = checked_labels(labels, head.box_logits.device, head.angles is not None)
        assigner = compat.read_assigner(self.stock.assigner, self.strides, self.small_box_rule)
        return head, labels, assigner._replace(kind=self.ranking) if self.ranking else assigner

    def losses(self, head: Head, labels: Labels, assigner: Assigner, *more_gains: float) -> tuple[Tensor, Assignment]:
        """The box, class and DFL losses, and with angles the angle loss."""
        self.terms.gains = self.stock.hyp.box, self.stock.hyp.cls, self.stock.hyp.dfl, *more_gains
        self.terms.class_weights = getattr(self.stock, "class_weights", None)
        return loss_and_assignment(head, labels, assigner, self.terms, backend=self.backend)

    def result(self, head: Head, losses: Tensor) -> tuple[Tensor, Any]:
        """What the criterion returns: the losses for the batch, and the values to log."""
        return losses * head.box_logits.shape[0], compat.as_logged(self.stock, losses)

    def _detect(self, outputs: Any, batch: dict[str, Any], **extra: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
        head, labels, assigner = self.read(outputs, batch)
        objects = _Objects(head, labels)
        if extra:
            assigner = assigner._replace(overlap=functools.partial(objects.their_overlap, self.stock.assigner, extra))
        losses, assignment = self.losses(head, labels, assigner)
        return losses, objects.targets(assignment.label)

    def call_stock(self, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
        """Runs Ultralytics' criterion with our detection losses. It computes any other losses on our assignment."""
        return release.call_with(self._detect, self.stock, outputs, batch)
