"""Reads the dict of predictions that DETR and its successors give their criterion, and the size of their images."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.backends.verify import sample
from ...core.box_term import BoxTerm
from ..upload import upload
from .matcher import Denoising, Overlap
from .set_loss import Layers

Outputs = Mapping[str, Any]
# The suffix of each further prediction. One that ends in _ is for a list, whose layers are numbered.
SUFFIXES = {"aux_outputs": "_aux_", "pre_outputs": "_pre", "enc_aux_outputs": "_enc_"}
SUFFIXES |= {"dn_outputs": "_dn_", "dn_aux_outputs": "_dn_", "dn_pre_outputs": "_dn_pre"}


def layers_of(outputs: Outputs, keys: Iterable[str]) -> dict[str, Outputs]:
    """Each layer's own dict, by its suffix."""
    found: dict[str, Outputs] = {}
    for key in keys:
        if (value := outputs.get(key)) is not None:
            suffix = SUFFIXES[key]
            found |= {f"{suffix}{n}": layer for n, layer in enumerate(value)} if suffix[-1] == "_" else {suffix: value}
    return found


def stacked(layers: Sequence[Outputs], key: str) -> Tensor:
    return torch.stack([layer[key] for layer in layers]) if len(layers) > 1 else layers[0][key][None]


def read_outputs(outputs: Outputs, keys: Iterable[str] = SUFFIXES) -> list[Layers]:
    """Neighbours of one shape become one part. The last layer comes first, and denoising queries last."""
    parts, (images, _, classes) = [], outputs["pred_logits"].shape
    layers = sorted(({"": outputs} | layers_of(outputs, keys)).items(), key=lambda item: item[0].startswith("_dn"))
    kinds = {suffix: (suffix.startswith("_dn"), x["pred_logits"].shape, x["pred_boxes"].shape) for suffix, x in layers}
    for (is_denoised, shape, box_shape), group in groupby(layers, lambda item: kinds[item[0]]):
        (suffixes, alike), denoising = zip(*group, strict=True), None
        if box_shape != (images, *shape[1:2], 4) or shape[::2] not in ((images, classes), (images, 1)):
            raise ValueError(
                f"layer {suffixes[0]!r} has pred_logits of shape {tuple(shape)} and pred_boxes of shape "
                f"{tuple(box_shape)}: they must be ({images}, queries, {classes}) and ({images}, queries, 4)"
            )
        if is_denoised:
            meta, nothing = outputs["dn_meta"], [torch.arange(0, device="cpu")] * images  # D-FINE's, with no object
            denoising = Denoising(meta["dn_positive_idx"] or nothing, meta["dn_num_group"] or 1)
        parts.append(Layers(stacked(alike, "pred_logits"), stacked(alike, "pred_boxes"), suffixes, denoising))
    return parts


def pixel_scales(size: Any, images: int, device: torch.device) -> Tensor:
    """(images, 4): each image's width and height, twice. `size` is a side, (height, width), or that for each image."""
    if isinstance(size, Tensor) and not size.is_cpu:
        return size.expand(images, 2).flip(1).repeat(1, 2).to(device, torch.float32)
    sides = np.asarray(size, np.float32)
    if sides.shape not in ((), (2,), (images, 2)) or not ((sides > 0) & (sides < np.inf)).all():
        raise ValueError(f"image_size must be a side or (height, width), in pixels and above 0, not {size!r}")
    return upload(np.tile(np.broadcast_to(sides, (images, 2))[:, ::-1], 2), device)


def check_unit(term: BoxTerm) -> None:
    """Refuses a kind that scores fractions of an image unlike pixels, when the size of the images is not known."""
    pred, target, *_ = sample(16, "cxcywh")
    losses = [
        term.at(0).on_image(141 / unit).on_samples()(pred / unit, target / unit, "cxcywh", "none", "reference")
        for unit in (1, 128)
    ]
    if not torch.allclose(losses[0], losses[1], rtol=1e-2, atol=1e-3):
        raise ValueError(f"{term.kind.name} measures in pixels, so it needs image_size=, such as 640 or (480, 640)")


def in_pixels(term: BoxTerm, size: Any, logits: Tensor, moves: bool = False) -> Overlap:
    """For images of this `size`. Without one they count as squares."""
    scales = pixel_scales(1 if size is None else size, len(logits), logits.device)
    if term.needs_image_size:
        is_number = size is None or isinstance(size, int | float)
        term = term.on_image(math.sqrt(2) * (size or 1) if is_number else scales.amax(0)[:2].norm())
    return Overlap(term, scales, moves)
