"""Stands in for the `compute_loss` method of one FCOS or RetinaNet."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._adapters.attach import Attachment, Patch
from ..core.box_term import BoxTerm
from ..functional import box_loss
from . import fcos_matcher
from .epsilon import losses_with_epsilon
from .functions import DEFAULT_EPS
from .heads import Context, fcos_loss, retinanet_box_loss, retinanet_class_loss
from .sample import trial

_IOU_LOSSES = ("giou", "diou", "ciou")


def box_head(model: Any) -> tuple[Any, Callable[..., Any], str]:
    """The module that computes the box loss, our replacement for its `compute_loss`, and the name of its box loss."""
    bases = [base.__name__ for base in type(model).__mro__ if base.__module__.startswith("torchvision.")]
    if "FCOS" in bases:
        return model.head, fcos_loss, "giou"
    if "RetinaNet" in bases:
        return model.head.regression_head, retinanet_box_loss, model.head.regression_head._loss_type
    raise TypeError(
        f"cannot patch {type(model).__name__}. The supported torchvision models are FCOS and RetinaNet. "
        "If your model wraps one, patch the inner model."
    )


@contextmanager
def _replaced(head: Any, compute_loss: Callable[..., Any]) -> Iterator[None]:
    """Only for one call, since a head may also belong to a model that is not patched."""
    users_method, head.compute_loss = vars(head).get("compute_loss"), compute_loss
    try:
        yield
    finally:
        del head.compute_loss
        if users_method is not None:
            head.compute_loss = users_method


def _version(head: Any) -> tuple[Any, ...]:
    """Changes if the user replaces the head's loss, or the focal loss in torchvision's module."""
    focal_loss = getattr(head.compute_loss, "__globals__", {}).get("sigmoid_focal_loss")
    return type(head), "compute_loss" in vars(head), focal_loss


def own_kind(model: Any) -> str:
    if (own := box_head(model)[2]) not in _IOU_LOSSES:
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


class ComputeLoss(Patch):
    """Attached to the model and not to its head, since people replace the head to change the number of classes."""

    def attach(self) -> None:
        super().attach()
        self.model.__prepare_scriptable__ = Attachment(self._scriptable, partial(cast, object, self.model))

    def watch_input(self) -> None:
        stock = getattr(self.model.transform, "batch_images", None)
        if stock is not None and not isinstance(stock, Attachment):
            self.model.transform.batch_images = Attachment(_SizeRecorder(stock), stock)

    def verify_loss(self, chosen: str | None) -> bool:
        head, loss, own = box_head(self.model)
        twin = copy.copy(head)
        twin._loss_type = own if own in _IOU_LOSSES else "giou"  # a head that trains with L1 also supports GIoU
        rows = partial(box_loss, box_format="xyxy", kind=twin._loss_type, reduction="none", backend="reference")
        ours, stock = partial(loss, Context(twin, rows, "reference")), twin.compute_loss
        return self.verify(chosen, (*_version(head), own), partial(trial, ours), partial(trial, stock))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        head, loss, own = box_head(self.model)
        if not self.chosen and self.term.kind.name != own:
            self.term = BoxTerm.checked(own_kind(self.model), {})
        if not self.verify_loss(self.chosen):  # the head may have been replaced
            return self.stock(*arguments, **options)
        match_and_call_heads = partial(fcos_matcher.compute_loss, self.model) if self._has_fcos_matcher else self.stock
        with ExitStack() as replaced:
            replaced.enter_context(_replaced(head, partial(loss, Context(head, self._box_losses, self.backend))))
            # RetinaNet has a head for classes. People often give it another loss, which it then keeps.
            if head is not self.model.head and (head := getattr(self.model.head, "classification_head", None)):
                context = Context(head, self._box_losses, self.backend)
                ours = partial(retinanet_class_loss, context._replace(backend="reference"))
                trials = (partial(trial, each, takes_anchors=False) for each in (ours, head.compute_loss))
                if self.mismatch(_version(head), *trials) is None:
                    replaced.enter_context(_replaced(head, partial(retinanet_class_loss, context)))
            return match_and_call_heads(*arguments, **options)

    @cached_property
    def _has_fcos_matcher(self) -> bool:
        """Whether the model matches anchors with torchvision's own FCOS code, and that gives our matches."""
        if getattr(self.stock, "__globals__", {}).get("__name__") != "torchvision.models.detection.fcos":
            return False
        sample = fcos_matcher.sample_arguments()
        with _replaced(self.model.head, lambda *arguments: arguments[-1][0]):  # returns the first image's matches
            return torch.equal(fcos_matcher.compute_loss(self.model, *sample), self.stock(*sample))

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
