"""Replaces the loss of one FCOS or RetinaNet. This module does not import torchvision."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._adapters.attach import Attachment, Patch, entry_for
from ..core.box_term import BoxTerm
from ..functional import box_loss
from .epsilon import losses_with_epsilon
from .functions import DEFAULT_EPS
from .sample import trial

Model = TypeVar("Model", bound=nn.Module)
_IOU_LOSSES = ("giou", "diou", "ciou")


def _head(model: Any) -> tuple[Any, Callable[..., Any], str]:
    """The module that computes the box loss, our replacement for its `compute_loss`, and the name of its box loss."""
    from .heads import fcos_loss, retinanet_loss  # imported late, since the three functions do not need `detection`

    if entry_for(model, "torchvision", {"FCOS": fcos_loss, "RetinaNet": retinanet_loss}) is fcos_loss:
        return model.head, fcos_loss, "giou"
    return model.head.regression_head, retinanet_loss, model.head.regression_head._loss_type


def _own_kind(model: Any) -> str:
    if (own := _head(model)[2]) not in _IOU_LOSSES:
        raise ValueError(f'this RetinaNet trains with {own}, which is not an IoU loss. Pass one, such as kind="giou".')
    return own


def _is_collapsed(pred: Tensor, target: Tensor) -> bool:
    """Whether a side is below the kernels' minimum size, where they differ from torchvision. A new FCOS has such."""
    sides, target_sides = pred[:, 2:] - pred[:, :2], target[:, 2:] - target[:, :2]
    return bool((torch.minimum(sides, target_sides) < 1e-4 * target_sides.amax(1, keepdim=True)).any())


class _SizeRecorder:
    """Wraps a transform's `batch_images`. A forward hook would not do, since torch.jit.script compiles those."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock
        self.size: tuple[int, ...] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        batch = self.stock(*arguments, **options)
        self.size = tuple(batch.shape[-2:])
        return batch


class _ComputeLoss(Patch):
    """Attached to the model and not to its head, since people replace the head to change the number of classes."""

    def attach(self) -> None:
        super().attach()
        self.model.__prepare_scriptable__ = Attachment(self._scriptable, partial(cast, object, self.model))

    def watch_input(self) -> None:
        stock = getattr(self.model.transform, "batch_images", None)
        if stock is not None and not isinstance(stock, Attachment):
            self.model.transform.batch_images = Attachment(_SizeRecorder(stock), stock)

    def verify_loss(self, chosen: str | None) -> bool:
        head, loss, own = _head(self.model)
        twin = copy.copy(head)
        twin._loss_type = own if own in _IOU_LOSSES else "giou"  # a head that trains with L1 also supports GIoU
        rows = partial(box_loss, box_format="xyxy", kind=twin._loss_type, reduction="none", backend="reference")
        ours, stock = partial(trial, partial(loss, twin, rows)), partial(trial, twin.compute_loss)
        return self.verify(chosen, (type(head), "compute_loss" in vars(head), own), ours, stock)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        head, loss, own = _head(self.model)
        if not self.chosen and self.term.kind.name != own:
            self.term = BoxTerm.checked(_own_kind(self.model), {})
        if not self.verify_loss(self.chosen):  # the head may have been replaced
            return self.stock(*arguments, **options)
        users_method, head.compute_loss = vars(head).get("compute_loss"), partial(loss, head, self._box_losses)
        try:  # the model's own method matches anchors to objects, and then calls the head's
            return self.stock(*arguments, **options)
        finally:
            del head.compute_loss
            if users_method is not None:
                head.compute_loss = users_method

    def _box_losses(self, pred: Tensor, target: Tensor) -> Tensor:
        if not self.chosen and target.dtype == torch.float64 != pred.dtype:  # torchvision's IoU losses refuse this too
            raise ValueError(f"the targets' boxes are {target.dtype}, but the model's are {pred.dtype}")
        if not self.chosen and _is_collapsed(pred, target):
            return losses_with_epsilon(pred, target, self.term.kind.name, DEFAULT_EPS)
        watched: Any = getattr(self.model.transform, "batch_images", None)
        size = cast(_SizeRecorder, watched.ours).size if isinstance(watched, Attachment) else None
        return self.box_losses(pred, target, "xyxy", size)

    def _scriptable(self) -> nn.Module:
        """TorchScript compiles the methods of the class, so a scripted model is a stock model."""
        if self.model.training and self.chosen:
            raise RuntimeError(
                f"a scripted model would train with torchvision's loss, not with {self.chosen}. "
                "Train it without scripting. To script it for inference, call eval() first."
            )
        return self.model


def patch(model: Model, kind: Any = None, *, backend: str = "auto", **settings: Any) -> Model:
    """Gives one model a faster loss, and optionally another box loss. Then train it as before.

    Args:
        model: torchvision's FCOS or RetinaNet.
        kind: the box loss, as in `box_loss`. None keeps the model's own IoU loss and numbers.
        backend: as in `box_loss`.
        settings: the kind's settings.

    Returns:
        The same model. Its inputs and outputs keep their names and shapes.

    >>> from torchvision.models.detection import fcos_resnet50_fpn
    >>> model = patch(fcos_resnet50_fpn(weights_backbone=None, num_classes=3, min_size=64), kind="siou")
    >>> list(model([torch.rand(3, 64, 64)], [{"boxes": torch.tensor([[8.0, 8, 40, 50]]), "labels": torch.tensor([1])}]))
    ['classification', 'bbox_regression', 'bbox_ctrness']
    """
    _head(model)
    term = BoxTerm.checked(_own_kind(model) if kind is None else kind, settings)
    _ComputeLoss.apply(model, "compute_loss", term, backend, None if kind is None else term.kind.name)
    return model
