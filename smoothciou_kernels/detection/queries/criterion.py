"""The set loss as a module, for a DETR of one's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import check_choice, check_count, checked_number
from ...core.kind_check import check_kind
from ...core.options import BACKENDS
from ...core.roles import query_terms
from . import terms
from .families import Family
from .matcher import Costs, Overlap
from .objects import Targets, gather_objects
from .outputs import SUFFIXES, Outputs, check_unit, in_pixels, pixel_scales, read_outputs
from .set_loss import Recipe, by_name, processes, set_loss
from .terms import CLASS_LOSSES, Term


class SetCriterion(nn.Module):
    """DETR's whole loss: it matches queries to objects in every layer, and scores their classes and boxes.

    Args:
        class_loss: "softmax", whose last class is the background, or one of the sigmoid losses "bce", "focal",
            "varifocal", "matchability_aware" and "iou_aware".
        kind: the box loss, as in `box_loss`.
        gains: the weights of the class, L1 and box terms.
        costs: the weights of the class, L1 and box costs in the matcher.
        match_with: the kind whose score replaces GIoU in the matcher.
        class_alpha, class_gamma: None takes the authors' values. For "softmax", alpha weights the background.
        groups: how many equal groups the queries form. Each is matched to all objects.
        image_size: a side or (height, width). A kind that measures in pixels needs it.
        backend: as in `box_loss`.
        settings: those of `kind`, and those of `match_with` with the prefix `match_`. A pair (first, last) is a
            schedule: see `set_progress`.

    The arguments from `class_loss` to `image_size`, other than the kinds, are attributes that each call reads.

    >>> outputs = {"pred_logits": torch.randn(1, 10, 3), "pred_boxes": torch.rand(1, 10, 4)}
    >>> targets = [{"labels": torch.tensor([2]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}]
    >>> list(SetCriterion()(outputs | {"aux_outputs": [outputs]}, targets))
    ['loss_class', 'loss_bbox', 'loss_giou', 'loss_class_aux_0', 'loss_bbox_aux_0', 'loss_giou_aux_0']
    """

    running_mean: Tensor | None

    def __init__(
        self,
        class_loss: str = "focal",
        kind: Any = "giou",
        gains: Sequence[float] = (2, 5, 2),
        costs: Sequence[float] = (2, 5, 2),
        *,
        match_with: Any = None,
        class_alpha: float | None = None,
        class_gamma: float | None = None,
        groups: int = 1,
        image_size: Any = None,
        backend: str = "auto",
        **settings: Any,
    ) -> None:
        super().__init__()
        self.class_loss, self.class_alpha, self.class_gamma = class_loss, class_alpha, class_gamma
        self.gains, self.costs, self.groups, self.image_size, self.backend = gains, costs, groups, image_size, backend
        self._kinds, self._progress, self._has_no_unit = query_terms(kind, match_with, settings), None, False
        for term in filter(None, self._kinds):
            check_kind(term)
        self.register_buffer("running_mean", self._kinds[0].with_own_mean().running_mean)
        self._recipe(Overlap(), Overlap())
        pixel_scales(1 if image_size is None else image_size, 1, torch.device("cpu"))

    def __setattr__(self, name: str, value: Any) -> None:
        kinds = [term.kind for term in vars(self).get("_kinds", ()) if term and name != "running_mean"]
        if any(name in ("kind", "match_with") or kind.takes(name.removeprefix("match_")) for kind in kinds):
            raise AttributeError(f"{name} cannot be assigned: make a new SetCriterion, or give a setting a schedule")
        super().__setattr__(name, value)

    def set_progress(self, progress: float) -> None:
        """Moves each scheduled setting to its value for this point of training, from 0 to 1."""
        self._progress = checked_number("progress", progress, 0, 1)  # type: ignore[assignment]

    def _recipe(self, box: Overlap, overlap: Overlap) -> Recipe:
        check_choice("class_loss", self.class_loss, CLASS_LOSSES)
        check_choice("backend", self.backend, BACKENDS)
        compute, alpha, gamma = CLASS_LOSSES[self.class_loss]
        if (self.class_gamma is not None and not gamma) or (self.class_alpha is not None and alpha < 0):
            raise ValueError(f"class_loss={self.class_loss!r} has no class_gamma{' or class_alpha' * (alpha < 0)}")
        alpha = alpha if self.class_alpha is None else checked_number("class_alpha", self.class_alpha, 0, 1)
        gamma = gamma if self.class_gamma is None else checked_number("class_gamma", self.class_gamma)
        check_count("groups", self.groups)
        for name, three in (("gains", self.gains), ("costs", self.costs)):
            if not (isinstance(three, Sequence) and len([checked_number(f"each of {name}", x) for x in three]) == 3):
                raise ValueError(f"{name} must be three numbers, for the class, L1 and box terms, not {three!r}")
        scored_by = [
            Term("loss_class", self.gains[0], compute, (alpha, gamma)),
            Term("loss_bbox", self.gains[1], terms.l1),
            Term("loss_giou", self.gains[2], terms.box),
        ]
        costs = Costs(*self.costs, None if compute is terms.softmax else (0.25, 2), overlap)  # type: ignore[call-arg, arg-type]
        return Recipe(Family(), scored_by, costs, box, self.backend, self.groups, processes() if self.training else 1)

    @torch.compiler.disable  # the number of objects changes at every step
    def forward(self, outputs: Outputs, targets: Targets, image_size: Any = None) -> dict[str, Tensor]:
        """Returns the weighted terms by name. Their sum is the loss. docs/detr.md lists the keys of `outputs`.

        `targets` has each image's `labels` (N,) and cxcywh `boxes` (N, 4), as fractions of the image. `image_size`
        replaces the constructor's in this call, and may also be (images, 2).
        """
        for key, value in outputs.items():
            layer = value[0] if isinstance(value, list | tuple) and value else value
            if isinstance(layer, Mapping) and "pred_logits" in layer and key not in SUFFIXES:
                raise ValueError(f"{key!r} would not be scored. Use one of the keys {', '.join(SUFFIXES)}.")
        logits, size = outputs["pred_logits"], self.image_size if image_size is None else image_size
        if logits.dim() != 3:
            raise ValueError(f"pred_logits must have shape (images, queries, classes), not {tuple(logits.shape)}")
        objects, overlaps = gather_objects(targets, "labels", logits), [Overlap(), Overlap()]
        objects.class_count -= self.class_loss == "softmax"
        if self.running_mean is not None:
            self.running_mean = self.running_mean.to(logits.device, torch.float32)
        for place, term in enumerate(self._kinds):
            if term and term.kind is not Overlap().term.kind:
                if term.scheduled and self.training and self._progress is None:
                    raise RuntimeError(f"the schedule of {', '.join(term.scheduled)} needs set_progress(progress)")
                if size is None and not self._has_no_unit:
                    check_unit(term)
                now = term.at(self._progress or 0).with_mean(self.running_mean)  # type: ignore[arg-type]
                overlaps[place] = in_pixels(now, size, logits, self.training and torch.is_grad_enabled())
        self._has_no_unit = self._has_no_unit or size is None
        recipe = self._recipe(*overlaps)
        if logits.shape[1] % self.groups:
            raise ValueError(f"{logits.shape[1]} queries cannot be matched in {self.groups} groups")
        return by_name(set_loss(read_outputs(outputs), objects, recipe)[1])
