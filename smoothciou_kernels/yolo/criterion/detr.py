"""Ultralytics' RT-DETR: reads its outputs and its criterion's numbers, and passes them to the set loss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from ultralytics import utils
from ultralytics.models.utils import loss as their_loss
from ultralytics.models.utils import ops as their_ops
from ultralytics.utils.loss import FocalLoss, VarifocalLoss

from ..._adapters.scanner import Scan, is_plain, methods, reached
from ..._adapters.verify import compare, uniform_source
from ...core import backends
from ...core.box_term import BoxTerm
from ...core.roles import MATCH
from ...detection.queries import terms
from ...detection.queries.families import FAMILIES
from ...detection.queries.matcher import Costs, Denoising, Overlap
from ...detection.queries.objects import Objects
from ...detection.queries.outputs import in_pixels
from ...detection.queries.set_loss import Layers, Recipe, set_loss
from ...detection.queries.terms import Term
from ...kinds import Pair, ranks
from .. import compat
from ..errors import UnsupportedError, mismatch_error
from ..options import LossSettings
from ..releases import ULTRALYTICS
from .live import LiveLoss

_CLASSES = (their_loss.RTDETRDetectionLoss, their_ops.HungarianMatcher, FocalLoss, VarifocalLoss)
_SOLVER = "_assignment_solver"  # where Ultralytics keeps the solver that its first call has picked
_EPS = 1e-7  # Ultralytics adds it to areas. They are fractions of the image, so it matters for small boxes.


@ranks
def _their_iou_loss(pair: Pair) -> Tensor:
    return 1 - pair.iou * pair.union / (pair.union + _EPS)


@ranks
def _their_giou_loss(pair: Pair) -> Tensor:
    return _their_iou_loss(pair) + 1 - (pair.union + _EPS) / (pair.hull_w * pair.hull_h + _EPS)


class _Theirs(BoxTerm):
    """One of those two. Only Triton fuses them, since the extension holds only the built-in kinds."""

    def __call__(self, pred: Tensor, target: Tensor, box_format: str, reduction: str, backend: str, **mask: Any) -> Any:  # type: ignore[override]
        is_fused = backends.choose(backend, pred.device).name == "triton"
        return super().__call__(pred, target, box_format, reduction, backend if is_fused else "reference", **mask)

    def overlap(self, boxes1: Tensor, boxes2: Tensor, box_format: str, backend: str) -> Tensor:
        if backends.choose(backend, boxes1.device).name == "triton":
            return super().overlap(boxes1, boxes2, box_format, backend)
        planes = boxes1.movedim(-1, 0).contiguous().movedim(0, -1)  # so that each op runs along the queries
        return their_loss.bbox_iou(planes, boxes2, xywh=True, GIoU=self is _GIOU.term)[..., 0]


_IOU, _GIOU = _Theirs.checked(_their_iou_loss, {}), Overlap(_Theirs.checked(_their_giou_loss, {}))


def _recipe(stock: Any, has_objects: bool, box: Overlap, overlap: Overlap, backend: str) -> Recipe:
    gain, matcher, cost = stock.loss_gain, stock.matcher, stock.matcher.cost_gain
    classes = Term("loss_class", gain["class"], terms.varifocal, (stock.vfl.alpha, stock.vfl.gamma, False))
    if not has_objects:  # an alpha of 0 turns the balancing off
        classes = classes._replace(compute=terms.focal, numbers=(float(stock.fl.alpha) or -1.0, stock.fl.gamma))
    scored_by = [classes, Term("loss_bbox", gain["bbox"], terms.l1), Term("loss_giou", gain["giou"], terms.box)]
    focal = (matcher.alpha, matcher.gamma) if matcher.use_fl else None
    costs = Costs(cost["class"], cost["bbox"], cost["giou"], focal, overlap)
    return Recipe(FAMILIES["RTDETRDetectionLoss"], scored_by, costs, box, backend, iou=_IOU)


def _set_loss(
    stock: Any,
    kinds: tuple[Overlap, Overlap, str],
    preds: tuple[Tensor, Tensor],
    batch: dict[str, Any],
    dn_bboxes: Any = None,
    dn_scores: Any = None,
    dn_meta: dict[str, Any] | None = None,
) -> dict[str, Tensor]:
    """From `preds` on, it has the arguments and the result of `stock`. `kinds` ends in the backend."""
    objects = Objects(batch["cls"].long(), batch["bboxes"].float(), batch["gt_groups"], preds[1].shape[3])
    parts = {}
    for ending, both in ({"": preds} | ({"_dn": (dn_bboxes, dn_scores)} if dn_meta else {})).items():
        boxes, logits = ((values if stock.aux_loss else values[-1:]).float() for values in both)
        denoising = Denoising(*compat.denoising_groups(dn_meta)) if dn_meta and ending else None
        counts = map(len, denoising.positives) if denoising else (min(n, boxes.shape[2]) for n in objects.counts)
        suffixes = [f"{ending}{n}" for n in range(len(boxes))]
        parts[ending] = Layers(logits, boxes, suffixes, denoising, divisor=sum(counts))
    _, by_layer = set_loss([*parts.values()], objects, _recipe(stock, any(objects.counts), *kinds))

    losses = {}
    for ending, part in parts.items():
        *earlier, last = (by_layer[suffix] for suffix in part.suffixes)
        for name in last:
            losses[name + ending] = last[name]
            if stock.aux_loss:
                losses[f"{name}_aux{ending}"] = torch.stack([layer[name] for layer in earlier]).sum()
    return losses if dn_meta else losses | dict.fromkeys((f"{name}_dn" for name in losses), preds[1].new_zeros(()))


def _sample_step(criterion: Any, classes: int) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Three layers and denoising queries, on images with two objects, none, and more objects than queries."""
    uniform, counts, queries = uniform_source(), [2, 0, 7], 6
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
        self.scan: Scan | None = None
        self.is_fused()
        ours = partial(_sample_step, partial(_set_loss, stock, (_GIOU, _GIOU, "reference")), stock.nc)
        if found := compare(ours, partial(_sample_step, stock, stock.nc), torch.device("cpu")):
            raise mismatch_error(f"RT-DETR's loss differs from ours ({found})")

    def is_fused(self) -> bool:
        """There is no slower criterion to fall back on, so this raises for what would be ignored."""
        self.live.settings.check_for_rt_detr()
        stock = self.stock
        if not (self.scan and self.scan.is_current()):
            code = methods(*(base for cls in _CLASSES for base in cls.__mro__))
            code = reached(ULTRALYTICS, code, ("ultralytics.utils.torch_utils.",))
            self.scan = Scan(ULTRALYTICS, [place for place in code if place != (utils.ops, _SOLVER)])
        solver = getattr(utils.ops, _SOLVER, None)
        replaced = self.scan.replaced + ([] if solver is None or ULTRALYTICS.owns(solver) else [_SOLVER])
        parts: list[Any] = [stock, stock.matcher, stock.fl, stock.vfl]
        if replaced or stock.use_uni_match or tuple(map(type, parts)) != _CLASSES or not all(map(is_plain, parts)):
            raise UnsupportedError(
                f"RT-DETR's criterion has been modified{''.join(f' ({edit})' for edit in replaced)}, and ours would "
                "ignore that. Only numbers may be changed, such as loss_gain, matcher.cost_gain and vfl.alpha. Pass "
                "your own box loss as kind=my_function."
            )
        if self.scan.unknown and self.live.settings.scope == "auto":
            files = " and ".join(sorted(file for file in self.scan.files if not ULTRALYTICS.is_published(file)))
            raise UnsupportedError(
                f"{files} may have been edited, and ours would replace RT-DETR's loss there. If you have not edited "
                "that loss or its matcher, set scope='criterion'."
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

    def loss(self, preds: Any, batch: dict[str, Any], *denoising: Any, **named: Any) -> dict[str, Tensor]:
        self.is_fused()
        self.live.calls += 1
        settings, size = self.live.settings, self.arguments.imgsz
        # RT-DETR's images are squares, and its criterion does not see them.
        placed = partial(in_pixels, size=max(size) if isinstance(size, list | tuple) else size, logits=preds[1][0])
        term = self.live.box_terms[0].with_mean(self.running_mean)
        box = _GIOU if settings.kind == "giou" else placed(term, moves=torch.is_grad_enabled())
        overlap = _GIOU if settings.match_with is None else placed(self.live.rankings[MATCH])
        with self.live.step(None, batch), torch.autocast(preds[0].device.type, enabled=False):
            return _set_loss(self.stock, (box, overlap, settings.backend), preds, batch, *denoising, **named)
