"""Our stand-ins for one branch of an Ultralytics criterion: for all of it, or for its box term alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..detection import Assigner, Head, Labels, Terms, detection_loss
from ..detection.pytorch.terms import side_loss
from ..functional import box_loss
from .settings import LossSettings


@dataclass
class LiveLoss:
    """What a criterion's branches share while it trains."""

    settings: LossSettings
    lambda_dist: float
    calls: int = 0

    def use(self) -> dict[str, Any]:
        self.calls += 1
        settings = self.settings
        return {
            "kind": settings.kind,
            "lambda_dist": self.lambda_dist,
            "eps_shape": settings.eps_shape,
            "diagonal": settings.diagonal,
        }


class BoxTerm(nn.Module):
    """Called like Ultralytics' BboxLoss. Boxes and points are in cells."""

    def __init__(self, live: LiveLoss) -> None:
        super().__init__()
        self.live = live

    def forward(
        self,
        box_logits: Tensor,
        pred: Tensor,
        points: Tensor,
        target: Tensor,
        class_targets: Tensor,
        divisor: Tensor | int,
        foreground: Tensor,
        image_size: Tensor | None = None,
        strides: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows = foreground.nonzero(as_tuple=True)
        weight, target, points = class_targets[rows].sum(1), target[rows].float(), points[rows[1]]
        options = {"backend": self.live.settings.backend, **self.live.use()}
        box = box_loss(pred[rows], target, box_format="xyxy", weight=weight, avg_factor=divisor, **options)
        logits = box_logits[rows].float().unflatten(1, (4, -1))
        reach = torch.cat((points - target[:, :2], target[:, 2:] - points), 1)
        if strides is None or image_size is None:  # releases that pass neither have no L1 term
            cell_size = torch.zeros_like(points)
        else:
            cell_size = strides[rows[1]].float() / image_size.flip(0)
        return box, (side_loss(logits, reach, cell_size) * weight).sum() / divisor


class FusedBranch:
    """Called like Ultralytics' v8DetectionLoss, whose settings it reads."""

    def __init__(self, stock: Any, live: LiveLoss, assigner: Assigner, item_names: tuple[str, ...] | None) -> None:
        self.live, self.assigner, self.item_names = live, assigner, item_names
        self.hyp, self.box_channels = stock.hyp, 4 * stock.reg_max
        self.class_weights = getattr(stock, "class_weights", None)
        self.strides = tuple(int(stride) for stride in stock.stride.tolist())

    def parse_output(self, outputs: Any) -> Any:
        """In evaluation a head puts its decoded boxes first."""
        return outputs[1] if isinstance(outputs, tuple) else outputs

    def head(self, outputs: Any) -> Head:
        if isinstance(outputs, dict):
            finest, box_logits, class_logits = outputs["feats"][0], outputs["boxes"], outputs["scores"]
        else:  # Ultralytics 8.3 gives one tensor a level
            finest, joined = outputs[0], torch.cat([level.flatten(2) for level in outputs], 2)
            box_logits, class_logits = joined.split([self.box_channels, joined.shape[1] - self.box_channels], 1)
        rows, columns = finest.shape[2:]
        return Head(box_logits, class_logits, (rows * self.strides[0], columns * self.strides[0]), self.strides)

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor | dict[str, Tensor]]:
        head = self.head(self.parse_output(outputs))
        labels = Labels(batch["batch_idx"], batch["cls"], batch["bboxes"])
        gains = (self.hyp.box, self.hyp.cls, self.hyp.dfl)
        terms = Terms(gains=gains, class_weights=self.class_weights, **self.live.use())
        losses = detection_loss(head, labels, self.assigner, terms, backend=self.live.settings.backend)
        items = losses.detach()
        logged = items if self.item_names is None else dict(zip(self.item_names, items, strict=True))
        return losses * len(head.box_logits), logged

    loss = __call__
