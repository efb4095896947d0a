"""The losses as functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .core.autograd import loss
from .core.box_term import BoxTerm
from .kinds.pair import Scalar
from .kinds.registry import resolve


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
        pred, target: boxes of shape (..., 4), or (..., 5) if they are oriented, broadcast against each other.
        box_format: "xyxy", "cxcywh" (which Ultralytics calls xywh) or "xywh" (top-left corner and size). For
            oriented boxes, a centre, two sides and an angle: "cxcywh_rad" (radians clockwise, which Ultralytics calls
            xywhr) or "cxcywhr" (degrees anticlockwise, as in torchvision).
        kind: a name in `kinds.KINDS`, such as "ciou"; a composed name, such as "wise_inner_mpdiou" or
            "0.7*ciou+0.3*nwd"; or your own function of a `kinds.Pair` and its settings.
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
        grad = grad.sum_to_size(pred.shape).to(pred.dtype if pred.is_floating_point() else value.dtype)
    return value, grad


def box_overlap(
    boxes1: Tensor,
    boxes2: Tensor,
    *,
    box_format: str,
    kind: str | Callable[..., Tensor] = "iou",
    backend: str = "auto",
    **settings: Any,
) -> Tensor:
    """How well each of N boxes fits each of M: 1 minus the kind's loss, so the IoU by default. It has no gradient.

    Args:
        boxes1, boxes2: of shapes (..., N, 4) and (..., M, 4), with 5 for 4 if they are oriented. A box without area,
            such as padding, has IoU 0.
        box_format, kind, backend, settings: as in `box_loss`. The kind must have a score.

    Returns:
        The scores, of shape (..., N, M), in float32 (float64 if either input is).

    >>> import torch
    >>> box_overlap(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4], [0, 0, 0, 0]]), box_format="xyxy")
    tensor([[0.5000, 0.0000]])
    """
    for name, boxes in (("boxes1", boxes1), ("boxes2", boxes2)):
        if not isinstance(boxes, Tensor) or boxes.dim() < 2:
            found = tuple(boxes.shape) if isinstance(boxes, Tensor) else type(boxes).__name__
            raise ValueError(f"{name} must be a tensor with a row for each box, not {found}")
    return BoxTerm(resolve(kind), settings).overlap(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3), box_format, backend)
