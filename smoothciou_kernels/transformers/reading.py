"""Reads the arguments of transformers' loss functions, and the numbers in a model's config."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..detection.queries import terms
from ..detection.queries.distributions import Distributions, bin_offsets, distillation, localization
from ..detection.queries.families import Family
from ..detection.queries.matcher import Costs, Denoising, Overlap
from ..detection.queries.objects import Targets, gather_objects
from ..detection.queries.set_loss import Layers, Recipe, by_name, processes, set_loss
from ..detection.queries.terms import CLASS_LOSSES, Term

_AUTOCAST_DTYPES = {torch.float32, torch.float16, torch.bfloat16}
# The arguments after `config`, in the order of those that models pass by position.
_POSITIONAL = ("outputs_class", "outputs_coord", "enc_outputs_class", "enc_outputs_coord")


def accelerate_processes() -> int:
    """Asking accelerate for its state would create one."""
    accelerate = sys.modules.get("accelerate")
    return accelerate.PartialState().num_processes if accelerate and accelerate.PartialState._shared_state else 1


def _detr_recipe(family: Family, config: Any, box: Overlap, overlap: Overlap, backend: str) -> Recipe:
    is_softmax, class_weight = family.class_loss == "softmax", config.class_loss_coefficient if family.has_groups else 1
    alpha = config.eos_coefficient if is_softmax else config.focal_alpha
    scored_by = [
        Term("loss_ce", class_weight, CLASS_LOSSES[family.class_loss][0], (alpha, 2)),
        Term("loss_bbox", config.bbox_loss_coefficient, terms.l1),
        Term("loss_giou", config.giou_loss_coefficient, terms.box),
        Term("cardinality_error", 0, terms.cardinality_error, (is_softmax,)),
    ]
    costs = Costs(config.class_cost, config.bbox_cost, config.giou_cost, None if is_softmax else (0.25, 2), overlap)
    # Except for LW-DETR, transformers takes the mean over processes, and then divides by their number again.
    groups, sharing = (config.group_detr, processes()) if family.has_groups else (1, accelerate_processes() ** 2)
    return Recipe(family, scored_by, costs, box, backend, groups, sharing)


def _detr_parts(family: Family, config: Any, logits: Tensor, boxes: Tensor, more: dict[str, Any]) -> list[Layers]:
    """The last layer, the auxiliary ones, and LW-DETR's proposals."""
    found, suffixes = [(logits[None], boxes[None])], [""]
    if config.auxiliary_loss:
        found.append((more["outputs_class"][:-1], more["outputs_coord"][:-1]))
        suffixes += [f"_{layer}" for layer in range(len(found[1][0]))]
    if family.has_groups:
        found.append((more["enc_outputs_class"][None], more["enc_outputs_coord"][None]))
        suffixes.append("_enc")
    logits, boxes = map(torch.cat, zip(*found, strict=True))
    return [Layers(logits, boxes, suffixes)]


def _rt_detr_recipe(family: Family, config: Any, box: Overlap, overlap: Overlap, backend: str) -> Recipe:
    name, alpha = ("vfl", config.focal_loss_alpha) if family.class_loss == "varifocal" else ("mal", config.mal_alpha)
    computes = {name: CLASS_LOSSES[family.class_loss][0], "bbox": terms.l1, "giou": terms.box}
    computes |= {"fgl": localization, "ddf": distillation} if family.has_bins else {}
    scored_by = [Term(f"loss_{key}", getattr(config, f"weight_loss_{key}"), computes[key]) for key in computes]
    scored_by[0] = scored_by[0]._replace(numbers=(alpha, config.focal_loss_gamma))
    focal = (config.matcher_alpha, config.matcher_gamma) if config.use_focal_loss else None
    costs = Costs(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost, focal, overlap)
    return Recipe(family, scored_by, costs, box, backend, merges=family.merges and config.use_dense_one_to_one)


