"""The losses as functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .core.autograd import loss
from .kinds.pair import Scalar


def box_loss(
    pred: Tensor,
    target: Tensor,
    *,
    box_format: str,
    kind: str | Callable[..., Tensor] = "smooth_ciou",
    reduction: str = "mean",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    avg_factor: Scalar | None = None,
    backend: str = "auto",
    **settings: Any,
) -> Tensor:
    """The loss of each predicted box against its target, in float32 (float64 if either input is).

    Args:
        pred, target: boxes of shape (..., 4), broadcast against each other.
        box_format: "xyxy", "cxcywh" (which Ultralytics calls xywh) or "xywh" (top-left corner and size).
        kind: a name in `kinds.KINDS`, such as "ciou", or your own function of a `kinds.Pair` and its settings.
        reduction: "none", "sum" or "mean". The mean of no rows is 0.
        weight: multiplies each row's loss. A row of weight 0 gives 0 whatever it holds.
        mask: bool. A false row is as if absent, and "mean" does not count it.
        avg_factor: replaces the number of rows in "mean". 0 gives a loss of 0.
        backend: "auto", "triton", "native" or "reference". A named backend runs or raises.
        settings: the kind's own, such as Smooth CIoU's `lambda_dist`. A number may be a 0-d tensor.

    Returns:
        A 0-d tensor, or under reduction="none" one loss for each row, of shape (...).

    >>> import torch
    >>> pred = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    >>> box_loss(pred, torch.tensor([[0.0, 0, 2, 4]]), box_format="xyxy", kind="iou").item()
    0.5
    """
    return loss((kind, box_format, reduction, backend), pred, target, weight, mask, avg_factor, settings, False)


def box_loss_and_grad(
    pred: Tensor,
    target: Tensor,
    *,
    box_format: str,
    kind: str | Callable[..., Tensor] = "smooth_ciou",
    reduction: str = "mean",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    avg_factor: Scalar | None = None,
    backend: str = "auto",
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `box_loss`, and computes loss and gradient in one pass, outside autograd.

    Returns:
        The loss, and the gradient of its sum for `pred`, in the shape of `pred`.
    """
    choices = kind, box_format, reduction, backend
    value, grad = loss(choices, pred, target, weight, mask, avg_factor, settings, True)
    if grad.shape != pred.shape or grad.dtype != pred.dtype:  # pred was broadcast, or holds integers
        grad = grad.sum_to_size(pred.shape)
        grad = grad.to(pred.dtype) if pred.is_floating_point() else grad
    return value, grad
