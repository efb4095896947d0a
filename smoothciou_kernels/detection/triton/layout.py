"""How the head's tensors map onto programs."""

from torch import Tensor

from ...core.backends.triton.launcher import INTERPRETED
from ..types import Head

# On a GPU each thread has one anchor. The interpreter pays by the program, not by the element.
ANCHOR_BLOCK = 1024 if INTERPRETED else 128
WARPS = 4


def device_index(head: Head) -> int:
    return head.box_logits.get_device()


def anchor_grid(head: Head) -> tuple[int, int, int]:
    images, _, anchors = head.box_logits.shape
    return -(-anchors // ANCHOR_BLOCK), images, 1


def bin_constants(head: Head) -> tuple[int, int]:
    """The number of bins, and the power of two that holds them."""
    return head.bins, 1 << (head.bins - 1).bit_length()


def in_place(logits: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The logits and their image and channel strides, copied only if the anchors are not adjacent."""
    if logits.stride(2) != 1 or logits.is_neg():
        logits = logits.resolve_neg().contiguous()
    return logits, logits.stride()[:2]