def _rt_detr_parts(family: Family, config: Any, logits: Tensor, boxes: Tensor, more: dict[str, Any]) -> list[Layers]:
    """Also the encoder's proposals, and the denoising queries, which come first in each layer. D-FINE clamps boxes."""
    # Without auxiliary losses, DEIMv2 matches the denoising queries like any others.
    meta = more.get("denoising_meta_values") if config.auxiliary_loss or not family.merges else None
    noisy, clamped = meta["dn_num_split"][0] if meta else 0, lambda x: x.clamp(0, 1) if family.has_bins else x
    logits, boxes = logits[None, :, noisy:], boxes[None, :, noisy:]
    if not config.auxiliary_loss:
        return [Layers(logits, clamped(boxes), [""])]
    # D-FINE has one output of logits and boxes more than of distributions. transformers pairs them from the first.
    depth = more["predicted_corners" if family.has_bins else "outputs_class"].shape[1]

    def split(name: str) -> Sequence[Tensor]:
        """The denoising queries of each layer, and the other queries of each layer but the last. Layers come first."""
        denoising, others = more[name].transpose(0, 1).split((noisy, more[name].shape[2] - noisy), 2)
        return denoising[:depth], others[: depth - 1]

    (noisy_logits, layer_logits), (noisy_boxes, layer_boxes) = split("outputs_class"), split("outputs_coord")
    logits = torch.cat((logits, layer_logits, more["enc_topk_logits"][None]))
    boxes = clamped(torch.cat((boxes, layer_boxes, more["enc_topk_bboxes"][None])))
    parts = [Layers(logits, boxes, ["", *(f"_aux_{layer}" for layer in range(depth))])]
    if meta:
        denoising = Denoising(meta["dn_positive_idx"], meta["dn_num_group"])
        parts.append(Layers(noisy_logits, clamped(noisy_boxes), [f"_dn_{layer}" for layer in range(depth)], denoising))
    if family.has_bins:
        sides, references = split("predicted_corners")[::-1], split("initial_reference_points")[::-1]
        last = more["predicted_corners"][:, -1], more["outputs_class"][:, -1]
        scale, offsets = abs(config.reg_scale), bin_offsets(last[0], abs(config.reg_scale * config.up))
        for n, part in enumerate(parts):
            span, queries = (terms.ALL, slice(noisy)) if part.denoising else (slice(1, depth), slice(noisy, None))
            teacher = last[0][:, queries], last[1][:, queries]
            bins = Distributions(sides[n], references[n], scale, offsets, span, span, teacher)
            parts[n] = part._replace(distributions=bins)
    return parts


def _auxiliary_outputs(part: Layers) -> list[dict[str, Tensor]]:
    layers = zip(part.suffixes, part.logits, part.boxes, strict=True)
    found = [{"logits": logits, "pred_boxes": boxes} for suffix, logits, boxes in layers if suffix not in ("", "_enc")]
    if (bins := part.distributions) and bins.teacher:
        names = "pred_corners", "ref_points", "teacher_corners", "teacher_logits"
        for outputs, *own in zip(found, bins.sides, bins.references, strict=False):
            outputs |= zip(names, (*own, *bins.teacher), strict=True)
    return found


def loss(
    family: Family,
    kinds: tuple[Overlap, Overlap, str],
    logits: Tensor,
    labels: Targets,
    device: Any,
    pred_boxes: Tensor,
    config: Any,
    *rest: Any,
    **more: Any,
) -> Any:
    """From `logits` on, it has the arguments and the result of transformers' own. `kinds` ends in the backend."""
    objects, more = gather_objects(labels, "class_labels", logits), more | dict(zip(_POSITIONAL, rest, strict=False))
    dtypes = {objects.boxes.dtype, pred_boxes.dtype}
    if len(dtypes) > 1 and not (torch.is_autocast_enabled(pred_boxes.device.type) and dtypes <= _AUTOCAST_DTYPES):
        raise ValueError(f"the labels' boxes are {objects.boxes.dtype}, but the model's are {pred_boxes.dtype}")
    parts = (_rt_detr_parts if family.denoises else _detr_parts)(family, config, logits, pred_boxes, more)
    recipe = (_rt_detr_recipe if family.denoises else _detr_recipe)(family, config, *kinds)
    products, by_layer = set_loss(parts, objects, recipe, weighted=family.denoises)
    return products.sum(), by_name(by_layer), _auxiliary_outputs(parts[0]) if config.auxiliary_loss else None
