"""The box term: which kind each image gets, with which settings, and its sum over some rows."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kinds, modules
from ...functional import box_loss
from .types import Terms


def image_contrast(images: Tensor) -> Tensor:
    """For each of (images, channels, height, width), the standard deviation of the mean of its channels."""
    if images.dim() != 4 or not images.is_floating_point():
        raise ValueError(
            "contrast needs images of shape (images, channels, height, width), in floats from 0 to 1, "
            f"not {tuple(images.shape)} in {images.dtype}"
        )
    return images.detach().mean(1, dtype=torch.float32).std((1, 2), correction=0)


class Choice(NamedTuple):
    """A kind with all of its settings."""

    kind: kinds.Kind
    settings: dict[str, Any]

    @property
    def has_mean(self) -> bool:
        return "running_mean" in self.settings


class BoxRule(NamedTuple):
    """One choice for all images, or one for those whose contrast is under the limit and one for the rest."""

    choices: tuple[Choice, ...]
    contrast: Tensor | None
    contrast_below: float
    moving_mean: Tensor | None  # the running mean, if this batch is to move it

    def with_mean(self, mean: Tensor) -> "BoxRule":
        choices = [
            Choice(choice.kind, {**choice.settings, "running_mean": mean}) if choice.has_mean else choice
            for choice in self.choices
        ]
        return self._replace(choices=tuple(choices), moving_mean=None)

    def total(self, pred: Tensor, target: Tensor, weight: Tensor, image: Tensor, backend: str) -> Tensor:
        """The weighted sum over rows of xyxy boxes in pixels."""
        if not len(pred):
            return pred.sum()  # 0, and still in the graph
        rule = self
        masks: list[Tensor | None] = [None]
        if self.contrast is not None:
            low = (self.contrast < self.contrast_below)[image]
            masks = [low, ~low]
        if self.moving_mean is not None:
            counted = weight > 0
            for choice, mask in zip(self.choices, masks, strict=True):
                if mask is not None and not choice.has_mean:
                    counted &= ~mask
            modules.update_running_mean(
                self.moving_mean, pred.detach(), target, box_format="xyxy", mask=counted, backend=backend
            )
            rule = self.with_mean(self.moving_mean.clone())  # another batch may move it before this one's backward
        shared: dict[str, Any] = {"box_format": "xyxy", "reduction": "sum", "weight": weight, "backend": backend}
        first, *second = (
            box_loss(
                pred,
                target,
                kind=choice.kind.name if choice.kind.built_in else choice.kind.function,
                mask=mask,
                **shared,
                **choice.settings,
            )
            for choice, mask in zip(rule.choices, masks, strict=True)
        )
        return sum(second, first)


def _choice(kind: Any, settings: Any, image_diagonal: float | Tensor) -> Choice:
    resolved = kinds.resolve(kind)
    filled = {"image_diagonal": image_diagonal} if "image_diagonal" in resolved.defaults else {}
    values = resolved.checked({**filled, **settings})
    for name, value in values.items():
        if getattr(value, "requires_grad", False):
            raise ValueError(f"detection_loss has no gradient for {name}: detach it, or learn it through box_loss")
    return Choice(resolved, values)


def _checked_contrast(terms: Terms, images: int, device: torch.device) -> Tensor:
    if not isinstance(terms.contrast_below, Real) or not terms.contrast_below >= 0:
        raise ValueError(f"contrast_below must be a number of at least 0, not {terms.contrast_below!r}")
    if not isinstance(terms.contrast, Tensor) or terms.contrast.shape != (images,):
        raise ValueError(f"contrast_below needs contrast=image_contrast(images), a tensor of {images} values")
    return terms.contrast.detach().to(device, torch.float32).resolve_neg().contiguous()


def _moving_mean(choices: list[Choice], device: torch.device) -> Tensor:
    means = [choice.settings["running_mean"] for choice in choices if choice.has_mean]
    if not means or means[0] is not means[-1]:
        raise ValueError("update_mean needs a kind that has a running_mean, and two such kinds must share one")
    mean = means[0]
    if not isinstance(mean, Tensor) or mean.dtype != torch.float32 or mean.device != device or mean.is_neg():
        raise ValueError(f"update_mean needs running_mean as a plain float32 tensor on {device}, not {mean!r}")
    return mean


def box_rule(terms: Terms, images: int, image_diagonal: float | Tensor, device: torch.device) -> BoxRule:
    choices, contrast = [_choice(terms.kind, terms.settings, image_diagonal)], None
    if terms.contrast_below is not None:
        contrast = _checked_contrast(terms, images, device)
        choices.append(_choice(terms.otherwise or "ciou", terms.otherwise_settings, image_diagonal))
    elif terms.contrast is not None or terms.otherwise is not None or terms.otherwise_settings:
        raise ValueError("contrast, otherwise and otherwise_settings need contrast_below")
    mean = _moving_mean(choices, device) if terms.update_mean else None
    return BoxRule(tuple(choices), contrast, float(terms.contrast_below or 0), mean)
