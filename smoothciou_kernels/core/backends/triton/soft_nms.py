"""Soft-NMS as one Triton kernel, with one program for each image. It gives the results of `_greedy` in nms.py.

Many candidates come sorted by score. A score only falls, so a block waits until it could hold the best.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import readable
from .geometry import load_box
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


@kernel(fuse_multiply_add=False, registers=128)
def soft_nms_kernel(
    boxes: tl.tensor,
    scores: tl.tensor,
    order: tl.tensor,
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
    """If the `scores` are sorted, `order` has their boxes. A box that is out of the running gets minus infinity."""
    REAL: tl.constexpr = scores.dtype.element_ty
    sigma, iou_threshold = number(sigma_bits, REAL), number(iou_threshold_bits, REAL)
    score_threshold = number(score_threshold_bits, REAL)
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    boxes, scores = boxes + 4 * image * count, scores + image * count
    kept, kept_scores = kept + image * most, kept_scores + image * most
    first = 0
    while first < most:
        tl.store(kept + first + lanes, -1, first + lanes < most)
        tl.store(kept_scores + first + lanes, 0.0, first + lanes < most)
        first += BLOCK

    # A pass lowers the scores from `first` to `end` by the kept boxes from `applied` on, and finds the best of them.
    step, applied, leader, first, end = 0, 0, -1, 0, BLOCK  # the leader is kept[applied]
    best_scores, best_boxes = tl.full((BLOCK,), -INFINITY, REAL), lanes
    while step < most:
        tl.debug_barrier()  # a thread may read what another has written
        waiting = -INFINITY if order is None else tl.load(scores + end, end < count, -INFINITY)
        while first < end:
            place, turn, rival = first + lanes, applied, leader
            x1, y1, x2, y2 = load_box(boxes, rival, rival >= 0)
            before = tl.load(scores + place, place < count, -INFINITY)
            box = place if order is None else tl.load(order + image * count + place, place < count, 0).to(tl.int32)
            score, usable = before, before > score_threshold
            left, top, right, bottom = load_box(boxes, box, usable)
            if classes is not None:
                category = tl.load(classes + image * count + box, usable)
            if applied == 0:
                usable &= (left * 0 + top * 0) + (right * 0 + bottom * 0) == 0  # all are finite
                score = tl.where(usable, score, -INFINITY)
            while turn < step:
                width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
                shared = width * tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
                iou = divide(shared, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)
                lowered = (shared > 0) & (iou > iou_threshold)
                if classes is not None:
                    lowered &= category == tl.load(classes + image * count + rival)
                score = tl.where(lowered, score * (tl.exp(divide(-iou * iou, sigma)) if GAUSSIAN else 1 - iou), score)
                score = tl.where((score > score_threshold) & (box != rival), score, -INFINITY)
                turn += 1
                if order is not None:  # else a pass has one turn. Under a branch, LLVM would split the warp.
                    rival = tl.load(kept + turn, turn < step, -1).to(tl.int32)
                    x1, y1, x2, y2 = load_box(boxes, rival, rival >= 0)
            tl.store(scores + place, score, score != before)
            is_better = (score > best_scores) | ((score == best_scores) & (box < best_boxes))  # of equals the earlier
            best_scores, best_boxes = tl.where(is_better, score, best_scores), tl.where(is_better, box, best_boxes)
            first += BLOCK
        best = tl.max(best_scores)
        is_sure = (waiting <= score_threshold) | ((best > waiting) & (best > 0))  # a score below 0 can rise to 0
        if True if order is None else is_sure:  # Triton 3.3 has no `or` for constants
            leader = tl.min(tl.where(best_scores == best, best_boxes, count))
            found = best > score_threshold
            tl.store(kept + step, leader, found)
            tl.store(kept_scores + step, best, found)
            applied, first, best_scores = step, 0, tl.full((BLOCK,), -INFINITY, REAL)
            step = tl.where(found, step + 1, most)
        else:
            applied, leader, end = 0, tl.load(kept).to(tl.int32), end + BLOCK


def run(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    decay: tuple[str, float, float],
    score_threshold: float,
    max_detections: int,
) -> tuple[Tensor, Tensor]:
    """For tensors on one GPU that are not empty, with boxes and scores both in float32 or float64."""
    *images, count = scores.shape
    method, *numbers = *decay, score_threshold
    # As bits, since Triton would round a float to float32, and a float64 score may equal its threshold.
    sigma, iou_threshold, threshold = struct.unpack("3q", struct.pack("3d", *numbers))
    most = min(count, max_detections)
    kept, kept_scores = boxes.new_empty(*images, most, dtype=torch.long), boxes.new_empty(*images, most)
    block = BLOCK * 4 // boxes.element_size()  # or float64 would spill registers
    ranked, order = scores.sort(descending=True) if count > block else (scores.clone(), None)
    arguments = {
        "boxes": readable(boxes),
        "scores": readable(ranked),
        "order": readable(order),
        "classes": readable(classes),
        "kept": kept,
        "kept_scores": kept_scores,
        "count": count,
        "most": most,
        "sigma_bits": sigma,
        "iou_threshold_bits": iou_threshold,
        "score_threshold_bits": threshold,
        "GAUSSIAN": method == "gaussian",
        "BLOCK": block,
    }
    soft_nms_kernel(boxes.device.index or 0, scores.numel() // count, WARPS, arguments)
    return kept, kept_scores
