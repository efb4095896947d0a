"""The losses as modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._checks import check_choice
from .core.autograd import loss
from .core.box_term import BoxTerm
from .core.kind_check import fault_of
from .core.options import REDUCTIONS, Options
from .kinds.definition import BUILT_IN_SETTINGS, Formula, Kind, check_ranges, checked_scalar
from .kinds.pair import AT_LEAST_0, Scalar
from .kinds.registry import resolve

LARGEST_FRACTION = 2  # boxes with a larger number are not fractions of the image


def _unnumbered(name: str) -> str:
    stem, _, number = name.rpartition("_")
    return stem if number.isdecimal() else name


def _keep(module: nn.Module, settings: dict[str, Any]) -> None:
    """An `nn.Parameter` is learned, and another tensor is a buffer."""
    for name, value in settings.items():
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            module.register_buffer(name, value)
        else:
            setattr(module, name, value)


class SmoothCIoULoss(nn.Module):
    """Smooth CIoU as a module. Boxes are (centre x, centre y, width, height), unless `box_format` says otherwise.

    `box_loss` describes the arguments and the result. You may assign `lambda_dist` and `eps_shape` between steps: a
    number if it was a number, and a tensor if it was a tensor. An `nn.Parameter` is learned. Other tensors are buffers.

    >>> boxes = torch.tensor([[5.0, 5, 2, 4]])
    >>> SmoothCIoULoss(lambda_dist=2.0)(boxes, boxes).item()
    0.0
    """

    lambda_dist: Scalar
    eps_shape: Scalar
    diagonal: str

    def __init__(
        self,
        lambda_dist: Scalar = 3.0,
        eps_shape: Scalar = 0.1,
        reduction: str = "mean",
        *,
        box_format: str = "cxcywh",
        diagonal: str = "max",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        kind = resolve("smooth_ciou")
        settings = kind.checked({"lambda_dist": lambda_dist, "eps_shape": eps_shape, "diagonal": diagonal})
        Options(Formula(kind, ()), box_format, reduction, backend).checked()
        self.reduction, self.box_format, self.backend = reduction, box_format, backend
        _keep(self, settings)

    def forward(
        self,
        pred_boxes: Tensor,
        target_boxes: Tensor,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        avg_factor: Scalar | None = None,
    ) -> Tensor:
        choices = "smooth_ciou", self.box_format, self.reduction, self.backend
        settings = {"lambda_dist": self.lambda_dist, "eps_shape": self.eps_shape, "diagonal": self.diagonal}
        return loss(choices, pred_boxes, target_boxes, weight, mask, avg_factor, settings, False)

    def extra_repr(self) -> str:
        names = ("lambda_dist", "eps_shape", "reduction", "box_format", "diagonal", "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class BoxLoss(nn.Module):
    """Any kind as a module, called as MMDetection calls a box loss.

    `box_loss` describes the arguments and the result, which is then multiplied by `loss_weight`. The kind's settings
    are attributes, which you may assign between steps. `running_mean` is a buffer: it starts at 1 unless you give it,
    and each training call updates it first.

    >>> loss = BoxLoss("iou", box_format="xyxy", loss_weight=2.0)
    >>> loss(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4]])).item()
    1.0
    """

    running_mean: Tensor
    _faults: tuple[str | None, ...] = ()  # of a function that is a loss in one unit only: in fractions, and in pixels

    def __init__(
        self,
        kind: str | Callable[..., Tensor] = "smooth_ciou",
        *,
        box_format: str,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        backend: str = "auto",
        **settings: Any,
    ) -> None:
        super().__init__()
        found = resolve(kind)
        Options(Formula(found, ()), box_format, reduction, backend).checked()
        self.loss_weight = checked_scalar("loss_weight", loss_weight)
        check_ranges({"loss_weight": AT_LEAST_0}, {"loss_weight": self.loss_weight})
        self.kind = found.name if found.built_in else kind
        self.box_format, self.reduction, self.backend = box_format, reduction, backend
        self.setting_names = tuple(found.defaults)
        if taken := [name for name in self.setting_names if hasattr(self, name)]:
            raise ValueError(f"kind {found.name} has a setting {taken[0]}, which a BoxLoss uses itself: rename it")
        _keep(self, found.checked(BoxTerm.checked(found, settings).with_own_mean().settings))
        self._check(found)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.setting_names}

    def _check(self, kind: Kind) -> None:
        """A function may be a loss in pixels only, or in fractions only. Then the first boxes show which is used."""
        faults = tuple(fault_of(BoxTerm(kind, self._settings()), in_pixels=in_pixels) for in_pixels in (False, True))
        if all(faults):
            raise ValueError(faults[1])
        self._faults = faults if any(faults) else ()

    def _check_unit(self, target: Tensor, mask: Tensor | None) -> None:
        sizes = target[..., :4].detach().abs().nan_to_num(0, 0).amax(-1)  # without an angle
        sizes = sizes if mask is None else sizes * mask
        if sizes.any():
            if fault := self._faults[bool(sizes[sizes > 0].median() > LARGEST_FRACTION)]:
                raise ValueError(fault)
            self._faults = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "kind" and "setting_names" in vars(self):
            if tuple((found := resolve(value)).defaults) != self.setting_names:
                raise ValueError(f"kind {found.name} has other settings than this BoxLoss holds: make a new one")
            self._check(found)
        names = [name]
        held = vars(self).get("setting_names", names)
        if name not in held and _unnumbered(name) in (*BUILT_IN_SETTINGS, *map(_unnumbered, held)):
            found = resolve(self.kind)
            found.checked({name: value}, found.filled)  # which refuses it, unless it stands for several settings
            names = list(found.shared[name])
        for each in names:
            super().__setattr__(each, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *more: Any, **named: Any) -> Any:
        """In half precision a step of the running mean would round to nothing, so `half()` only moves it."""
        mean = getattr(self, "running_mean", None)
        super()._apply(fn, *more, **named)
        if mean is not None and self.running_mean.element_size() < 4:
            self.running_mean = mean.to(self.running_mean.device)
        return self

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Scalar | None = None,
        reduction_override: str | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """A weight may also have the boxes' shape, and its rows are then averaged. "none" ignores `avg_factor`."""
        reduction = self.reduction
        if reduction_override is not None:
            check_choice("reduction_override", reduction := reduction_override, REDUCTIONS)
        if isinstance(weight, Tensor) and weight.dim() > 0 and weight.shape == pred.shape:
            weight = (weight if weight.is_floating_point() else weight.float()).mean(-1)
        term = BoxTerm(resolve(self.kind), self._settings())
        if term.kind.has_mean:
            term = self._for_batch(term, pred, target, weight, mask)
        avg_factor = None if reduction == "none" else avg_factor
        value = term(pred, target, self.box_format, reduction, self.backend, weight, mask, avg_factor)
        if self._faults and not torch.compiler.is_compiling():
            self._check_unit(target, mask)
        return value if type(self.loss_weight) is float and self.loss_weight == 1 else self.loss_weight * value

    def _for_batch(self, term: BoxTerm, pred: Tensor, target: Tensor, weight: Any, mask: Tensor | None) -> BoxTerm:
        moves = self.training and torch.is_grad_enabled()
        if moves and weight is not None:
            weighted = (weight.squeeze(-1) if weight.dim() == pred.dim() else weight) != 0
            mask = weighted if mask is None else mask & weighted
        batch_term = term.for_batch(pred, target, self.box_format, self.backend, mask=mask, moves=moves)
        if term.running_mean is not self.running_mean:  # it has followed the boxes to their device
            self.running_mean = term.running_mean
        return batch_term

    def extra_repr(self) -> str:
        names = ("kind", "box_format", "reduction", "loss_weight", "backend", *self.setting_names)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
