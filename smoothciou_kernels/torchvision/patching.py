"""Puts our loss in the place of one FCOS's or RetinaNet's. It needs no import of torchvision."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor, nn

from .._adapters.attach import Attachment
from .._adapters.patch import Patch, known_name
from ..core.box_term import BoxTerm
from ..functional import box_loss
from .epsilon import padded_losses
from .functions import DEFAULT_EPS, widened
from .sample import trial

Model = TypeVar("Model", bound=nn.Module)
_MODELS = ("FCOS", "RetinaNet")
_IOU_LOSSES = ("giou", "diou", "ciou")


def _head(model: Any) -> tuple[Any, Callable[..., Any], str]:
    """The module that computes the box loss, our function for it, and its own loss's name."""
    from .heads import fcos_loss, retinanet_loss  # only now: the three functions need none of `detection`

    if known_name(model, "torchvision", _MODELS) == "FCOS":
        return model.head, fcos_loss, "giou"
    return model.head.regression_head, retinanet_loss, model.head.regression_head._loss_type


def _own_kind(model: Any) -> str:
    if (own := _head(model)[2]) not in _IOU_LOSSES:
        raise ValueError(
            f'this RetinaNet trains its boxes with {own}, which is no IoU loss: choose one, as kind="giou"'
        )
    return own


def _is_collapsed(pred: Tensor, target: Tensor) -> bool:
    """Whether the kernels would widen a side, and so depart from torchvision. A new FCOS predicts sides of 0."""
    sides, target_sides = pred[:, 2:] - pred[:, :2], target[:, 2:] - target[:, :2]
    return bool((torch.minimum(sides, target_sides) < 1e-4 * target_sides.amax(1, keepdim=True)).any())


class _SizeRecorder:
    """Wraps a transform's `batch_images`. It is no forward hook, which torch.jit.script would try to compile."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock
        self.size: tuple[int, ...] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        batch = self.stock(*arguments, **options)
        self.size = tuple(batch.shape[-2:])
        return batch


def _watch(transform: Any) -> None:
    stock = getattr(transform, "batch_images", None)
    if stock is not None and not isinstance(stock, Attachment):
        transform.batch_images = Attachment(_SizeRecorder(stock), stock)


def _watch_new_transform(model: nn.Module, name: str, part: nn.Module) -> None:
    if name == "transform" and isinstance(vars(model).get("compute_loss"), Attachment):
        _watch(part)


# torch reports an assigned submodule only through a hook for all modules.
nn.modules.module.register_module_module_registration_hook(_watch_new_transform)


class _ComputeLoss(Patch):
    """Sits on the model and not on its head, which people replace to change the number of classes."""

    def attach(self) -> None:
        super().attach()
        self.model.__prepare_scriptable__ = Attachment(self._scriptable, partial(cast, object, self.model))

    def watch_input(self) -> None:
        _watch(self.model.transform)

    def check_at_start(self, chosen_kind: str | None) -> None:
        self._fits_head(chosen_kind)

    def _fits_head(self, chosen_kind: str | None) -> bool:
        head, loss, own = _head(self.model)
        twin = copy.copy(head)
        twin._loss_type = own if own in _IOU_LOSSES else "giou"  # an L1 head knows GIoU too
        rows = partial(box_loss, box_format="xyxy", kind=twin._loss_type, reduction="none", backend="reference")
        ours, stock = partial(trial, partial(loss, twin, rows)), partial(trial, twin.compute_loss)
        return self.fits(chosen_kind, (type(head), "compute_loss" in vars(head), own), ours, stock, torch.device("cpu"))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        head, loss, own = _head(self.model)
        if self.is_own and self.term.kind.name != own:
            self.term = BoxTerm.checked(_own_kind(self.model), {})
        if not self._fits_head(self.chosen_kind):
            return self.stock(*arguments, **options)
        # The model's own method matches anchors to objects, and then calls its head's.
        with mock.patch.object(head, "compute_loss", partial(loss, head, self._row_losses)):
            return self.stock(*arguments, **options)

    def _row_losses(self, pred: Tensor, target: Tensor) -> Tensor:
        if self.is_own and target.dtype == torch.float64 != pred.dtype:  # as torchvision's IoU losses do
            raise ValueError(f"the targets' boxes are {target.dtype}, and the model's are {pred.dtype}")
        if self.is_own and _is_collapsed(pred, target):
            return padded_losses(widened(pred), widened(target), self.term.kind.name, DEFAULT_EPS)
        watched: Any = getattr(self.model.transform, "batch_images", None)
        size = cast(_SizeRecorder, watched.ours).size if isinstance(watched, Attachment) else None
        return self.row_losses(pred, target, "xyxy", size)

    def _scriptable(self) -> nn.Module:
        """TorchScript compiles the class's methods, so what it saves is a stock model."""
        if self.model.training and not self.is_own:
            raise RuntimeError(
                f"a scripted model would train with torchvision's loss and not {self.term.kind.name}: "
                "train it unscripted, and call eval() before scripting it for inference"
            )
        return self.model


def patch(model: Model, kind: Any = None, *, backend: str = "auto", **settings: Any) -> Model:
    """Gives this one model the fused loss, and returns it.

    Args:
        model: torchvision's FCOS or RetinaNet.
        kind: the box loss, as in `box_loss`. None keeps the model's own IoU loss and numbers.
        backend: as in `box_loss`.
        settings: the kind's.
    """
    known_name(model, "torchvision", _MODELS)
    term = BoxTerm.checked(_own_kind(model) if kind is None else kind, settings)
    _ComputeLoss.apply(model, "compute_loss", term, backend, is_own=kind is None)
    return model
