"""Soft-NMS as one Triton kernel, with one program for each image. It follows `_greedy` in nms.py step by step."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import readable
from .launcher import kernel

BLOCK, WARPS = 1024, 16
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def number(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return bits.to(tl.float64, bitcast=True).to(REAL)


@triton.jit
def divide(above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """Rounded as in PyTorch, so that an IoU that equals the threshold is not above it."""
    return tl.div_rn(above, below) if above.dtype == tl.float32 else above / below


@triton.jit
def corners(boxes: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tuple:
    at = boxes + 4 * place.to(tl.int64)
    return tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0), tl.load(at + 2, mask, 0.0), tl.load(at + 3, mask, 0.0)


@kernel(fuse_multiply_add=False, registers=128)
def soft_nms_kernel(
    boxes: tl.tensor,
    scores: tl.tensor,
    classes: tl.tensor,
    kept: tl.tensor,
    kept_scores: tl.tensor,
    count: tl.int32,
    most: tl.int32,
    sigma_bits: tl.int64,
    iou_threshold_bits: tl.int64,
    score_threshold_bits: tl.int64,
    GAUSSIAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrites `scores`, in which a box that is out of the running has minus infinity."""
    REAL: tl.constexpr = scores.dtype.element_ty
    sigma, iou_threshold = number(sigma_bits, REAL), number(iou_threshold_bits, REAL)
    score_threshold, image, lanes = (
        number(score_threshold_bits, REAL),
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK),
    )
    boxes, scores = boxes + 4 * image * count, scores + image * count
    kept, kept_scores = kept + image * most, kept_scores + image * most

    # Drop what is unusable, pad the results, and find where the image's padding begins.
    first, ends = 0, tl.zeros_like(lanes)
    while first < count:
        place = first + lanes
        usable = tl.load(scores + place, place < count, -INFINITY) > score_threshold
        box = corners(boxes, place, usable)
        for side in tl.static_range(4):
            usable &= tl.abs(box[side]) < INFINITY
        tl.store(scores + place, -INFINITY, (place < count) & ~usable)
        tl.store(kept + place, -1, place < most)
        tl.store(kept_scores + place, 0.0, place < most)
        ends = tl.where(usable, place + 1, ends)
        first += BLOCK

    # Each step lowers the scores by the box that the step before has kept, and finds the best in the same pass.
    step, last, end = 0, -1, tl.max(ends)
    while step < most:
        tl.debug_barrier()  # a thread may read a score that another has written
        x1, y1, x2, y2 = corners(boxes, last, last >= 0)  # at first an empty box, which meets no other
        if classes is not None:
            category = tl.load(classes + image * count + tl.maximum(last, 0))
        first, best_scores, best_places = 0, tl.full((BLOCK,), -INFINITY, REAL), lanes
        while first < end:
            place = first + lanes
            score = tl.load(scores + place, place < end, -INFINITY)
            rival = score > score_threshold
            if classes is not None:
                rival &= tl.load(classes + image * count + place, place < end) == category
            left, top, right, bottom = corners(boxes, place, rival)
            width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
            shared = width * tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
            iou = divide(shared, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)
            lowered = rival & (shared > 0) & (iou > iou_threshold)
            score = tl.where(lowered, score * (tl.exp(divide(-iou * iou, sigma)) if GAUSSIAN else 1 - iou), score)
            score = tl.where((score > score_threshold) & (place != last), score, -INFINITY)
            tl.store(scores + place, score, lowered | (place == last))
            best_places = tl.where(score > best_scores, place, best_places)
            best_scores = tl.maximum(score, best_scores)
            first += BLOCK
        best = tl.max(best_scores)
        last = tl.min(tl.where(best_scores == best, best_places, count))  # of equal scores the earlier wins
        found = best > score_threshold
        tl.store(kept + step, last, found)
        tl.store(kept_scores + step, best, found)
        step = tl.where(found, step + 1, most)


def run(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    decay: tuple[str, float, float],
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    """For tensors on one GPU that are not empty, with boxes in float32 or float64."""
    *images, count = scores.shape
    method, *numbers = *decay, score_threshold
    # As bits, since Triton would round a float to float32, and a float64 score may equal its threshold.
    sigma, iou_threshold, threshold = struct.unpack("3q", struct.pack("3d", *numbers))
    most = min(count, max_detections)
    kept, kept_scores = boxes.new_empty(*images, most, dtype=torch.long), boxes.new_empty(*images, most)
    arguments = {
        "boxes": readable(boxes),
        "scores": boxes.new_empty(scores.shape).copy_(scores),
        "classes": readable(classes),
        "kept": kept,
        "kept_scores": kept_scores,
        "count": count,
        "most": most,
        "sigma_bits": sigma,
        "iou_threshold_bits": iou_threshold,
        "score_threshold_bits": threshold,
        "GAUSSIAN": method == "gaussian",
        "BLOCK": BLOCK,
    }
    soft_nms_kernel(boxes.device.index or 0, scores.numel() // count, WARPS, arguments)
    return kept, kept_scores
