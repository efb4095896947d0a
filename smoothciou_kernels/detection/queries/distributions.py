"""D-FINE's two terms for the distributions over bins from which it computes the four sides of a box.

`sides` holds their logits, of shape (layers, images, queries, 4 * bins).
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..focal.pytorch import at_least_float32
from ..upload import upload
from .set_loss import Layers

_TEMPERATURE = 5


def _bin_offsets(bins: int, bound: float) -> np.ndarray:
    """The offset that each bin stands for. They grow exponentially from 0 to `bound`, and the last is twice that."""
    half = (bins - 1) // 2
    outwards = np.append(np.geomspace(1, bound + 1, half) - 1, 2 * bound)
    return np.concatenate((-outwards[:0:-1], outwards))


def localization(sides: Tensor, references: Tensor, scale: float, bound: float, layers: Layers) -> Tensor:
    """The fine-grained localization loss: DFL on uneven bins, weighted by IoU.

    An offset moves a side of the cxcywh box in `references`, in units of that box's size divided by `scale`.
    """
    log_p = at_least_float32(layers.matched(sides)).unflatten(2, (4, sides.shape[3] // 4)).log_softmax(3)
    centre, size = layers.matched(references.detach()).to(log_p.dtype).chunk(2, 2)
    target_centre, target_size = layers.target.chunk(2, 2)
    shift = target_centre - centre
    distances = torch.stack((-shift, shift), 2).add_(target_size[:, :, None], alpha=0.5)
    wanted = (distances / (size[:, :, None] / scale + 1e-16) - scale / 2).flatten(2).to(log_p.dtype)

    on_host = _bin_offsets(log_p.shape[3], bound).astype(np.float64 if log_p.element_size() == 8 else np.float32)
    offsets = upload(on_host, sides.device)
    below = torch.bucketize(wanted, offsets[1:-1], right=True)
    pair = torch.stack((below, below + 1), 3)
    low, high = offsets[pair].unbind(3)
    share = ((wanted - low) / (high - low)).clamp_(0, 1)
    weights = torch.stack((share - 1, -share), 3) * layers.iou[:, :, None, None]
    return (log_p.gather(3, pair) * weights).sum((1, 2, 3)) / layers.divisor


def distillation(sides: Tensor, teacher_sides: Tensor, teacher_logits: Tensor, layers: Layers) -> Tensor:
    """The decoupled distillation focal loss: each layer's KL divergence from the last layer, its teacher.

    A matched query is weighted by its IoU, and any other by the teacher's score. The two sets are averaged
    separately, and then mixed in the ratio of the square roots of their sizes.
    """
    student, teacher = (
        (at_least_float32(values) / _TEMPERATURE).unflatten(-1, (4, -1)).log_softmax(-1)
        for values in (sides, teacher_sides.detach())
    )
    divergences = (teacher.exp() * (teacher - student)).sum((3, 4)).flatten()

    matched, unmatched = layers.rows.shape[1], sides.shape[1:3].numel() - layers.rows.shape[1]
    factor = _TEMPERATURE**2 / 4 / (math.sqrt(matched) + math.sqrt(unmatched))
    scores = teacher_logits.detach().amax(2).to(divergences.dtype).sigmoid().flatten()
    weights = (scores * (factor / math.sqrt(unmatched or 1))).repeat(len(sides))
    weights[layers.rows] = layers.iou.to(weights.dtype) * (factor / math.sqrt(matched or 1))
    return (divergences * weights).view(len(sides), -1).sum(1)
