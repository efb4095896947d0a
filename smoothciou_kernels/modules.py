"""Smooth CIoU as a module."""

from torch import Tensor, nn

from .core.arguments import checked_scalar
from .core.options import Options, Scalar
from .functional import box_loss


class SmoothCIoULoss(nn.Module):
    """Smooth CIoU on (centre x, centre y, width, height) boxes, unless `box_format` says otherwise.

    `box_loss` describes the arguments. `lambda_dist` and `eps_shape` may be assigned between steps, a number
    for a number or a tensor for a tensor. An `nn.Parameter` is learned, and another tensor is a buffer.
    """

    lambda_dist: Scalar
    eps_shape: Scalar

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
        Options("smooth_ciou", box_format, diagonal, reduction, backend).checked()
        self.reduction, self.box_format, self.diagonal, self.backend = reduction, box_format, diagonal, backend
        for name, given in (("lambda_dist", lambda_dist), ("eps_shape", eps_shape)):
            value = checked_scalar(name, given)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(
        self,
        pred_boxes: Tensor,
        target_boxes: Tensor,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        avg_factor: Scalar | None = None,
    ) -> Tensor:
        return box_loss(
            pred_boxes,
            target_boxes,
            box_format=self.box_format,
            reduction=self.reduction,
            weight=weight,
            mask=mask,
            avg_factor=avg_factor,
            lambda_dist=self.lambda_dist,
            eps_shape=self.eps_shape,
            diagonal=self.diagonal,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        names = ("lambda_dist", "eps_shape", "reduction", "box_format", "diagonal", "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
