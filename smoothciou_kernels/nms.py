"""Soft-NMS (Bodla et al., ICCV 2017), batched, in plain PyTorch."""

import math

import torch
from torch import Tensor

METHODS = ("gaussian", "linear")
_STEPS_BETWEEN_SYNCS = 16


def check_decay(method: str, sigma: float, iou_threshold: float) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'gaussian' or 'linear', not {method!r}")
    if not (sigma > 0 and 0 <= iou_threshold <= 1):
        raise ValueError(f"sigma must be above 0 and iou_threshold from 0 to 1, not {sigma} and {iou_threshold}")


@torch.no_grad()
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None = None,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
    max_detections: int = 300,
) -> tuple[Tensor, Tensor]:
    """Keeps the best box, lowers the scores of those of its class that overlap it, and repeats.

    Args:
        boxes: (..., n, 4), xyxy. Leading dimensions are images.
        scores, classes: (..., n). Without `classes` all boxes compete.
        method: "gaussian" multiplies a score by exp(-IoU ** 2 / sigma); "linear" by 1 - IoU, where the IoU is
            above `iou_threshold`.
        score_threshold: a box whose score is not above this is dropped, so a score of 0 can pad an image.

    Returns:
        The kept boxes' indices and new scores, best first, each (..., min(n, max_detections)). Places that are
        left over hold -1 and 0.
    """
    check_decay(method, sigma, iou_threshold)
    if boxes.dim() < 2 or boxes.shape != (*scores.shape, 4) or (classes is not None and classes.shape != scores.shape):
        raise ValueError(
            f"boxes must be (..., n, 4) and scores and classes (..., n), "
            f"not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    dtype = torch.promote_types(boxes.dtype, torch.float32)  # areas overflow in float16
    corners, left = boxes.to(dtype).movedim(-1, 0).contiguous(), scores.to(dtype)
    areas = (corners[2:] - corners[:2]).prod(0)
    kept = scores.new_full((*scores.shape[:-1], min(scores.shape[-1], max_detections)), -1, dtype=torch.long)
    kept_scores = torch.zeros_like(kept, dtype=dtype)
    for step in range(kept.shape[-1]):
        left = torch.where(left > score_threshold, left, -math.inf)
        score, best = left.max(-1, keepdim=True)
        found = score > score_threshold
        if step % _STEPS_BETWEEN_SYNCS == 0 and not found.any():
            break
        kept[..., step, None], kept_scores[..., step, None] = best.where(found, -1), score.where(found, 0)
        box = corners.take_along_dim(best[None], -1)
        shared = (torch.minimum(corners[2:], box[2:]) - torch.maximum(corners[:2], box[:2])).clamp(min=0).prod(0)
        meets = shared > 0 if classes is None else (shared > 0) & (classes == classes.gather(-1, best))
        iou = torch.where(meets, shared / (areas + areas.gather(-1, best) - shared), 0)
        decay = torch.exp(-iou * iou / sigma) if method == "gaussian" else torch.where(iou > iou_threshold, 1 - iou, 1)
        left = (left * decay).scatter(-1, best, -math.inf)
    return kept, kept_scores
