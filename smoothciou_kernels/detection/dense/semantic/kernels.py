"""YOLO26's semantic term in two launches, and its gradient in one. No one-hot tensor is built."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ....core.backends import gpu
from ....core.backends.triton.launcher import kernel
from ..triton.geometry import load_floats
from ..triton.layout import allocator, launch
from ..triton.means import applier, backward_arguments, cross_entropy, means_of, save

PIXEL_BLOCK = tl.constexpr(512)


@kernel()
def semantic_kernel(
    logits: tl.tensor,
    true_classes: tl.tensor,
    dice_parts: tl.tensor,
    partials: tl.tensor,
    upstream: tl.tensor,
    factors: tl.tensor,
    grad_logits: tl.tensor,
    classes: tl.int32,
    pixels: tl.int32,
) -> None:
    """One program for each image and class. Forward leaves the Dice score's two parts for backward."""
    plane = tl.program_id(0).to(tl.int64)
    losses = tl.zeros((PIXEL_BLOCK,), tl.float32)
    both, total, first = losses, losses, 0
    while first < pixels:
        pixel = first + tl.arange(0, PIXEL_BLOCK)
        inside = pixel < pixels
        logit = load_floats(logits + plane * pixels + pixel, inside)
        category = load_floats(true_classes + plane // classes * pixels + pixel, inside)
        wanted, found = (category == plane % classes).to(tl.float32), tl.sigmoid(logit)
        if upstream is None:
            losses += tl.where(inside, cross_entropy(logit, wanted), 0.0)
            both += tl.where(inside, found * wanted, 0.0)
            total += tl.where(inside, found + wanted, 0.0)
        else:
            score, divisor = tl.load(dice_parts + 2 * plane), tl.load(dice_parts + 2 * plane + 1)
            gradient = (found - wanted) / pixels + (score - 2 * wanted) / divisor * found * (1 - found)
            tl.store(grad_logits + plane * pixels + pixel, gradient * (tl.load(upstream) * tl.load(factors)), inside)
        first += PIXEL_BLOCK
    if upstream is None:
        divisor = tl.sum(total) + 1
        score = (2 * tl.sum(both) + 1) / divisor
        tl.store(dice_parts + 2 * plane, score)
        tl.store(dice_parts + 2 * plane + 1, divisor)
        tl.store(partials + 2 * plane, tl.sum(losses) / pixels + (1 - score))
        tl.store(partials + 2 * plane + 1, 1.0)


class _SemanticLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, true_classes: Tensor, gain: float) -> Tensor:
        images, classes, rows, columns = logits.shape
        dice_parts = allocator(logits)((images * classes, 2), (2, 1), torch.float32)
        tensors = {"logits": logits, "true_classes": true_classes, "dice_parts": dice_parts}
        numbers = {
            "gpu": gpu.index_of(logits.device) or 0,
            "programs": images * classes,
            "terms": 1,
            "classes": classes,
            "pixels": rows * columns,
            "grad_logits": None,
        }
        loss = means_of(semantic_kernel, tensors, numbers, logits, gain / 2)
        save(ctx, tensors, numbers)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments = backward_arguments(ctx, upstream)
        arguments["grad_logits"] = torch.empty_like(arguments["logits"])
        launch(semantic_kernel, arguments, arguments["programs"])
        return arguments["grad_logits"], None, None


semantic_loss = applier(_SemanticLoss)
