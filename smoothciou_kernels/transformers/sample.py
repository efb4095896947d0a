"""A sample batch on which to compare our loss with that of the installed transformers."""

from typing import Any

import torch
from torch import Tensor

from . import families

_QUERIES = 6
_COUNTS = (2, 0, 8, 1)  # an empty image, and one with more objects than queries
_GROUPS = 2


def trial(loss: Any, config: Any, family: Any, device: torch.device) -> tuple[dict[str, Tensor], list[Tensor]]:
    generator = torch.Generator().manual_seed(0)  # leaves the global random state alone
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu").uniform_(low, high, generator=generator).to(device)

    def predictions(*shape: int) -> list[Tensor]:
        classes = config.num_labels + (family is families.detr)
        return [uniform(-4, 1, *shape, classes).requires_grad_(), uniform(0.2, 0.6, *shape, 4).requires_grad_()]

    labels = [
        {"class_labels": uniform(0, config.num_labels, count).long(), "boxes": uniform(0.2, 0.6, count, 4)}
        for count in _COUNTS
    ]
    images, layers, options = len(labels), getattr(config, "decoder_layers", 1), {}
    if family is families.rt_detr:
        group = 2 * max(_COUNTS)  # each object has a positive and a negative query
        noisy, starts = _GROUPS * group, group * torch.arange(_GROUPS, device=device)[:, None]
        near = [(starts + torch.arange(count, device=device)).flatten() for count in _COUNTS]
        meta = {"dn_positive_idx": near, "dn_num_group": _GROUPS, "dn_num_split": [noisy, _QUERIES]}
        last, earlier = predictions(images, noisy + _QUERIES), predictions(images, layers, noisy + _QUERIES)
        proposals = predictions(images, _QUERIES)
        options = {"enc_topk_logits": proposals[0], "enc_topk_bboxes": proposals[1], "denoising_meta_values": meta}
    else:
        last, earlier, proposals = predictions(images, _QUERIES), predictions(layers, images, _QUERIES), []
    total, terms, _ = loss(last[0], labels, device, last[1], config, *earlier, **options)
    return {**terms, "loss": total}, [*last, *earlier, *proposals]
