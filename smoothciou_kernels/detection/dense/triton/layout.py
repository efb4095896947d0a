"""How the head's tensors map onto programs, under the names that all the kernels' parameters share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....core import compat
from ....core.backends import gpu
from ....core.backends.layout import readable
from ....core.backends.triton.launcher import INTERPRETED, Launcher
from ..types import Assignment, Head, Labels

# On a GPU each thread has one anchor. The interpreter pays by the program, not by the element.
ANCHOR_BLOCK = 1024 if INTERPRETED else 128
SUMMED_AT_ONCE = 512  # blocks, by the one program that adds up their sums
_empty_on_current_gpu = compat.empty_on("cuda")


def _in_place(logits: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The logits and their strides. They are copied only if the anchors are not adjacent."""
    logits = readable(logits, any_strides=logits.stride(2) == 1)
    return logits, logits.stride()


def layout_of(head: Head, labels: Labels, assignment: Assignment) -> dict[str, Any]:
    (box_logits, box_strides), (class_logits, class_strides) = _in_place(head.box_logits), _in_place(head.class_logits)
    (images, classes, anchors), bins = class_logits.shape, head.bins
    return {
        "gpu": gpu.index_of(class_logits.device) or 0,
        "box_logits": box_logits,
        "class_logits": class_logits,
        "angles": readable(head.angles),
        "label_images": labels.image,
        "categories": labels.category,
        "boxes": labels.box,
        "anchor_labels": assignment.label,
        "weights": assignment.weight,
        "box_image_stride": box_strides[0],
        "box_channel_stride": box_strides[1],
        "class_image_stride": class_strides[0],
        "class_channel_stride": class_strides[1],
        "images": images,
        "classes": classes,
        "anchors": anchors,
        "height": head.image_size[0],
        "width": head.image_size[1],
        "blocks": -(-anchors // ANCHOR_BLOCK) * images,
        "STRIDES": head.strides,
        "ORIENTED": head.angles is not None,
        "BINS": bins,
        "PADDED": 1 << (bins - 1).bit_length(),
        "BLOCK": ANCHOR_BLOCK,
        "SUMMED": SUMMED_AT_ONCE,
    }


def allocator(like: Tensor) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Makes empty tensors of a shape, strides and dtype, on the device of `like`."""
    if like.is_cuda and like.get_device() == compat.current_device():
        return _empty_on_current_gpu
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def launch(kernel: Launcher, arguments: dict[str, Any], blocks: int | None = None, warps: int = 4) -> None:
    """By default with a program for each block of an image's anchors."""
    kernel(arguments["gpu"], blocks or arguments["blocks"], warps, arguments)
