"""A sample batch on which to compare our loss with a head's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._adapters.verify import uniform_source

_COUNTS = (3, 0, 1)
_ANCHORS = 12
_CLASSES = 3


def trial(compute_loss: Callable[..., Any], takes_anchors: bool = True) -> tuple[dict[str, Tensor], list[Tensor]]:
    uniform = uniform_source()

    def boxes(count: int, reach: float) -> Tensor:
        """All surround one point, so that every object contains every anchor's centre."""
        return 100 + torch.cat((-uniform(reach, 2 * reach, count, 2), uniform(reach, 2 * reach, count, 2)), 1)

    targets = [{"boxes": boxes(count, 12), "labels": torch.arange(count) % _CLASSES} for count in _COUNTS]
    matched = [torch.arange(_ANCHORS) % (count + 2) - 2 for count in _COUNTS]
    shape = (len(_COUNTS), _ANCHORS)
    outputs = {
        "cls_logits": uniform(-3, 1, *shape, _CLASSES).requires_grad_(),
        "bbox_regression": uniform(0.1, 0.9, *shape, 4).requires_grad_(),
        "bbox_ctrness": uniform(-1, 1, *shape, 1).requires_grad_(),
    }
    anchors = [boxes(_ANCHORS, 8)] * len(_COUNTS)
    losses = compute_loss(targets, outputs, *((anchors, matched) if takes_anchors else (matched,)))
    return losses if isinstance(losses, dict) else {"bbox_regression": losses}, list(outputs.values())
