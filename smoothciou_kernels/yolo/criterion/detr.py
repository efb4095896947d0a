"""Ultralytics' RT-DETR: reads its outputs and its criterion's numbers, and passes them to the set loss."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.models.utils import loss as their_loss
from ultralytics.models.utils import ops as their_ops
from ultralytics.utils.loss import FocalLoss, VarifocalLoss

from ..._adapters import scanner
from ..._adapters.verify import compare
from ...core import backends
from ...core.roles import MATCH
from ...detection.queries import terms
from ...detection.queries.matcher import Costs, Objects, PairFunction, denoising_matches, match
from ...detection.queries.set_loss import Layers, Term, box_term, set_loss
from ...functional import box_loss
from ...kinds import Pair
from .. import compat
from ..errors import UnsupportedError, mismatch_error
from ..options import LossSettings
from ..releases import ULTRALYTICS
from .live import LiveLoss

_CLASSES = (their_loss.RTDETRDetectionLoss, their_ops.HungarianMatcher, FocalLoss, VarifocalLoss)
_EPS = 1e-7  # Ultralytics adds it to areas. They are fractions of the image, so it matters for small boxes.


def _their_iou_loss(pair: Pair) -> Tensor:
    return 1 - pair.iou * pair.union / (pair.union + _EPS)


def _their_giou_loss(pair: Pair) -> Tensor:
    return _their_iou_loss(pair) + 1 - (pair.union + _EPS) / (pair.hull_w * pair.hull_h + _EPS)


def _losses(kind: Any, backend: str, pred: Tensor, target: Tensor, _images: Any = None) -> Tensor:
    if backends.choose(backend, pred.device).name != "triton":  # the extension holds only the built-in kinds
        backend = "reference"
    return box_loss(pred, target, box_format="cxcywh", kind=kind, reduction="none", backend=backend)


def _terms(stock: Any, has_objects: bool) -> list[Term]:
    if has_objects:
        classes = partial(terms.varifocal, stock.vfl.alpha, stock.vfl.gamma, detached=False)
    else:  # an alpha of 0 turns the balancing off
        classes = partial(terms.focal, float(stock.fl.alpha) or -1.0, stock.fl.gamma)
    computes = {"class": classes, "bbox": terms.l1, "giou": box_term}
    return [Term(f"loss_{name}", stock.loss_gain[name], compute) for name, compute in computes.items()]


def _set_loss(
    stock: Any,
    backend: str,
    box_losses: PairFunction | None,
    overlap: PairFunction | None,
    preds: tuple[Tensor, Tensor],
    batch: dict[str, Any],
    dn_bboxes: Any = None,
    dn_scores: Any = None,
    dn_meta: dict[str, Any] | None = None,
) -> dict[str, Tensor]:
    """From `preds` on, it has the arguments and the result of `stock`. `box_losses` and `overlap` replace GIoU."""
    objects = Objects(batch["cls"], batch["bboxes"].float(), batch["batch_idx"], batch["gt_groups"])
    matcher, gains = stock.matcher, stock.matcher.cost_gain
    focal = (matcher.alpha, matcher.gamma) if matcher.use_fl else None
    costs = Costs(gains["class"], gains["bbox"], gains["giou"], focal, overlap)
    parts = {}
    for ending, (boxes, logits) in ({"": preds} | ({"_dn": (dn_bboxes, dn_scores)} if dn_meta else {})).items():
        boxes, logits = (boxes.float(), logits) if stock.aux_loss else (boxes[-1:].float(), logits[-1:])
        if dn_meta and ending:
            matches = denoising_matches(boxes, objects, *compat.denoising_groups(dn_meta))
        else:  # a NaN must reach the loss, since Ultralytics recovers from that
            matches = match(logits.detach().float(), boxes.detach().nan_to_num(), objects, costs, backend)
        count, suffixes = matches.queries.shape[1], [f"{ending}{layer}" for layer in range(len(boxes))]
        part = Layers(logits, boxes, objects, matches, max(count, 1), _terms(stock, count > 0), suffixes, backend)
        part.iou = 1 - _losses(_their_iou_loss, backend, part.pred.detach(), part.target)
        parts[ending] = part
    _, found = set_loss([*parts.values()], box_losses or partial(_losses, _their_giou_loss, backend), weighted=True)

    losses = {}
    for ending, part in parts.items():
        for term in part.terms:
            *earlier, losses[term.name + ending] = (found[term.name + suffix] for suffix in part.suffixes)
            if stock.aux_loss:
                losses[f"{term.name}_aux{ending}"] = torch.stack(earlier).sum()
    return losses if dn_meta else losses | dict.fromkeys((f"{name}_dn" for name in losses), preds[1].new_zeros(()))


def _sample_step(criterion: Any, classes: int) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Three layers and denoising queries, on images with two objects, none, and more objects than queries."""
    generator, counts, queries = torch.Generator().manual_seed(0), [2, 0, 7], 6

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(low, high, generator=generator)

    images = torch.arange(3).repeat_interleave(torch.tensor(counts))
    batch = {"cls": uniform(0, classes, 9).long(), "bboxes": uniform(0.2, 0.6, 9, 4), "batch_idx": images}
    leaves = [
        uniform(low, high, 3, 3, rows, columns).requires_grad_()
        for rows in (queries, 28)
        for low, high, columns in ((0.2, 0.6, 4), (-4, 1, classes))
    ]
    meta = compat.denoising_meta([torch.cat((torch.arange(n), 14 + torch.arange(n))) for n in counts], 2, counts)
    return criterion(leaves[:2], batch | {"gt_groups": counts}, *leaves[2:], meta), leaves


