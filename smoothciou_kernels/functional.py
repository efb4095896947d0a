"""The losses as functions."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .core import autograd, packed
from .core.arguments import settle
from .core.options import Scalar, checked_options


def box_loss(
    pred: Tensor,
    target: Tensor,
    *,
    box_format: str,
    kind: str = "smooth_ciou",
    reduction: str = "mean",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    avg_factor: Scalar | None = None,
    lambda_dist: Scalar = 3.0,
    eps_shape: Scalar = 0.1,
    diagonal: str = "max",
    backend: str = "auto",
) -> Tensor:
    """The loss of each predicted box against its target, in float32 (float64 if either input is).

    Args:
        pred, target: boxes of shape (..., 4), broadcast against each other.
        box_format: "xyxy", "cxcywh" (which Ultralytics calls xywh) or "xywh" (top-left corner and size).
        kind: "smooth_ciou", "iou", "giou", "diou" or "ciou".
        reduction: "none", "sum" or "mean". The mean of no rows is 0.
        weight: multiplies each row's loss. A row of weight 0 gives 0 whatever it holds.
        mask: bool. A false row is as if absent, and "mean" does not count it.
        avg_factor: replaces the number of rows in "mean". 0 gives a loss of 0.
        lambda_dist: Smooth CIoU's steepness in the distance between centres.
        eps_shape: Smooth CIoU's shape term levels off at 1 / eps_shape.
        diagonal: what Smooth CIoU divides that distance by: "max" or "enclosing".
        backend: "auto", "triton", "native" or "reference". A named backend runs or raises.
    """
    options = checked_options(kind, box_format, diagonal, reduction, backend)
    if weight is None and mask is None and avg_factor is None and not is_dynamo_compiling():
        loss = packed.loss(options, pred, target, lambda_dist, eps_shape)
        if loss is not None:
            return loss
    return autograd.loss(options, settle(options, pred, target, weight, mask, lambda_dist, eps_shape, avg_factor))


def box_loss_and_grad(
    pred: Tensor,
    target: Tensor,
    *,
    box_format: str,
    kind: str = "smooth_ciou",
    reduction: str = "mean",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    avg_factor: Scalar | None = None,
    lambda_dist: Scalar = 3.0,
    eps_shape: Scalar = 0.1,
    diagonal: str = "max",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`box_loss` and the gradient of its sum for `pred`, from one pass and outside autograd."""
    options = checked_options(kind, box_format, diagonal, reduction, backend)
    inputs = settle(options, pred, target, weight, mask, lambda_dist, eps_shape, avg_factor)
    loss, grad = autograd.loss_and_grad(options, inputs)
    if inputs.pred is not pred:
        grad = grad.sum_to_size(pred.shape)
        grad = grad.to(pred.dtype) if pred.is_floating_point() else grad
    return loss, grad
