"""One row for each loss function of transformers. A row reads the config and that function's arguments."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ..detection.queries import distributions, terms
from ..detection.queries.matcher import Costs, Matches, Objects, PairFunction, denoising_matches, match, merged_matches
from ..detection.queries.set_loss import Layers, Term, box_term


class Step(NamedTuple):
    config: Any
    objects: Objects
    logits: Tensor  # of the last layer
    boxes: Tensor
    overlap: PairFunction | None  # replaces GIoU in the matcher
    backend: str


class Reading(NamedTuple):
    parts: list[Layers]  # the first holds the last layer, and then those of `auxiliary_outputs`
    extras: Sequence[dict[str, Tensor]] = ()  # further entries of each of the `auxiliary_outputs`


def processes() -> tuple[int, int]:
    """How many train together under accelerate, and under torch. Asking accelerate for its state would create one."""
    accelerate = sys.modules.get("accelerate")
    return (
        accelerate.PartialState().num_processes if accelerate and accelerate.PartialState._shared_state else 1,
        distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1,
    )


def _divisor(count: int, sharing: int, device: torch.device) -> Tensor | int:
    """Among several processes, the sum of their counts divided by `sharing`."""
    if sharing == 1:
        return max(count, 1)
    distributed.all_reduce(total := torch.full((), float(count), device=device))
    return (total / sharing).clamp(min=1)


def _decoder_layers(step: Step, outputs_class: Any, outputs_coord: Any) -> tuple[list[Tensor], list[Tensor], list[str]]:
    """The last layer and then the auxiliary ones, ready for `torch.cat`, and their suffixes."""
    if not step.config.auxiliary_loss:
        return [step.logits[None]], [step.boxes[None]], [""]
    suffixes = ["", *(f"_{layer}" for layer in range(len(outputs_class) - 1))]
    return [step.logits[None], outputs_class[:-1]], [step.boxes[None], outputs_coord[:-1]], suffixes


def _detr_terms(config: Any, class_weight: float, class_loss: Any, softmax: bool = False) -> list[Term]:
    return [
        Term("loss_ce", class_weight, class_loss),
        Term("loss_bbox", config.bbox_loss_coefficient, terms.l1),
        Term("loss_giou", config.giou_loss_coefficient, box_term),
        Term("cardinality_error", 0, partial(terms.cardinality_error, softmax)),
    ]


def _detr(softmax: bool, step: Step, outputs_class: Any = None, outputs_coord: Any = None, **_: Any) -> Reading:
    config, objects = step.config, step.objects
    *outputs, suffixes = _decoder_layers(step, outputs_class, outputs_coord)
    logits, boxes = map(torch.cat, outputs)
    costs = Costs(config.class_cost, config.bbox_cost, config.giou_cost, None if softmax else (0.25, 2), step.overlap)
    matches = match(logits, boxes, objects, costs, step.backend)
    loss = partial(terms.softmax, config.eos_coefficient) if softmax else partial(terms.focal, config.focal_alpha, 2)
    # transformers takes the mean over processes, and then divides by their number again.
    divisor = _divisor(len(objects.classes), processes()[0] ** 2, boxes.device)
    scored_by = _detr_terms(config, 1, loss, softmax)
    return Reading([Layers(logits, boxes, objects, matches, divisor, scored_by, suffixes, step.backend)])


def _lw_detr(
    step: Step,
    outputs_class: Any = None,
    outputs_coord: Any = None,
    enc_outputs_class: Any = None,
    enc_outputs_coord: Any = None,
    **_: Any,
) -> Reading:
    """Also scores the encoder's proposals. The queries form groups, and each group is matched on its own."""
    config, objects, groups = step.config, step.objects, step.config.group_detr
    all_logits, all_boxes, suffixes = _decoder_layers(step, outputs_class, outputs_coord)
    logits, boxes = torch.cat([*all_logits, enc_outputs_class[None]]), torch.cat([*all_boxes, enc_outputs_coord[None]])
    costs = Costs(config.class_cost, config.bbox_cost, config.giou_cost, (0.25, 2), step.overlap)
    matches = match(logits, boxes, objects, costs, step.backend, groups)
    divisor = _divisor(len(objects.classes) * groups, processes()[1], boxes.device)
    scored_by = _detr_terms(config, config.class_loss_coefficient, partial(terms.iou_aware, config.focal_alpha))
    return Reading([Layers(logits, boxes, objects, matches, divisor, scored_by, [*suffixes, "_enc"], step.backend)])