class DetrBranch:
    """Our loss in place of `stock`, an RTDETRDetectionLoss. Its numbers may be edited, and other edits are refused."""

    @torch.inference_mode(False)
    def __init__(self, stock: Any, live: LiveLoss, arguments: Any, device: torch.device) -> None:
        self.stock, self.live, self.arguments = stock, live, arguments
        self.running_mean = torch.ones((), dtype=torch.float32, device=device)
        self.is_fused()
        files = {inspect.getfile(code) for code in (*_CLASSES, their_loss.bbox_iou)}
        if live.settings.scope == "auto" and (edited := [file for file in files if not ULTRALYTICS.is_published(file)]):
            raise UnsupportedError(
                f"{' and '.join(edited)} may have been edited, and ours would replace RT-DETR's loss there. If you "
                "have not edited that loss or its matcher, set scope='criterion'."
            )
        ours = partial(_sample_step, partial(_set_loss, stock, "reference", None, None), stock.nc)
        if found := compare(ours, partial(_sample_step, stock, stock.nc), torch.device("cpu")):
            raise mismatch_error(f"RT-DETR's loss differs from ours ({found})")

    def is_fused(self) -> bool:
        """There is no slower criterion to fall back on, so this raises for what would be ignored."""
        self.live.settings.check_for_rt_detr()
        stock = self.stock
        parts: list[Any] = [stock, stock.matcher, stock.fl, stock.vfl]
        classes = [cls for part in _CLASSES for cls in part.__mro__ if cls not in nn.Module.__mro__]
        methods = [vars(cls)[name] for cls, name in scanner.methods(*classes)]
        functions = [their_loss.bbox_iou, their_ops.bbox_iou, *methods]
        is_plain = tuple(map(type, parts)) == _CLASSES and all(map(scanner.is_plain, parts))
        if stock.use_uni_match or not (is_plain and all(map(ULTRALYTICS.owns, functions))):
            raise UnsupportedError(
                "RT-DETR's criterion has been modified, and ours would ignore that. Only numbers may be changed, such "
                "as loss_gain, matcher.cost_gain and vfl.alpha. Pass your own box loss as kind=my_function."
            )
        return True

    def follow_settings(self, _earlier: LossSettings) -> None:
        self.is_fused()

    def edits(self) -> list[str]:
        return []

    def numbers(self) -> dict[str, Any]:
        stock = self.stock
        found = {"loss_gain": dict(stock.loss_gain), "aux_loss": stock.aux_loss}
        found |= {"matcher.cost_gain": dict(stock.matcher.cost_gain), "matcher.use_fl": stock.matcher.use_fl}
        return found | {
            f"{part}.{name}": float(getattr(getattr(stock, part), name))
            for part in ("matcher", "fl", "vfl")
            for name in ("alpha", "gamma")
        }

    def _in_pixels(self, *boxes: Tensor) -> tuple[list[Tensor], float]:
        """The boxes, and the image's diagonal. RT-DETR's images are squares, and its criterion does not see them."""
        size = self.arguments.imgsz
        side = max(size) if isinstance(size, list | tuple) else size
        return [part * side for part in boxes], side * 2**0.5

    def _box_losses(self, pred: Tensor, target: Tensor, _images: Tensor) -> Tensor:
        if not len(pred):
            return pred.sum(1)  # empty, and still in the graph
        (pred, target), diagonal = self._in_pixels(pred, target)
        term, backend = self.live.box_terms[0].with_mean(self.running_mean), self.live.settings.backend
        term = term.for_batch(pred, target, "cxcywh", backend, moves=torch.is_grad_enabled())
        return term.on_image(diagonal)(pred, target, "cxcywh", "none", backend)

    def _overlap(self, pred: Tensor, target: Tensor, _images: Tensor) -> Tensor:
        (pred, target), diagonal = self._in_pixels(pred, target)
        return self.live.rankings[MATCH].on_image(diagonal).overlap(pred, target, "cxcywh", self.live.settings.backend)

    def loss(self, preds: Any, batch: dict[str, Any], *denoising: Any, **named: Any) -> dict[str, Tensor]:
        self.is_fused()
        self.live.calls += 1
        settings = self.live.settings
        box_losses = None if settings.kind == "giou" else self._box_losses
        overlap = None if settings.match_with is None else self._overlap
        with self.live.step(None, batch), torch.autocast(preds[0].device.type, enabled=False):
            return _set_loss(self.stock, settings.backend, box_losses, overlap, preds, batch, *denoising, **named)
