"""The class term: BCE, focal or varifocal, for each logit."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...._checks import check_choice, checked_number
from ....kinds.pair import MAX_SETTING

# Ultralytics' gamma and alpha.
DEFAULTS = {"bce": (0.0, 0.0), "focal": (1.5, 0.25), "varifocal": (2.0, 0.75)}


class ClassLoss(NamedTuple):
    """Where the target is 0, each is background_factor * sigmoid(logit) ** gamma * softplus(logit)."""

    name: str
    gamma: float
    alpha: float

    @property
    def background_factor(self) -> float:
        return self.alpha if self.name == "varifocal" else 1 - self.alpha

    @property
    def object_factor(self) -> float:
        """In the focal loss, an alpha of 0 turns the balancing off."""
        return self.alpha or 1.0

    def focus(self, p: Tensor) -> Tensor:
        """On a CPU a general power is several times slower than a root, and 1.5 is Ultralytics' default."""
        return p * p.sqrt() if self.gamma == 1.5 else p**self.gamma

    def background(self, logits: Tensor) -> Tensor:
        """Without its factor."""
        return softplus(logits) if self.name == "bce" else softplus(logits).mul_(self.focus(logits.sigmoid()))

    def background_gradient(self, logits: Tensor) -> Tensor:
        p = logits.sigmoid()
        if self.name == "bce":
            return p
        return torch.addcmul(p, 1 - p, softplus(logits), value=self.gamma) * self.focus(p)

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        bce = softplus(logits) - target * logits
        if self.name == "bce":
            return bce
        miss = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), target)
        focus = miss.clamp(min=torch.finfo(miss.dtype).tiny) ** self.gamma  # a root has no gradient at 0
        if self.name == "varifocal":
            return bce * torch.where(target > 0, target, self.alpha * focus)
        return bce * focus * (self.background_factor + (self.object_factor - self.background_factor) * target)


def checked_class_loss(name: str, gamma: float | None, alpha: float | None) -> ClassLoss:
    check_choice("class_loss", name := name.lower() if isinstance(name, str) else name, DEFAULTS)
    if gamma is None and alpha is None:
        return ClassLoss(name, *DEFAULTS[name])
    if name == "bce":
        raise ValueError("class_gamma and class_alpha need class_loss='focal' or 'varifocal'")
    gamma, alpha = DEFAULTS[name][0] if gamma is None else gamma, DEFAULTS[name][1] if alpha is None else alpha
    return ClassLoss(
        name, checked_number("class_gamma", gamma, 0, MAX_SETTING), checked_number("class_alpha", alpha, 0, 1)
    )
