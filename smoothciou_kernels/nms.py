"""Soft-NMS (Bodla et al., ICCV 2017), batched: one Triton kernel on a GPU, C++ on a CPU, or else plain PyTorch."""

import importlib
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._checks import check_choice
from .core import backends
from .core.arguments import made_exact
from .core.backends import verify
from .core.backends.interface import FailedError, UnusableError, at_least_float32, compute_dtype
from .core.backends.layout import address_of, readable

METHODS = ("gaussian", "linear")
_STEPS_BETWEEN_SYNCS = 16
_FIRST_CANDIDATES = 2048
Run = Callable[..., tuple[Tensor, Tensor]]  # takes the arguments of `suppress`


class Decay(NamedTuple):
    """How a kept box lowers the score of one that overlaps it by more than `iou_threshold`."""

    method: str
    sigma: float
    iou_threshold: float

    @classmethod
    def checked(cls, method: str, sigma: float | None, iou_threshold: float | None) -> "Decay":
        check_choice("method", method, METHODS)
        if sigma is not None and not sigma > 0:
            raise ValueError(f"sigma must be above 0, not {sigma}")
        if iou_threshold is not None and not 0 <= iou_threshold <= 1:
            raise ValueError(f"iou_threshold must be from 0 to 1, not {iou_threshold}")
        if sigma is not None and method == "linear":
            raise ValueError("sigma belongs to method='gaussian': 'linear' takes iou_threshold")
        if iou_threshold is not None and method == "gaussian":
            raise ValueError("iou_threshold belongs to method='linear': 'gaussian' takes sigma")
        usual_threshold = 0.3 if method == "linear" else 0.0
        return cls(method, float(sigma or 0.5), usual_threshold if iou_threshold is None else float(iou_threshold))

    def under(self, arguments: Mapping[str, Any]) -> "Decay":
        """With the threshold that these arguments give as `iou`, if they do."""
        return self._replace(iou_threshold=arguments.get("iou", self.iou_threshold))

    def factor(self, iou: Tensor) -> Tensor:
        lowered = torch.exp(-iou * iou / self.sigma) if self.method == "gaussian" else 1 - iou
        return torch.where(iou > self.iou_threshold, lowered, 1)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None = None,
    *,
    method: str = "gaussian",
    sigma: float | None = None,
    iou_threshold: float | None = None,
    score_threshold: float = 0.001,
    max_detections: int = 300,
) -> tuple[Tensor, Tensor]:
    """Keeps the best box, lowers the scores of those of its class that overlap it, and repeats.

    Args:
        boxes: (..., n, 4), xyxy. Leading dimensions are images. A box that is not finite is dropped.
        scores, classes: (..., n). Without `classes` all boxes compete.
        method: "gaussian" multiplies a score by exp(-IoU ** 2 / sigma), with `sigma` 0.5 by default; "linear" by
            1 - IoU, where the IoU is above `iou_threshold`, 0.3 by default.
        score_threshold: a box whose score is not above this is dropped, so a score of 0 can pad an image.

    Returns:
        The kept boxes' indices and new scores, best first, each (..., min(n, max_detections)). Places that are
        left over hold -1 and 0.

    >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2]])
    >>> soft_nms(boxes, torch.tensor([1.0, 0.5]), method="linear")
    (tensor([0, 1]), tensor([1.0000, 0.2500]))
    """
    decay = Decay.checked(method, sigma, iou_threshold)
    if boxes.dim() < 2 or boxes.shape != (*scores.shape, 4) or (classes is not None and classes.shape != scores.shape):
        raise ValueError(
            f"boxes must be (..., n, 4) and scores and classes (..., n), "
            f"not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    if max_detections < 0 or math.isnan(score_threshold):
        raise ValueError(
            f"max_detections must be at least 0 and score_threshold a number, not {max_detections}, {score_threshold}"
        )
    return suppress(boxes, scores, classes, decay, score_threshold, max_detections)


@torch.no_grad()
def suppress(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, decay: Decay, score_threshold: float, max_detections: int
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(boxes, boxes)
    boxes = at_least_float32(made_exact(boxes, can_read=False))  # areas overflow in float16
    run: Run = _in_pytorch
    if max_detections and _suits_kernel(boxes, scores, classes) and (boxes.is_cuda or score_threshold >= 0):
        run = _verified_run(boxes.device, boxes.dtype, None if classes is None else classes.dtype, decay.method)
    kept, kept_scores = run(boxes, scores.to(boxes.dtype), classes, decay, score_threshold, max_detections)
    return kept, kept_scores.to(dtype)


def _suits_kernel(boxes: Tensor, scores: Tensor, classes: Tensor | None) -> bool:
    """A tracer would not see the kernel, and tensors on several devices get PyTorch's error."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not (boxes.is_cuda or boxes.is_cpu):
        return False
    parts = (part for part in (boxes, scores, classes) if part is not None)
    return scores.numel() > 0 and all(type(part) is Tensor and part.device == boxes.device for part in parts)


def _verified_run(device: torch.device, *variant: Any) -> Run:
    try:
        kernel: Any = backends.choose("native" if device.type == "cpu" else "triton", device)
    except UnusableError as error:
        verify.warn_once(f"runs Soft-NMS in plain PyTorch, which is slower: {error}")
        return _in_pytorch
    name = f"{backends.__name__}.triton.soft_nms"
    run: Run = importlib.import_module(name).run if kernel.is_on_gpu else partial(_in_cpp, kernel.module)
    is_right = verify.verified(kernel, ("Soft-NMS", *variant), partial(_compare, run, device, *variant))
    return run if is_right else _in_pytorch


def _compare(run: Run, device: torch.device, dtype: torch.dtype, class_dtype: torch.dtype | None, method: str) -> None:
    settings = Decay(method, 0.4, 0.1), 0.05, 8
    for seed, count in enumerate((9, 9, 1030, 1030)):  # on a GPU, more than one block's are sorted first
        _, boxes, scores, odd = (part.unflatten(0, (2, -1)) for part in verify.sample(2 * count, "xyxy", seed))
        boxes[..., 2:] += 60  # so that most overlap
        given = boxes.to(dtype), scores.to(dtype), None if class_dtype is None else odd.to(class_dtype)
        found = run(*(part if part is None else part.to(device) for part in given), *settings)
        kept, kept_scores = _greedy(*given, *settings)
        if not torch.equal(found[0].cpu(), kept):
            raise FailedError("it keeps other boxes than the reference")
        verify.require_close("a score", found[1], kept_scores)


def _in_cpp(
    module: Any, boxes: Tensor, scores: Tensor, classes: Tensor | None, decay: Decay, threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    """For a threshold of at least 0: a score below that could rise."""
    *images, count = scores.shape
    shape = *images, min(count, most)
    results = boxes.new_full(shape, -1, dtype=torch.long), boxes.new_zeros(shape)
    tensors = readable(boxes), readable(scores), None if classes is None else readable(classes.double()), *results
    addresses = [0 if tensor is None else address_of(tensor) for tensor in tensors]
    choices = boxes.dtype is torch.float64, decay.method == "gaussian"
    module.soft_nms(*addresses, math.prod(images), count, shape[-1], *choices, *decay[1:], threshold)
    return results


def _in_pytorch(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, decay: Decay, score_threshold: float, max_detections: int
) -> tuple[Tensor, Tensor]:
    """Tries the best candidates alone, and more of them until the rest cannot change the result."""
    scores = scores.where((scores > score_threshold) & boxes.isfinite().all(-1), -math.inf)
    count = max(_FIRST_CANDIDATES, 4 * max_detections)
    while max_detections and count < scores.shape[-1]:
        best = scores.topk(count + 1)
        places, next_best = best.indices[..., :-1].sort().values, best.values[..., -1]
        among = boxes.take_along_dim(places[..., None], -2), scores.gather(-1, places)
        their_classes = None if classes is None else classes.gather(-1, places)
        kept, kept_scores = _greedy(*among, their_classes, decay, score_threshold, max_detections)
        # A score only falls, so a box that starts below the last one kept would never have had its turn.
        if ((next_best == -math.inf) | ((kept[..., -1] >= 0) & (kept_scores[..., -1] > next_best.clamp(min=0)))).all():
            return places.gather(-1, kept.clamp(min=0)).where(kept >= 0, -1), kept_scores
        count *= 4
    return _greedy(boxes, scores, classes, decay, score_threshold, max_detections)


def _greedy(
    boxes: Tensor, left: Tensor, classes: Tensor | None, decay: Decay, score_threshold: float, max_detections: int
) -> tuple[Tensor, Tensor]:
    corners = boxes.movedim(-1, 0).contiguous()
    areas = (corners[2:] - corners[:2]).prod(0)
    kept = left.new_full((*left.shape[:-1], min(left.shape[-1], max_detections)), -1, dtype=torch.long)
    kept_scores = torch.zeros_like(kept, dtype=left.dtype)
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
        left = (left * decay.factor(iou)).scatter(-1, best, -math.inf)
    return kept, kept_scores
