"""FCOS's matching of anchors to objects. It gives torchvision's matches, with a memory layout that is faster."""

from typing import Any

import torch
from torch import Tensor

from .heads import PerImage, Targets


def _match(boxes: Tensor, anchors: Tensor, levels: list[int], radius: float) -> Tensor:
    """Anchors are the last dimension, so every operation runs along long rows."""
    if not boxes.numel():
        return torch.full(anchors.shape[:1], -1, device=anchors.device)
    (low, high), (anchor_low, anchor_high) = boxes.T[:, :, None].chunk(2), anchors.T.contiguous()[:, None].chunk(2)
    points, sizes = (anchor_low + anchor_high) / 2, anchor_high[0, 0] - anchor_low[0, 0]
    before, after = points - low, high - points
    is_inside = torch.minimum(before, after).amin(0) > 0
    is_central = (points - (low + high) / 2).abs_().amax(0) < radius * sizes
    # Each level takes the objects whose farthest side is 4 to 8 anchor sizes away.
    farthest, least, most = torch.maximum(before, after).amax(0), 4 * sizes, 8 * sizes
    least[: levels[0]], most[-levels[-1] :] = 0, torch.inf
    is_candidate = is_inside & is_central & (farthest > least) & (farthest < most)
    width, height = high - low
    scores, smallest = (is_candidate.float() * (1e8 - width * height)).max(0)  # rounds as torchvision does
    return smallest.masked_fill_(scores < 1e-5, -1)


def compute_loss(
    model: Any, targets: Targets, head_outputs: Any, anchors: PerImage, num_anchors_per_level: list[int]
) -> Any:
    """Replaces `FCOS.compute_loss`."""
    matches = [
        _match(target["boxes"], its_anchors, num_anchors_per_level, model.center_sampling_radius)
        for target, its_anchors in zip(targets, anchors, strict=False)
    ]
    return model.head.compute_loss(targets, head_outputs, anchors, matches)


def sample_arguments() -> tuple[Any, ...]:
    """For `compute_loss`: objects of all sizes, and three levels of anchors."""
    noise = torch.rand(640, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    anchor_reach = torch.tensor([4.0, 8.0, 16.0], device="cpu").repeat_interleave(200)[:, None].expand(-1, 2)
    centres, reach = 100 * noise[:, :2], torch.cat((anchor_reach, 2 + 200 * noise[600:, 2:] ** 3))
    anchors, boxes = torch.cat((centres - reach, centres + reach), 1).split(600)
    return [{"boxes": boxes}], None, [anchors], [200, 200, 200]
