"""What the branches of a criterion share while it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.box_term import BoxTerm
from ...detection import Terms, image_contrast
from ...detection.upload import upload
from ...kinds.registry import BUILT_IN_SETTINGS
from ..compat import is_evaluation
from ..options import COMMON, OTHERWISE, LossSettings
from ..training import contrast


def check_labels(batch: dict[str, Any], classes: int) -> None:
    """Labels on a GPU are not read, since that would cost a sync. A bad one makes the losses NaN there."""
    if not batch["cls"].is_cpu:
        return
    categories, boxes = batch["cls"].flatten(), batch["bboxes"].cpu()
    in_range = (categories >= 0) & (categories < classes)
    for row in (~(in_range & boxes.isfinite().all(-1))).nonzero().flatten().tolist():
        image = int(batch["batch_idx"][row])
        place = (
            f"the sample made from {batch['im_file'][image]}" if "im_file" in batch else f"image {image} of the batch"
        )
        if in_range[row]:
            raise ValueError(f"the box {boxes[row].tolist()} is not finite, in {place}")
        raise ValueError(f"class index {categories[row]:g} is outside 0 to {classes - 1}, in {place}")


def _contrast_of(batch: dict[str, Any]) -> Tensor:
    if "img" not in batch:
        raise ValueError('contrast_below needs the images, from 0 to 1, as batch["img"]')
    given = batch.get(contrast.KEY)
    if given is None:
        return image_contrast(batch["img"])
    return given if isinstance(given, Tensor) else upload(np.array(given, np.float32), batch["img"].device)


class LiveLoss:
    def __init__(self, settings: LossSettings) -> None:
        self.settings = settings
        self.epoch, self.epochs = 0, 1
        self.knows_epoch = False
        self.calls = 0
        self._when: tuple[Any, ...] = (None,)
        self._box_terms: list[BoxTerm] = []
        self._training: bool | None = None  # None between steps
        self._contrast: Tensor | None = None

    @contextmanager
    def step(self, outputs: Any, batch: dict[str, Any]) -> Iterator[None]:
        """The outermost one looks at the batch, once for all branches."""
        if self._training is not None:
            yield
            return
        training = torch.is_grad_enabled() and not is_evaluation(outputs)
        if training and not self.knows_epoch and (scheduled := self.settings.scheduled):
            raise ValueError(
                f"the schedule of {' and '.join(scheduled)} needs criterion.set_epoch(epoch, epochs) before each epoch"
            )
        if self.settings.contrast_below is not None:
            self._contrast = _contrast_of(batch)
        self._training = training
        try:
            yield
        finally:
            self._training = self._contrast = None

    def box_terms(self) -> list[BoxTerm]:
        """As `LossSettings.terms_at` in this epoch."""
        when = self.settings, self.epoch, self.epochs
        if when[0] is not self._when[0] or when[1:] != self._when[1:]:
            self._when, self._box_terms = when, self.settings.terms_at(self.epoch, self.epochs)
        return self._box_terms

    def is_setting(self, name: str) -> bool:
        """Another kind's counts too, so that it is refused."""
        known = name in COMMON or name in BUILT_IN_SETTINGS or name.startswith(OTHERWISE)
        return known or any(name in term.kind.defaults for term in self.box_terms())

    def current_settings(self) -> dict[str, Any]:
        """Both kinds', in this epoch, by the names that `patch` takes."""
        own, *others = (term.settings for term in self.box_terms())
        other = others[0] if others else {}
        return other | {OTHERWISE + name: value for name, value in other.items()} | own

    def terms(self, running_mean: Tensor) -> Terms:
        settings, boxes = self.settings, [term.with_mean(running_mean) for term in self.box_terms()]
        self.calls += 1
        if settings.contrast_below is not None and self._contrast is None:
            raise ValueError("contrast_below needs the batch's images: call the criterion, not a part of it")
        training = torch.is_grad_enabled() if self._training is None else self._training
        return Terms(
            boxes[0],
            class_loss=settings.class_loss,
            class_gamma=settings.class_gamma,
            class_alpha=settings.class_alpha,
            contrast=self._contrast,
            contrast_below=settings.contrast_below,
            otherwise=boxes[1] if len(boxes) > 1 else None,
            update_mean=training and any(term.kind.has_mean for term in boxes),
        )