def _rt_detr(
    step: Step, outputs_class: Any = None, outputs_coord: Any = None, *, depth: int | None = None, **outputs: Any
) -> Reading:
    """Also scores the encoder's proposals, and the denoising queries, which come first in each layer.

    With `depth`, only that many of the decoder's outputs are used.
    """
    config, objects, meta = step.config, step.objects, outputs.get("denoising_meta_values")
    noisy, divisor = meta["dn_num_split"][0] if meta else 0, max(len(objects.classes), 1)
    logits, boxes = step.logits[None, :, noisy:], step.boxes[None, :, noisy:]
    if config.auxiliary_loss:
        (noisy_logits, layer_logits), (noisy_boxes, layer_boxes) = (
            _split(values, noisy, depth) for values in (outputs_class, outputs_coord)
        )
        logits = torch.cat((logits, layer_logits, outputs["enc_topk_logits"][None]))
        boxes = torch.cat((boxes, layer_boxes, outputs["enc_topk_bboxes"][None]))
    focal = (config.matcher_alpha, config.matcher_gamma) if config.use_focal_loss else None
    costs = Costs(config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost, focal, step.overlap)
    varifocal = partial(terms.varifocal, config.focal_loss_alpha, config.focal_loss_gamma)
    scored_by = [
        Term("loss_vfl", config.weight_loss_vfl, varifocal),
        Term("loss_bbox", config.weight_loss_bbox, terms.l1),
        Term("loss_giou", config.weight_loss_giou, box_term),
    ]
    matches = match(logits, boxes, objects, costs, step.backend)
    suffixes = ["", *(f"_aux_{layer}" for layer in range(len(logits) - 1))]
    parts = [Layers(logits, boxes, objects, matches, divisor, scored_by, suffixes, step.backend)]
    if config.auxiliary_loss and meta:
        matches = denoising_matches(noisy_boxes, objects, meta["dn_positive_idx"], meta["dn_num_group"])
        divisor, suffixes = divisor * meta["dn_num_group"], [f"_dn_{layer}" for layer in range(len(noisy_boxes))]
        parts.append(Layers(noisy_logits, noisy_boxes, objects, matches, divisor, scored_by, suffixes, step.backend))
    return Reading(parts)


def _split(outputs: Tensor, noisy: int, depth: int | None = None) -> tuple[Tensor, Tensor]:
    """The denoising queries of each layer, and the other queries of each layer but the last. Layers come first."""
    denoising, others = outputs.transpose(0, 1).split((noisy, outputs.shape[2] - noisy), 2)
    return denoising[:depth], others[: (depth or len(others)) - 1]


def _d_fine(is_deim: bool, step: Step, outputs_class: Any = None, outputs_coord: Any = None, **outputs: Any) -> Reading:
    """RT-DETR's loss on clamped boxes, with two more terms. DEIM has another class term, and merges the matches."""
    config, step, depth = step.config, step._replace(boxes=step.boxes.clamp(0, 1)), None
    if config.auxiliary_loss:
        # There is one output of logits and boxes more than of distributions. transformers pairs them from the first.
        outputs_coord, depth = outputs_coord.clamp(0, 1), outputs["predicted_corners"].shape[1]
        outputs["enc_topk_bboxes"] = outputs["enc_topk_bboxes"].clamp(0, 1)
    elif is_deim:  # transformers then matches the denoising queries like any others
        outputs["denoising_meta_values"] = None
    matched, *denoised = parts = _rt_detr(step, outputs_class, outputs_coord, depth=depth, **outputs).parts
    if is_deim:
        alpha = 1 if config.mal_alpha is None else config.mal_alpha
        mal = Term(
            "loss_mal", config.weight_loss_mal, partial(terms.matchability_aware, alpha, config.focal_loss_gamma)
        )
        for part in parts:
            part.terms = [mal, *part.terms[1:]]
        if config.use_dense_one_to_one:  # only the class term keeps each layer's own matches
            merged = merged_matches(matched.boxes, matched.matches)
            matched = replace(matched, matches=merged, divisor=max(merged.objects.shape[1], 1), terms=matched.terms[1:])
            parts[0].terms = [mal]
            parts.insert(1, matched)
    if not config.auxiliary_loss:
        return Reading(parts)

    noisy = denoised[0].boxes.shape[2] if denoised else 0
    noisy_sides, sides = _split(outputs["predicted_corners"], noisy)
    noisy_references, references = _split(outputs["initial_reference_points"], noisy)
    last = outputs["predicted_corners"][:, -1], outputs_class[:, -1]
    noisy_teacher, teacher = [values[:, :noisy] for values in last], [values[:, noisy:] for values in last]
    for part in denoised:
        part.terms = [*part.terms, *_d_fine_terms(config, noisy_sides, noisy_references, *noisy_teacher)]
    if len(sides):
        parts.append(_auxiliary_layers(matched, _d_fine_terms(config, sides, references, *teacher)))
    names = "pred_corners", "ref_points", "teacher_corners", "teacher_logits"
    layers = zip(sides, references, strict=True)
    return Reading(parts, [dict(zip(names, (*layer, *teacher), strict=True)) for layer in layers])


