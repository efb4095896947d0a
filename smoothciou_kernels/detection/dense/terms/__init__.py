"""The box, class and DFL losses of an assignment, and for a head with angles the angle loss."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import as_floats, check_type, checked_gains
from ..forms import CLASSES, Forms, Results, Sample, variant_of
from ..types import Assignment, Head, Labels, as_box_term
from .box_rule import BoxRule, box_rule
from .class_term import ClassLoss, checked_class_loss


class Terms:
    """Says how to compute the three losses.

    Args:
        kind: the box loss, as in `box_loss`. Further keywords are its settings.
        gains: the factors of the box, class and DFL losses. For an oriented head a fourth may follow, for the angle.
        class_weights: (classes,), a factor for each class's loss.
        class_loss, class_gamma, class_alpha: "bce", "focal" or "varifocal", and the settings of the last two.
        contrast, contrast_below: (images,), from `image_contrast`. Only the images below the limit get `kind`.
        otherwise, otherwise_settings: the kind for the other images, and a dict of its settings. By default it is
            "ciou", or for a head with angles "probiou".
        update_mean: first moves the setting `running_mean` in place. It must be a float32 tensor on the head's device.
        variance_floor: for an oriented head and the kind "probiou", it is added to each variance, in square cells.
        dfl_turns: for an oriented head, whether DFL's targets lie along the object's axes or along the image's.
    """

    def __init__(
        self,
        kind: Any = "smooth_ciou",
        *,
        gains: tuple[float, ...] = (1.0, 1.0, 1.0),
        class_weights: Tensor | None = None,
        class_loss: str = "bce",
        class_gamma: float | None = None,
        class_alpha: float | None = None,
        contrast: Tensor | None = None,
        contrast_below: float | None = None,
        otherwise: Any = None,
        otherwise_settings: Mapping[str, Any] | None = None,
        update_mean: bool = False,
        variance_floor: float = 0.01,
        dfl_turns: bool = True,
        **settings: Any,
    ) -> None:
        self.boxes = [as_box_term(kind, settings)]  # and under the contrast rule, the other images' term
        if contrast_below is not None:
            self.boxes.append(as_box_term(otherwise or "ciou", otherwise_settings or {}))
        elif contrast is not None or otherwise is not None or otherwise_settings:
            raise ValueError("contrast, otherwise and otherwise_settings need contrast_below")
        self.has_otherwise = otherwise is not None
        self.gains, self.class_weights, self.update_mean = gains, class_weights, update_mean
        self.class_loss, self.class_gamma, self.class_alpha = class_loss, class_gamma, class_alpha
        self.contrast, self.contrast_below = contrast, contrast_below
        self.variance_floor, self.dfl_turns = variance_floor, dfl_turns

    @property
    def kind(self) -> str:
        return self.boxes[0].kind.name

    @property
    def settings(self) -> dict[str, Any]:
        return self.boxes[0].settings


class CheckedTerms(NamedTuple):
    box: BoxRule
    class_loss: ClassLoss
    class_weights: Tensor | None
    gains: tuple[float, ...]  # one for each loss
    dfl_turns: bool


def checked_terms(terms: Terms, head: Head) -> CheckedTerms:
    check_type("terms", terms, Terms)
    (images, classes, _), device, weights = head.class_logits.shape, head.class_logits.device, terms.class_weights
    if weights is not None and (weights := as_floats("class_weights", weights, 1, device)).numel() != classes:
        raise ValueError(f"class_weights must hold {classes} values, not {weights.numel()}")
    rule = box_rule(terms, images, math.hypot(*head.image_size), device)
    if head.angles is None:
        gains = checked_gains(terms.gains, 3)
    else:
        gains = (*checked_gains(terms.gains, 3, 4), 1.0)[:4]
        if rule.contrast is not None and not terms.has_otherwise:
            rule.terms[1] = as_box_term("probiou", {})
    class_loss = checked_class_loss(terms.class_loss, terms.class_gamma, terms.class_alpha)
    return CheckedTerms(rule, class_loss, weights, gains, bool(terms.dfl_turns))


def _sample(sample: Sample, like: Head, terms: CheckedTerms) -> Results:
    head, rule = sample.head(like), terms.box
    label, boxes, moving = sample.anchor_labels(head), list(map(sample.term, rule.terms)), None
    assignment = Assignment(label, sample.placed(sample.noise(*label.shape)) * (label >= 0))
    if rule.moving is not None:
        mean = sample.placed(0.3 + 0.4 * sample.noise())
        boxes = [term.with_mean(mean) for term in boxes]
        moving = next(term for term in boxes if term.kind.has_mean)
    contrast = None if rule.contrast is None else sample.placed(torch.tensor([0.0, 1.0], dtype=torch.float32))
    terms = terms._replace(
        box=BoxRule(boxes, contrast, 0.5, moving, 0.12),
        class_loss=checked_class_loss(terms.class_loss.name, None, None),
        class_weights=None if terms.class_weights is None else sample.placed(0.5 + sample.noise(CLASSES)),
        gains=(7.5, 0.5, 1.5, 1.0)[: len(terms.gains)],
    )
    losses = sample.form.losses(head, sample.labels(head), assignment, terms, sample.backend)
    return sample.with_gradients(losses, **{"box": head.box_logits, "class": head.class_logits, "turn": head.angles})


_FORMS = Forms("the box, class and DFL losses", __name__, _sample)


def losses_of(head: Head, labels: Labels, assignment: Assignment, terms: CheckedTerms, backend: str) -> Tensor:
    """All its arguments have been checked."""
    flags = terms.class_loss.name, terms.class_weights is None, terms.box.moving is None, terms.dfl_turns
    variant = head.bins, head.strides, flags, *map(variant_of, terms.box.terms)
    form = _FORMS.choose(backend, (*head[:2], head.angles), variant, head, terms)
    return form.losses(head, labels, assignment, terms, backend)
