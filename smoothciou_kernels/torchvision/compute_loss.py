"""Stands in for the `compute_loss` method of one FCOS or RetinaNet."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._adapters.attach import Attachment, Patch, replaced
from ..core.box_term import BoxTerm
from ..functional import box_loss
from . import fcos_matcher
from .epsilon import losses_with_epsilon
from .functions import DEFAULT_EPS
from .heads import Context, fcos_loss, retinanet_box_loss, retinanet_class_loss
from .sample import trial
from .source import scan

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


def _call_method(owner: Any, name: str, *arguments: Any, **options: Any) -> Any:
    return getattr(type(owner), name)(owner, *arguments, **options)


def _as_its_class_has_it(owner: Any, name: str) -> Callable[..., Any]:
    """The method that our attachment will hide. A later edit of the class still reaches it."""
    return vars(owner).get(name) or partial(_call_method, owner, name)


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

    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        super().__init__(model, _as_its_class_has_it(model, "compute_loss"))
        self.attachment.stock, self.has_users_method = stock, "compute_loss" in vars(model)

    def attach(self) -> None:
        super().attach()
        self.model.__prepare_scriptable__ = Attachment(self._scriptable, partial(cast, object, self.model))

    def watch_input(self) -> None:
        stock = getattr(self.model.transform, "batch_images", None)
        if stock is not None and not isinstance(stock, Attachment):
            recorder = _SizeRecorder(_as_its_class_has_it(self.model.transform, "batch_images"))
            self.model.transform.batch_images = Attachment(recorder, stock)

    def verify_loss(self, chosen: str | None) -> bool:
        head, loss, own = box_head(self.model)
        twin = copy.copy(head)
        twin._loss_type = own if own in _IOU_LOSSES else "giou"  # a head that trains with L1 also supports GIoU
        rows = partial(box_loss, box_format="xyxy", kind=twin._loss_type, reduction="none", backend="reference")
        ours, stock = partial(loss, Context(twin, rows, "reference")), twin.compute_loss
        trials = partial(trial, ours), partial(trial, stock)
        return self.verify(chosen, (id(head), own), *trials, edits=self._edits_in(head))

    def _edits_in(self, owner: Any) -> list[str]:
        return self.edits(id(owner), partial(scan, (owner, "compute_loss")))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        head, loss, own = box_head(self.model)
        if not self.chosen and self.term.kind.name != own:
            self.term = BoxTerm.checked(own_kind(self.model), {})
        if not self.verify_loss(self.chosen):  # the head may have been replaced
            return self.stock(*arguments, **options)
        context, self.was_called = Context(head, self._box_losses, self.backend), False
        with ExitStack() as stack:  # only for this call, since a head may also belong to a model that is not patched
            run = partial(fcos_matcher.compute_loss, self.model) if self._has_fcos_matcher() else self.stock
            stack.enter_context(replaced(vars(head), compute_loss=partial(loss, context)))
            # RetinaNet has a head for classes. People often give it another loss, which it then keeps.
            if head is not self.model.head and (head := getattr(self.model.head, "classification_head", None)):
                context = context._replace(head=head)
                ours = partial(retinanet_class_loss, context._replace(backend="reference"))
                trials = (partial(trial, each, takes_anchors=False) for each in (ours, head.compute_loss))
                if not (self._edits_in(head) or self.mismatch((id(head),), *trials)):
                    stack.enter_context(replaced(vars(head), compute_loss=partial(retinanet_class_loss, context)))
            losses = run(*arguments, **options)
        if self.chosen and not self.was_called:
            raise RuntimeError(f"the model does not call its head's compute_loss, so it cannot use {self.chosen}")
        return losses

    def _has_fcos_matcher(self) -> bool:
        """Whether the model matches anchors with torchvision's own FCOS code, and that gives our matches."""
        owner = next(cls for cls in type(self.model).__mro__ if "compute_loss" in vars(cls))
        return owner.__name__ == "FCOS" and not (self.has_users_method or self._edits_in(owner)) and self._matches_agree

    @cached_property
    def _matches_agree(self) -> bool:
        sample = fcos_matcher.sample_arguments()
        with replaced(vars(self.model.head), compute_loss=lambda *given: given[-1][0]):  # the first image's matches
            return torch.equal(fcos_matcher.compute_loss(self.model, *sample), self.stock(*sample))

    def _box_losses(self, pred: Tensor, target: Tensor) -> Tensor:
        self.was_called = True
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
