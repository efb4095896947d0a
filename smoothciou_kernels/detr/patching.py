"""Replaces the `forward` of one criterion of D-FINE, DEIM or RT-DETR with the set loss."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._adapters.scanner import Scan, is_plain, methods, name_of, reached
from .._adapters.set_loss import SetLossPatch
from .._adapters.verify import cut_off
from ..core.roles import query_terms
from ..detection.queries import terms
from ..detection.queries.distributions import Distributions, bin_offsets, distillation, localization
from ..detection.queries.families import FAMILIES, Family, refusal
from ..detection.queries.matcher import Costs, Overlap
from ..detection.queries.objects import Targets, gather_objects
from ..detection.queries.outputs import Outputs, check_unit, layers_of, pixel_scales, read_outputs, stacked
from ..detection.queries.set_loss import Layers, Recipe, by_name, processes, set_loss
from ..detection.queries.terms import Term
from .sources import REPOSITORIES

Criterion = TypeVar("Criterion", bound=nn.Module)
# The terms of each name in a criterion's `losses`.
_TERMS: dict[str, dict[str, Callable[..., Tensor]]] = {
    "vfl": {"loss_vfl": terms.varifocal},
    "mal": {"loss_mal": terms.matchability_aware},
    "focal": {"loss_focal": terms.focal},
    "bce": {"loss_bce": terms.focal},
    "boxes": {"loss_bbox": terms.l1, "loss_giou": terms.box},
    "local": {"loss_fgl": localization, "loss_ddf": distillation},
}


def _family_of(criterion: Any) -> Family:
    for cls in type(criterion).__mro__ if hasattr(criterion, "loss_labels_vfl") else ():  # many have a SetCriterion
        if (family := FAMILIES.get(cls.__name__)) and family.adapter == "detr":
            return family
    raise refusal(criterion, "detr")


def _recipe(family: Family, stock: Any, box: Overlap, overlap: Overlap, backend: str) -> Recipe:
    usual, weights, matcher = (stock.alpha, stock.gamma), stock.weight_dict, stock.matcher
    numbers = {"vfl": usual, "focal": usual, "bce": (-1, 0), "mal": (getattr(stock, "mal_alpha", None), stock.gamma)}
    scored_by = [
        Term(name, weights[name], compute, numbers.get(loss, ()))
        for loss in stock.losses
        for name, compute in _TERMS[loss].items()
        if name in weights
    ]
    focal = (matcher.alpha, matcher.gamma) if matcher.use_focal_loss else None
    costs = Costs(matcher.cost_class, matcher.cost_bbox, matcher.cost_giou, focal, overlap)
    merges, quality = family.merges and getattr(stock, "use_uni_set", True), getattr(stock, "boxes_weight_format", None)
    return Recipe(family, scored_by, costs, box, backend, 1, processes(), merges, quality=quality)


def _with_bins(part: Layers, layers: list[Outputs], scale: Tensor, offsets: Tensor) -> Layers:
    """The decoder's layers come first in a part. All use the first one's reference boxes, and share one teacher."""
    scored = [layer for layer in layers if "pred_corners" in layer]
    taught = [layer for layer in scored if "teacher_corners" in layer]
    teachers = [(layer["teacher_corners"], layer["teacher_logits"]) for layer in taught]
    span, first = slice(0, len(scored)), len(scored) - len(taught)
    is_ordered = [*map(id, layers[span] + scored[first:])] == [*map(id, scored + taught)]
    if not is_ordered or "_enc_0" in part.suffixes[span] or len({(id(a), id(b)) for a, b in teachers}) > 1:
        raise ValueError("this decoder's pred_corners or teachers are not laid out as D-FINE's: leave out detr.patch")
    if not scored:
        return part
    given = stacked(scored, "pred_corners"), stacked(scored[:1], "ref_points"), scale, offsets
    return part._replace(distributions=Distributions(*given, span, slice(first, span.stop), next(iter(teachers), None)))


def _losses(stock: Any, family: Family, kinds: tuple[Overlap, Overlap, str], outputs: Outputs, targets: Targets) -> Any:
    recipe, parts = _recipe(family, stock, *kinds), read_outputs(outputs, family.keys)
    layers = {"": outputs} | layers_of(outputs, family.keys)
    objects = gather_objects(targets, "labels", outputs["pred_logits"])
    if objects.class_count != stock.num_classes:
        raise ValueError(f"the model has {objects.class_count} classes, and the criterion {stock.num_classes}")
    if "local" in stock.losses and any("pred_corners" in layer for layer in layers.values()):
        if outputs["pred_corners"].shape[2] != 4 * (stock.reg_max + 1):
            raise ValueError(f"the criterion's reg_max of {stock.reg_max} is not the decoder's")
        scale = outputs["reg_scale"].detach().abs()
        offsets = bin_offsets(outputs["pred_corners"], outputs["up"].detach().abs() * scale)
        parts = [_with_bins(part, [layers[suffix] for suffix in part.suffixes], scale, offsets) for part in parts]
    if family.shares and stock.share_matched_indices:
        recipe = recipe._replace(shared_layers=len(outputs.get("aux_outputs", ())))
    by_layer = set_loss(parts, objects, recipe)[1]
    return by_name(by_layer, [suffix for suffix in layers if suffix in by_layer])


def _trial(loss: Callable[..., Any], outputs: Outputs, targets: Targets) -> tuple[Any, list[Tensor]]:
    """On a real batch, in float32. A term near 0 is mostly rounding, so each is raised a little."""
    copies: dict[int, Tensor] = {}
    found = {name: term + 0.01 for name, term in loss(*cut_off((outputs, targets), copies, Tensor.float)).items()}
    return found, [values for values in copies.values() if values.requires_grad and values.numel()]


class _Forward(SetLossPatch):
    def __init__(self, model: Any, stock: Any) -> None:
        super().__init__(model, stock)
        self.family, self.is_method = _family_of(model), getattr(self.stock, "__func__", None) is type(model).forward

    def watch_input(self) -> None:
        """A criterion sees no images."""

    def _scan(self) -> Scan:
        parts = self.model, self.model.matcher
        code = [methods(*type(part).__mro__) for part in parts]
        assigned = [(self.model, name) for _, name in code[0] if name != "forward"]
        # Its children are watched for a new matcher. Its other attributes change in each of its own steps.
        children = SimpleNamespace(children=vars(self.model)["_modules"])
        return Scan(REPOSITORIES, assigned + reached(REPOSITORIES, code[0] + code[1]), [children])

    def _edits(self, trusts_source: bool) -> list[str]:
        """The code and the settings that we would ignore."""
        stock, edits = self.model, self.source_edits(self._scan, trusts_source)
        if not self.is_method:
            edits.append(f"its forward is {name_of(self.stock)}")
        if not (hasattr(stock.matcher, "cost_giou") and is_plain(stock.matcher)):
            edits.append("its matcher has a hook or is not a HungarianMatcher")
        if getattr(stock, "boxes_weight_format", None) not in (None, "iou", "giou"):
            edits.append(f"its boxes_weight_format is {stock.boxes_weight_format!r}")
        known = {"boxes", *(loss for loss in _TERMS if hasattr(stock, f"loss_labels_{loss}"))}
        # Without use_uni_set, DEIM scores each layer's matches against the targets of the last layer's.
        known |= {"local"} if self.family.has_bins and getattr(stock, "use_uni_set", True) else set()
        return edits + [f"we do not have its loss {loss!r} as it is set" for loss in stock.losses if loss not in known]

    def verify_loss(self, chosen: str | None, trusts_source: bool = False) -> None:
        if edits := self._edits(trusts_source):
            self.verify(chosen, (), None, None, edits=edits)  # type: ignore[arg-type]

    @torch.compiler.disable  # the number of objects changes at every step
    def __call__(self, outputs: Outputs, targets: Targets, **more: Any) -> dict[str, Tensor]:
        stock = partial(partial(type(self.model).forward, self.model) if self.is_method else self.stock, **more)
        logits, ours = outputs["pred_logits"], partial(_losses, self.model, self.family)
        # Source that we do not know is compared on the first batch. All processes do that together.
        if (edits := self._edits(self.trusts_source)) or self.trusts_source:
            losses = partial(ours, (Overlap(), Overlap(), "reference")), stock
            runs = [partial(_trial, loss, outputs, targets) for loss in losses]
            if not self.verify(self.chosen, (), runs[0], runs[1], logits.device, edits):
                return stock(outputs, targets)
        return ours((*self.overlaps(lambda: self.input_size, logits), self.backend), outputs, targets)


def patch(
    criterion: Criterion,
    kind: Any = None,
    *,
    match_with: Any = None,
    image_size: Any = None,
    trust_source: bool = False,
    backend: str = "auto",
    **settings: Any,
) -> Criterion:
    """Makes one criterion faster, and optionally gives it another box loss. Then train as before.

    Args:
        criterion: that of D-FINE's, DEIM's or RT-DETR's own repository.
        kind: the box loss that replaces GIoU, as in `box_loss`. None keeps the criterion's own loss and numbers.
        match_with: the kind whose score replaces GIoU in the matcher. None keeps the criterion's own matches.
        image_size: a side or (height, width). A kind that measures in pixels needs it.
        trust_source: replace code that we do not know, such as a newer commit's, if it gives our results on the first
            batch. An edit that does not show on that batch is then lost.
        backend: as in `box_loss`.
        settings: those of `kind`, and those of `match_with` with the prefix `match_`. A pair (first, last) is a
            schedule: see `set_progress`.

    Returns:
        The same criterion. Its arguments, its keys and its `state_dict()` stay as they were.
    """
    _family_of(criterion)
    width, height, *_ = pixel_scales(1 if image_size is None else image_size, 1, torch.device("cpu"))[0].tolist()
    for term in filter(None, query_terms(kind, match_with, settings) if image_size is None else ()):
        check_unit(term)
    applied = _Forward.apply_kinds(criterion, "forward", (kind, match_with, settings), backend, trust_source)
    applied.input_size = height, width
    return criterion
