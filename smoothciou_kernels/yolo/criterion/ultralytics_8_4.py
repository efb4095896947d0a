"""How Ultralytics packs a head's outputs since 8.4, and how its criterion takes our detection losses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss

from ..compat import as_logged, is_evaluation


def read_outputs(outputs: Any, _stock: Any, _names: Sequence[str]) -> dict[str, Any]:
    return outputs[1] if is_evaluation(outputs) else outputs


def as_outputs(tensors: dict[str, Tensor], levels: list[Tensor]) -> Any:
    with_semantic = {"proto": (tensors["proto"], tensors["semantic"])} if "semantic" in tensors else {}
    return {**tensors, **with_semantic, "feats": levels}


def true_masks(batch: dict[str, Any], _prototypes: Tensor) -> Tensor:
    return batch["masks"]


def size_and_strides(_points: Tensor, _level_strides: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
    return given


class _DetectionPart(v8DetectionLoss):
    detect: Callable[..., Any]

    def get_assigned_targets_and_loss(self, preds: Any, batch: dict[str, Any], **extra: Tensor) -> tuple[Any, ...]:
        losses, targets = self.detect(preds, batch, **extra)
        return targets, losses, as_logged(self, losses)


@functools.cache
def _with_detection_part(stock: type) -> Any:
    """Puts our class between v8DetectionLoss and its subclass, so that the subclass's own methods still come first."""
    return _DetectionPart if stock is v8DetectionLoss else type(stock.__name__, (stock, _DetectionPart), {})


def call_with(detect: Callable[..., Any], stock: Any, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
    """Calls `stock`, with `detect(outputs, batch)` for its detection losses and their targets."""
    its_class: type = type(stock)
    twin = object.__new__(_with_detection_part(its_class))
    vars(twin).update(vars(stock), detect=detect)
    return twin(outputs, batch)
