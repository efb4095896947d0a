"""Our losses as the modules that Ultralytics' criterion calls `bbox_loss` and `bce`."""

from typing import Any

import torch
from torch import Tensor, nn

from ...detection import Terms
from ...detection.dense.terms.box_rule import box_rule
from ...detection.dense.terms.class_term import checked_class_loss
from ...detection.dense.terms.reference import dfl_or_l1
from ...detection.dense.types import DFL_MARGIN
from .live import LiveLoss
from .step import release


class _Term(nn.Module):
    """Refuses new attributes. The settings belong to the criterion, so one assigned here would never be read."""

    live: LiveLoss

    def __setattr__(self, name: str, value: Any) -> None:
        if "live" in vars(self) and not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no {name}: assign a setting on the criterion itself")
        super().__setattr__(name, value)


class BceModule(_Term):
    """Called like BCEWithLogitsLoss(reduction="none")."""

    def __init__(self, live: LiveLoss) -> None:
        super().__init__()
        self.was_called = False
        self.live = live

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.was_called = True
        settings = self.live.settings
        class_loss = checked_class_loss(settings.class_loss, settings.class_gamma, settings.class_alpha)
        return class_loss(logits.float(), targets.float())


class BboxLossModule(_Term):
    """Called like Ultralytics' BboxLoss. Boxes and points are in grid cells, not pixels."""

    def __init__(self, live: LiveLoss, stock: Any) -> None:
        super().__init__()
        self.dfl_loss, self.level_strides = stock.bbox_loss.dfl_loss, stock.stride
        self.running_mean = torch.ones((), dtype=torch.float32, device=stock.device)
        self.live = live

    def _terms(self) -> Terms:
        return self.live.terms(self.running_mean)

    def _in_pixels(self, boxes: Tensor, strides: Tensor) -> Tensor:
        return boxes * strides

    def _reach(self, points: Tensor, target: Tensor) -> Tensor:
        return torch.cat((points - target[:, :2], target[:, 2:] - points), 1)

    def forward(
        self,
        box_logits: Tensor,
        pred: Tensor,
        points: Tensor,
        target: Tensor,
        class_targets: Tensor,
        divisor: Tensor | int,
        foreground: Tensor,
        *size_and_strides: Tensor,
    ) -> tuple[Tensor, Tensor]:
        image_size, strides = release.size_and_strides(points, self.level_strides, *size_and_strides)
        image, anchor = rows = foreground.nonzero(as_tuple=True)
        weight, target = class_targets[rows].sum(1), target[rows].float()
        points, strides, image_size = points[anchor], strides[anchor].float(), image_size.float()
        rule = box_rule(self._terms(), len(pred), image_size.norm(), pred.device)
        boxes = self._in_pixels(pred[rows], strides), self._in_pixels(target, strides)
        box = rule.total(*boxes, weight, image, strides, self.live.settings.backend)

        logits = box_logits[rows].float().unflatten(1, (4, -1))
        reach, bins = self._reach(points, target), logits.shape[2]
        if self.dfl_loss is not None:
            dfl = self.dfl_loss(logits.flatten(0, 1), reach.clamp(0, bins - 1 - DFL_MARGIN)).flatten()
        elif bins == 1:
            dfl = dfl_or_l1(logits, reach, strides / image_size.flip(0).repeat(2))
        else:
            dfl = torch.zeros_like(weight)
        return box / divisor, (dfl * weight).sum() / divisor
