"""Connects the terms' kernels to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....core.backends.layout import readable
from ..arguments import refuse_second_derivative
from ..triton.kinds import device_function, kernel_numbers
from ..triton.layout import allocator, launch, layout_of
from ..triton.means import applier
from ..types import Assignment, Head, Labels, is_probiou
from . import CheckedTerms, reference, running_mean
from .losses import terms_kernel, total_kernel

_FORWARD = {"upstream_stride": 0, **dict.fromkeys(("upstream", "divisor", "grad_boxes", "grad_classes", "grad_angles"))}


class _Losses(torch.autograd.Function):
    """Beside its inputs it saves only the assignment and the divisor."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        box_logits, class_logits, angles, geometry, labels, assignment, layout, terms = inputs
        empty = allocator(labels.box)
        count, columns = (3, 4) if angles is None else (4, 8)
        values, divisor = empty((count,), (1,), torch.float32), empty((), (), torch.float32)
        arguments = {
            **layout,
            **terms,
            **_FORWARD,
            "partials": empty((layout["blocks"], columns), (columns, 1), torch.float32),
        }
        launch(terms_kernel, arguments)
        arguments["losses"], arguments["divisor"] = values, divisor
        launch(total_kernel, arguments, 1, warps=8)
        # Tensors among the settings are saved too, so that autograd notices if one is changed before backward.
        read = (*terms["settings"], *terms["other_settings"], terms["class_weights"], terms["contrast"])
        tensors = [value for value in read if isinstance(value, Tensor)]
        ctx.save_for_backward(box_logits, class_logits, angles, *labels, *assignment, divisor, *tensors)
        ctx.geometry, ctx.terms = geometry, terms
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        box_logits, class_logits, angles, image, category, box, label, weight, divisor, *_ = ctx.saved_tensors
        image_size, strides = ctx.geometry
        head = Head(box_logits, class_logits, image_size, strides, angles)
        layout = layout_of(head, Labels(image, category, box), Assignment(label, weight))
        empty, upstream = allocator(box), readable(upstream, any_strides=True)
        grads = {
            "grad_boxes": _empty_gradient(box_logits, empty),
            "grad_classes": _empty_gradient(class_logits, empty),
            "grad_angles": None if angles is None else _empty_gradient(angles, empty),
        }
        backward = {"upstream": upstream, "upstream_stride": upstream.stride(0), "divisor": divisor, "partials": None}
        launch(terms_kernel, {**layout, **ctx.terms, **backward, **grads})
        return *grads.values(), None, None, None, None, None


def _empty_gradient(logits: Tensor, empty: Callable[..., Tensor]) -> Tensor:
    images, channels, anchors = logits.shape
    return empty((images, channels, anchors), (channels * anchors, anchors, 1), logits.dtype)


_apply = applier(_Losses)


def losses(head: Head, labels: Labels, assignment: Assignment, terms: CheckedTerms, backend: str) -> Tensor:
    rule, class_loss, like = terms.box, terms.class_loss, labels.box
    is_oriented = head.angles is not None
    functions = [device_function(term, like, backend, is_oriented) for term in rule.terms]
    if any(function is None for function in functions):
        return reference.losses(head, labels, assignment, terms, backend)
    layout, boxes = layout_of(head, labels, assignment), rule.terms
    if rule.moving is not None:
        mean = running_mean.move(rule.moving.running_mean, rule, layout)
        boxes = [term.with_mean(mean) for term in boxes]
    numbers = [kernel_numbers(term, like) for term in boxes]
    arguments = {
        "class_weights": terms.class_weights,
        "contrast": rule.contrast,
        "contrast_below": rule.contrast_below,
        "settings": numbers[0],
        "other_settings": numbers[-1],
        "gamma": class_loss.gamma,
        "background_factor": class_loss.background_factor,
        "object_factor": class_loss.object_factor,
        **dict(zip(("box_gain", "class_gain", "dfl_gain", "angle_gain"), (*terms.gains, 0.0), strict=False)),
        "side_floor": rule.side_floor,
        "FLOORS": is_oriented and is_probiou(boxes[0]),
        "OTHER_FLOORS": is_oriented and is_probiou(boxes[-1]),
        "DFL_TURNS": terms.dfl_turns,
        "FORMULA": functions[0],
        "OTHER_FORMULA": functions[-1],
        "CLASS_LOSS": class_loss.name,
    }
    return _apply(head.box_logits, head.class_logits, head.angles, head[2:4], labels, assignment, layout, arguments)
