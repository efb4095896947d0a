"""D-FINE's two terms for the distributions over bins from which it computes the four sides of a box."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.backends.interface import at_least_float32
from .terms import Pairs

_TEMPERATURE = 5


class Distributions(NamedTuple):
    sides: Tensor  # the logits of the `scored` layers: (layers, images, queries, 4 * bins)
    references: Tensor  # cxcywh boxes, for each of those layers or for the first. An offset moves a side of these...
    scale: Any  # ...in units of their size divided by this number or tensor
    offsets: Tensor  # from `bin_offsets`
    scored: slice  # of the layers that hold these distributions
    taught: slice  # of those that are also distilled. It ends where `scored` does.
    teacher: tuple[Tensor, Tensor] | None  # the last layer's sides and class logits


@cache
def _bin_patterns(bins: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    half = (bins - 1) // 2
    steps = torch.arange(-half, half + 1, dtype=torch.float64, device="cpu")
    powers, signs = (steps.abs() / (half - 1)).clamp(max=1), steps.sign() * (1 + (steps.abs() == half))
    return powers.to(device, dtype), signs.to(device, dtype)


def bin_offsets(sides: Tensor, bound: Any) -> Tensor:
    """The offset that each bin stands for. They grow exponentially from 0 to `bound`, and the last is twice that."""
    powers, signs = _bin_patterns(sides.shape[-1] // 4, sides.device, torch.promote_types(sides.dtype, torch.float32))
    return ((bound + 1) ** powers - 1) * signs


def localization(pairs: Pairs) -> Tensor:
    """The fine-grained localization loss: DFL on uneven bins, weighted by IoU."""
    sides, references, scale, offsets, span, *_ = pairs.layers.distributions
    log_p = at_least_float32(pairs.matched(sides, span)).unflatten(2, (4, len(offsets))).log_softmax(3)
    centre, size = pairs.matched(references.detach(), span).to(log_p.dtype).chunk(2, 2)
    target_centre, target_size = pairs.target[span][: len(centre)].chunk(2, 2)
    low, high = target_centre.sub(target_size, alpha=0.5), target_centre.add(target_size, alpha=0.5)
    distances = torch.stack((centre - low, high - centre), 2)
    wanted = (distances / (size[:, :, None] / scale + 1e-16) - scale / 2).flatten(2)[..., None].to(log_p.dtype)
    # How much of each gap between two bins lies below the wanted offset. Its steps are the two bins' shares.
    passed = ((wanted - offsets[:-1]) / offsets.diff()).clamp_(0, 1)
    shares = passed.diff(prepend=torch.ones_like(wanted), append=torch.zeros_like(wanted))
    return ((log_p * shares).sum((2, 3)) * pairs.iou[span]).sum(1)


class _Divergence(torch.autograd.Function):
    """Each query's KL divergence from the teacher. Autograd would make twice as many passes over the bins."""

    @staticmethod
    def forward(ctx: Any, sides: Tensor, teacher_sides: Tensor) -> Tensor:
        student, teacher = ((at_least_float32(part) / _TEMPERATURE).log_softmax(-1) for part in (sides, teacher_sides))
        ctx.save_for_backward(student, wanted := teacher.exp())
        return (teacher - student).mul_(wanted).sum((3, 4))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        student, wanted = ctx.saved_tensors
        return student.exp().sub_(wanted).mul_(upstream[..., None, None] / _TEMPERATURE), None


def distillation(pairs: Pairs) -> Tensor:
    """The decoupled distillation focal loss: each layer's KL divergence from the last layer, its teacher.

    A matched query is weighted by its IoU, and any other by the teacher's score. The two sets are averaged
    separately, and then mixed in the ratio of the square roots of their sizes.
    """
    sides, _, _, offsets, scored, span, (teacher_sides, teacher_logits) = pairs.layers.distributions
    both = sides[span.start - scored.start :] if span != scored else sides, teacher_sides.detach()
    divergences = _Divergence.apply(*(part.unflatten(-1, (4, len(offsets))) for part in both)).flatten(1)
    roots = (pairs.balance or pairs).sizes.sqrt()
    matched, others = (roots / roots.sum() / pairs.sizes.clamp(min=1) * (_TEMPERATURE**2 / 4)).unbind()
    scores = teacher_logits.detach().amax(2).to(divergences.dtype).sigmoid().flatten()
    mask = pairs.spread(pairs.owners, -1) >= 0 if pairs.mask is None else pairs.mask
    return (divergences * torch.where(mask[span], pairs.spread(pairs.iou, 0)[span] * matched, scores * others)).sum(1)
