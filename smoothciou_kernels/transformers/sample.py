"""A sample batch on which to compare our loss with that of the installed transformers."""

from typing import Any

import torch
from torch import Tensor

from .._adapters.verify import uniform_source
from ..detection.queries.families import Family

_QUERIES = 6  # in each of LW-DETR's groups
_COUNTS = (2, 0, 8, 1)  # an empty image, and one with more objects than queries
_DENOISING_GROUPS = 2


def trial(loss: Any, config: Any, family: Family, device: torch.device) -> tuple[dict[str, Tensor], list[Tensor]]:
    uniform = uniform_source(device, torch.promote_types(torch.get_default_dtype(), torch.float32))

    def predictions(*shape: int) -> list[Tensor]:
        classes = config.num_labels + (family.class_loss == "softmax")
        return [uniform(-4, 1, *shape, classes).requires_grad_(), uniform(0.2, 0.6, *shape, 4).requires_grad_()]

    labels = [
        {"class_labels": uniform(0, config.num_labels, count).long(), "boxes": uniform(0.2, 0.6, count, 4)}
        for count in _COUNTS
    ]
    images, layers = len(labels), getattr(config, "decoder_layers", 1)
    options: dict[str, Any] = {}
    if family.denoises:
        group = 2 * max(_COUNTS)  # each object has a positive and a negative query
        noisy, starts = _DENOISING_GROUPS * group, group * torch.arange(_DENOISING_GROUPS, device=device)[:, None]
        near = [(starts + torch.arange(count, device=device)).flatten() for count in _COUNTS]
        meta = {"dn_positive_idx": near, "dn_num_group": _DENOISING_GROUPS, "dn_num_split": [noisy, _QUERIES]}
        queries, more = noisy + _QUERIES, predictions(images, _QUERIES)
        options = {"enc_topk_logits": more[0], "enc_topk_bboxes": more[1], "denoising_meta_values": meta}
        if family.has_bins:
            more.append(uniform(-4, 4, images, layers, queries, 4 * (config.max_num_bins + 1)).requires_grad_())
            references = uniform(0.1, 0.6, images, layers, queries, 4)
            options |= {"predicted_corners": more[2], "initial_reference_points": references}
            layers += 1
        last, earlier = predictions(images, queries), predictions(images, layers, queries)
    else:
        queries = _QUERIES * getattr(config, "group_detr", 1)
        last, earlier, more = predictions(images, queries), predictions(layers, images, queries), []
        if family.has_groups:  # LW-DETR also scores its encoder's proposals
            earlier += predictions(images, queries)
    total, terms, _ = loss(last[0], labels, device, last[1], config, *earlier, **options)
    return {**terms, "loss": total}, [*last, *earlier, *more]