def _d_fine_terms(config: Any, sides: Tensor, references: Tensor, *teacher: Any) -> list[Term]:
    scale, bound = abs(config.reg_scale), abs(config.reg_scale * config.up)
    return [
        Term("loss_fgl", config.weight_loss_fgl, partial(distributions.localization, sides, references, scale, bound)),
        Term("loss_ddf", config.weight_loss_ddf, partial(distributions.distillation, sides, *teacher)),
    ]


def _auxiliary_layers(part: Layers, scored_by: list[Term]) -> Layers:
    """The part without the last layer, which comes first in it, and without the encoder's proposals."""
    matches = Matches(part.rows[1:-1] - part.boxes.shape[1:3].numel(), part.matches.objects[1:-1])
    logits, boxes, suffixes = part.logits[1:-1], part.boxes.detach()[1:-1], part.suffixes[1:-1]
    return replace(part, logits=logits, boxes=boxes, matches=matches, terms=scored_by, suffixes=suffixes)


class Family(NamedTuple):
    models: str
    read: Callable[..., Reading]  # takes a `Step`, and then the loss function's arguments after `config`
    softmax: bool = False  # the logits have one more class, the background
    denoises: bool = False  # images come before layers in its outputs, and its `loss_dict` includes the weights


FAMILIES = {
    "ForObjectDetectionLoss": Family("DETR, YOLOS, Table Transformer", partial(_detr, True), softmax=True),
    "DeformableDetrForObjectDetectionLoss": Family(
        "Conditional DETR, Deformable DETR, DAB-DETR", partial(_detr, False)
    ),
    "LwDetrForObjectDetectionLoss": Family("LW-DETR, RF-DETR", _lw_detr),
    "RTDetrForObjectDetectionLoss": Family("RT-DETR, RT-DETRv2", _rt_detr, denoises=True),
    "DFineForObjectDetectionLoss": Family("D-FINE", partial(_d_fine, False), denoises=True),
    "Deimv2ForObjectDetectionLoss": Family("DEIMv2", partial(_d_fine, True), denoises=True),
}


def family_of(model: Any) -> Family:
    """By the model's loss function or, if the user has replaced that, by the one that transformers maps it to."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    # transformers also maps detectors that cannot be trained, such as OWL-ViT. They never call their loss function.
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in type(model).__mro__ if "forward" in vars(base)]
    if any(inspect.isfunction(forward) and "loss_function" in forward.__code__.co_names for forward in forwards):
        for function in (model.loss_function, LOSS_MAPPING.get(getattr(model, "loss_type", ""))):
            if (name := getattr(getattr(function, "stock", function), "__name__", "")) in FAMILIES:
                return FAMILIES[name]
    raise TypeError(
        f"cannot patch {type(model).__name__}. The supported transformers models are the ForObjectDetection classes of "
        f"{', '.join(family.models for family in FAMILIES.values())}. If your model wraps one, patch the inner model."
    )
