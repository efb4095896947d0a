"""How the head's tensors map onto programs, under the names that all the kernels' parameters share."""

from typing import Any

from torch import Tensor

from ...core.backends import gpu
from ...core.backends.triton.launcher import INTERPRETED, Launcher
from ..types import Assignment, Head, Labels

# On a GPU each thread has one anchor. The interpreter pays by the program, not by the element.
ANCHOR_BLOCK = 1024 if INTERPRETED else 128
SUMMED_AT_ONCE = 512  # blocks, by the one program that adds up their sums


def _in_place(logits: Tensor) -> Tensor:
    """Copied only if the anchors are not adjacent."""
    return logits if logits.stride(2) == 1 and not logits.is_neg() else logits.resolve_neg().contiguous()


def layout_of(head: Head, labels: Labels, assignment: Assignment) -> dict[str, Any]:
    box_logits, class_logits = _in_place(head.box_logits), _in_place(head.class_logits)
    images, classes, anchors = class_logits.shape
    return {
        "box_logits": box_logits,
        "class_logits": class_logits,
        "label_images": labels.image,
        "categories": labels.category,
        "boxes": labels.box,
        "anchor_labels": assignment.label,
        "weights": assignment.weight,
        "box_image_stride": box_logits.stride(0),
        "box_channel_stride": box_logits.stride(1),
        "class_image_stride": class_logits.stride(0),
        "class_channel_stride": class_logits.stride(1),
        "images": images,
        "classes": classes,
        "anchors": anchors,
        "height": head.image_size[0],
        "width": head.image_size[1],
        "blocks": -(-anchors // ANCHOR_BLOCK) * images,
        "STRIDES": head.strides,
        "BINS": head.bins,
        "PADDED": 1 << (head.bins - 1).bit_length(),
        "BLOCK": ANCHOR_BLOCK,
        "SUMMED": SUMMED_AT_ONCE,
    }


def launch(
    kernel: Launcher, arguments: dict[str, Any], grid: tuple[int, int, int] | None = None, warps: int = 4
) -> None:
    """By default with a program for each block of an image's anchors. The kernel takes the arguments that it names."""
    grid = grid or (arguments["blocks"] // arguments["images"], arguments["images"], 1)
    own = {name: arguments[name] for name in kernel.names}
    kernel(gpu.index_of(arguments["weights"].device) or 0, grid, warps, own)
