"""What the branches of a criterion share while it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.roles import OTHERWISE, PREFIXES
from ...detection import Terms, image_contrast
from ...detection.upload import upload
from ...kinds.definition import BUILT_IN_SETTINGS
from ..compat import is_evaluation
from ..options import COMMON, LossSettings, option_name
from ..training import contrast


def check_labels(batch: dict[str, Any], classes: int) -> None:
    """Raises for a bad label. Labels on a GPU are skipped to avoid a sync: there a bad one makes the losses NaN."""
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
    """The settings in the current epoch, and what is known of the current step."""

    def __init__(self, settings: LossSettings) -> None:
        self.calls = 0
        self._training: bool | None = None  # None between steps
        self._contrast: Tensor | None = None
        self.use(settings, None)

    def use(self, settings: LossSettings, progress: tuple[int, int] | None) -> None:
        """`progress` is the epoch and the number of epochs, or None if nobody has told us yet."""
        self.settings, self.progress = settings, progress
        self.box_terms = settings.terms_at(*progress or (0, 1))
        self.rankings = settings.rankings_at(*progress or (0, 1))

    @contextmanager
    def step(self, outputs: Any, batch: dict[str, Any]) -> Iterator[None]:
        """Marks one step. If these blocks are nested, only the outermost reads the batch, once for all branches."""
        if self._training is not None:
            yield
            return
        training = torch.is_grad_enabled() and not is_evaluation(outputs)
        if training and not self.progress and (scheduled := self.settings.scheduled):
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

    def is_setting(self, name: str) -> bool:
        """Also true for the setting of another kind, so that assigning it is refused."""
        known = name in COMMON or name in BUILT_IN_SETTINGS or name.startswith(PREFIXES)
        return known or any(term.kind.takes(name) for term in self.box_terms)

    def current_settings(self) -> dict[str, Any]:
        """The settings of all kinds in this epoch, under the names that `patch` takes."""
        own, *others = (term.settings for term in self.box_terms)
        other = others[0] if others else {}
        prefixed = {OTHERWISE: other} | {role: term.settings for role, term in self.rankings.items()}
        named = {option_name(role, name): found[name] for role, found in prefixed.items() for name in found}
        return other | named | own

    def terms(self, running_mean: Tensor) -> Terms:
        settings, boxes = self.settings, [term.with_mean(running_mean) for term in self.box_terms]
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
