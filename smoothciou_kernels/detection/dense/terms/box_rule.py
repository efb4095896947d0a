"""The box term: which kind each image gets, with which settings, and its sum over some rows."""

import math
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ....core.backends.layout import is_readable
from ....core.box_term import BoxTerm
from ..arguments import as_floats
from ..types import is_probiou

if TYPE_CHECKING:
    from . import Terms

LEAST_FLOOR = 1e-20  # keeps the gradient finite at a side of 0


def image_contrast(images: Tensor) -> Tensor:
    """From (images, channels, height, width) to (images,): the standard deviation of the mean of the channels."""
    if images.dim() != 4 or not images.is_floating_point():
        raise ValueError(
            "contrast needs images of shape (images, channels, height, width), in floats from 0 to 1, "
            f"not {tuple(images.shape)} in {images.dtype}"
        )
    return images.detach().mean(1, dtype=torch.float32).std((1, 2), correction=0)


class BoxRule(NamedTuple):
    """One term for all images, or one for the images whose contrast is below the limit and one for the rest."""

    terms: list[BoxTerm]
    contrast: Tensor | None
    contrast_below: float
    moving: BoxTerm | None  # a term whose running mean this batch moves. If both have a mean, they share it.
    side_floor: float  # ProbIoU adds it to each squared side of an oriented box, in square cells

    def _boxes_for(self, term: BoxTerm, boxes: Tensor, strides: Tensor) -> Tensor:
        if boxes.shape[1] == 4 or not is_probiou(term):
            return boxes
        centre, sides, angle = boxes.split((2, 2, 1), 1)
        return torch.cat((centre, (sides.square() + self.side_floor * strides.square()).sqrt(), angle), 1)

    def total(
        self, pred: Tensor, target: Tensor, weight: Tensor, image: Tensor, strides: Tensor, backend: str
    ) -> Tensor:
        """The weighted sum over rows of boxes in pixels, which are xyxy or, with five numbers, cxcywh_rad."""
        if not len(pred):
            return pred.sum()  # 0, and still in the graph
        terms, box_format = self.terms, "xyxy" if pred.shape[1] == 4 else "cxcywh_rad"
        masks: list[Tensor | None] = [None]
        if self.contrast is not None:
            low = (self.contrast < self.contrast_below)[image]
            masks = [low, ~low]
        if self.moving is not None:
            counted = weight > 0
            for term, mask in zip(terms, masks, strict=True):
                if mask is not None and not term.kind.has_mean:
                    counted &= ~mask
            mean = self.moving.for_batch(pred, target, box_format, backend, mask=counted, moves=True).running_mean
            terms = [term.with_mean(mean) for term in terms]
        totals = []
        for term, mask in zip(terms, masks, strict=True):
            boxes = self._boxes_for(term, pred, strides), self._boxes_for(term, target, strides)
            totals.append(term(*boxes, box_format, "sum", backend, weight, mask))
        return sum(totals[1:], totals[0])


def _checked_contrast(terms: "Terms", images: int, device: torch.device) -> Tensor:
    if not isinstance(terms.contrast_below, Real) or not terms.contrast_below >= 0:
        raise ValueError(f"contrast_below must be a number of at least 0, not {terms.contrast_below!r}")
    if not isinstance(terms.contrast, Tensor) or terms.contrast.shape != (images,):
        raise ValueError(f"contrast_below needs contrast=image_contrast(images), a tensor of {images} values")
    return as_floats("contrast", terms.contrast.detach(), 1, device)


def _moving(terms: list[BoxTerm], device: torch.device) -> BoxTerm:
    moving = [term for term in terms if term.kind.has_mean]
    if not moving or moving[0].running_mean is not moving[-1].running_mean:
        raise ValueError("update_mean needs a kind that has a running_mean, and two such kinds must share one")
    mean = moving[0].running_mean
    if not isinstance(mean, Tensor) or mean.dtype != torch.float32 or mean.device != device or not is_readable(mean):
        raise ValueError(f"update_mean needs running_mean as a plain float32 tensor on {device}, not {mean!r}")
    return moving[0]


def box_rule(terms: "Terms", images: int, image_diagonal: float | Tensor, device: torch.device) -> BoxRule:
    boxes = [term.on_image(image_diagonal) for term in terms.boxes]
    contrast = None if len(boxes) == 1 else _checked_contrast(terms, images, device)
    moving = _moving(boxes, device) if terms.update_mean else None
    if not 0 <= terms.variance_floor < math.inf:
        raise ValueError(f"variance_floor must be finite and at least 0, not {terms.variance_floor!r}")
    side_floor = 12 * max(float(terms.variance_floor), LEAST_FLOOR)  # a variance is side ** 2 / 12
    return BoxRule(boxes, contrast, float(terms.contrast_below or 0), moving, side_floor)
