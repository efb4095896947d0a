"""Checks the criterion's arguments, picks its form, and connects it to autograd."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..core import backends
from ..core.arguments import FLOATS, checked_scalar
from ..core.options import Options
from . import pytorch
from .types import Assigner, Assignment, Head, Labels, Terms

_DEFAULT_ASSIGNER, _DEFAULT_TERMS = Assigner(), Terms()


def _uses_triton(backend: str, device: torch.device) -> bool:
    Options("iou", "xyxy", "max", "sum", backend).checked()
    return backends.choose(backend, device).name == "triton"


def describe_backend(backend: str, device: torch.device) -> str:
    detail = backends.choose(backend, device).detail
    return detail if _uses_triton(backend, device) else f"sparse PyTorch, with the box loss in {detail}"


def _form(backend: str, head: Head) -> ModuleType:
    if not _uses_triton(backend, head.box_logits.device):
        return pytorch
    if (
        torch.jit.is_tracing()
        or get_proxy_mode() is not None
        or type(head.box_logits) not in (Tensor, torch.nn.Parameter)
    ):
        raise RuntimeError("the Triton detection criterion takes plain tensors and cannot be traced")
    return importlib.import_module(".triton", __package__)


def _checked_head(head: Head) -> Head:
    boxes, classes = head.box_logits, head.class_logits
    if not head.strides or any(value != int(value) or value < 1 for value in (*head.image_size, *head.strides)):
        raise ValueError(f"image_size {head.image_size} and strides {head.strides} must be positive integers")
    height, width = head.image_size
    head = Head(boxes, classes, (int(height), int(width)), tuple(int(stride) for stride in head.strides))
    anchors = sum(rows * columns for rows, columns in head.level_shapes)
    for name, logits, channels, multiple in (
        ("box_logits", boxes, "4 * bins", 4),
        ("class_logits", classes, "classes", 1),
    ):
        if logits.dtype not in FLOATS:
            raise TypeError(f"{name} must be floating point, not {logits.dtype}")
        if logits.dim() != 3 or logits.shape[2] != anchors or logits.shape[1] % multiple or 0 in logits.shape:
            raise ValueError(
                f"{name} must have shape (images, {channels}, {anchors}) for image_size {head.image_size} and "
                f"strides {head.strides}, not {tuple(logits.shape)}"
            )
    if len(boxes) != len(classes) or boxes.device != classes.device:
        raise ValueError("box_logits and class_logits must hold the same images on one device")
    return head


def _checked_labels(labels: Labels, device: torch.device) -> Labels:
    image, category, box = labels
    if box.dim() != 2 or box.shape[1] != 4 or not image.numel() == category.numel() == len(box):
        shapes = ", ".join(str(tuple(part.shape)) for part in labels)
        raise ValueError(f"labels must have shapes (objects,), (objects,) and (objects, 4), not {shapes}")
    return Labels(
        *(part.detach().to(device, torch.float32).contiguous() for part in (image.flatten(), category.flatten(), box))
    )


def _check_assigner(assigner: Assigner) -> None:
    if not isinstance(assigner.top_k, int) or assigner.top_k < 1:
        raise ValueError(f"top_k must be a positive integer, not {assigner.top_k!r}")
    if not (assigner.alpha >= 0 and assigner.beta > 0):
        raise ValueError(f"alpha must be at least 0 and beta above 0, not {assigner.alpha} and {assigner.beta}")


def _checked_terms(terms: Terms, head: Head) -> Terms:
    Options(terms.kind, "xyxy", terms.diagonal, "sum", "auto").checked()
    logits, weights = head.class_logits, terms.class_weights
    for name in ("lambda_dist", "eps_shape", "class_weights"):
        if getattr(getattr(terms, name), "requires_grad", False):
            raise ValueError(f"detection_loss has no gradient for {name}: detach it, or learn it through box_loss")
    if weights is not None:
        if weights.numel() != logits.shape[1]:
            raise ValueError(f"class_weights must hold {logits.shape[1]} values, not {weights.numel()}")
        weights = weights.to(logits.device, torch.float32).flatten().contiguous()
    box_gain, class_gain, dfl_gain = terms.gains
    return terms._replace(
        lambda_dist=checked_scalar("lambda_dist", terms.lambda_dist, logits),
        eps_shape=checked_scalar("eps_shape", terms.eps_shape, logits),
        gains=(float(box_gain), float(class_gain), float(dfl_gain)),
        class_weights=weights,
    )


class _DetectionLoss(torch.autograd.Function):
    """Beside its inputs it saves only the assignment and the divisor."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, _, head, labels, assigner, terms, backend = arguments
        form = _form(backend, head)
        assignment = form.assign(head, labels, assigner)
        losses, divisor = form.losses(head, labels, assignment, terms, backend)
        # Tensors among the settings are saved too, so that autograd notices if one is changed before backward.
        ctx.save_for_backward(*head[:2], *labels, *assignment, divisor, *(x for x in terms if isinstance(x, Tensor)))
        ctx.settings = form, head[2:], terms, backend
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("detection_loss has no second derivative: leave out create_graph, or use box_loss")
        form, geometry, terms, backend = ctx.settings
        box_logits, class_logits, image, category, box, label, weight, divisor, *_ = ctx.saved_tensors
        head, labels = Head(box_logits, class_logits, *geometry), Labels(image, category, box)
        grads = form.gradients(head, labels, Assignment(label, weight), terms, backend, divisor, upstream)
        return (*grads, None, None, None, None, None)


@torch.compiler.disable
@torch.no_grad()
def assign(head: Head, labels: Labels, assigner: Assigner = _DEFAULT_ASSIGNER, *, backend: str = "auto") -> Assignment:
    """Gives each anchor its object, if any, and a weight."""
    head = _checked_head(head)
    _check_assigner(assigner)
    return _form(backend, head).assign(head, _checked_labels(labels, head.box_logits.device), assigner)


@torch.compiler.disable
def detection_loss(
    head: Head,
    labels: Labels,
    assigner: Assigner = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> Tensor:
    """The box, class and DFL losses as a float32 vector, each divided by max(sum of weights, 1)."""
    head = _checked_head(head)
    _check_assigner(assigner)
    labels, terms = _checked_labels(labels, head.box_logits.device), _checked_terms(terms, head)
    return _DetectionLoss.apply(head.box_logits, head.class_logits, head, labels, assigner, terms, backend)
