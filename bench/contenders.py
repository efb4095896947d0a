"""What is timed in one case of the op's benchmark: forward and backward of a summed loss."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smoothciou_kernels import backends, box_loss, box_loss_and_grad

from . import boxes, eager

UNMASKED_SHARE = 0.015
GAIN = 7.5  # YOLO's. Real training scales its loss, so the upstream gradient is not 1.
SETTINGS = {"wiou_v3": {"running_mean": 0.4}, "mpdiou": {"image_diagonal": 905.0}}  # those without a default
_ROTATED_BYTES = 256 << 20  # several times any cache
_SMALL_ROWS = 20_000  # a batch this small has just been computed, and is in the cache in real use too


class Case(NamedTuple):
    rows: int
    kind: str = "smooth_ciou"
    dtype: str = "float32"
    masked: bool = False  # as in YOLO: xyxy, weighted, and few rows count
    peers: bool = False  # whether torch.compile runs too, which takes long to start

    def __str__(self) -> str:
        return f"{self.kind}, {self.rows:,} boxes, {self.dtype}" + (", 1.5% unmasked" if self.masked else "")


class Batch(NamedTuple):
    pred: Tensor
    target: Tensor
    weight: Tensor | None
    mask: Tensor | None


Step = Callable[[Batch], tuple[Tensor, Tensor | None]]
RowLosses = Callable[[Tensor, Tensor], Tensor]


def options_of(case: Case, batch: Batch) -> dict[str, Any]:
    box_format = "xyxy" if case.masked else eager.BOX_FORMATS[case.kind]
    rows = {"reduction": "sum", "weight": batch.weight, "mask": batch.mask}
    return {"box_format": box_format, "kind": case.kind, **rows, **SETTINGS.get(case.kind, {})}


def batches(case: Case, pool: Tensor, device: torch.device) -> list[Batch]:
    """Copies of one batch, enough that a large one has left the cache when its turn comes again."""
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, case.dtype)
    target = pool[torch.randint(len(pool), (min(case.rows, 1 << 18),), generator=generator)]
    box_format = options_of(case, Batch(pool, pool, None, None))["box_format"]
    pred, target = (
        boxes.as_format(part, box_format).to(device, dtype).repeat(-(-case.rows // len(part)), 1)[: case.rows]
        for part in (boxes.scattered(target, generator), target)
    )
    weight = torch.rand(case.rows, generator=generator).to(device) if case.masked else None
    mask = (torch.rand(case.rows, generator=generator) < UNMASKED_SHARE).to(device) if case.masked else None
    copies = 1 if case.rows <= _SMALL_ROWS else -(-_ROTATED_BYTES // (2 * pred.nbytes))
    return [Batch(pred.clone().requires_grad_(), target.clone(), weight, mask) for _ in range(copies)]


def rotating(step: Step, copies: list[Batch]) -> Callable[[], tuple[Tensor, Tensor | None]]:
    turn = itertools.cycle(copies)
    return lambda: step(next(turn))


def _with_backward(loss_of: Callable[[Batch], Tensor]) -> Step:
    def step(batch: Batch) -> tuple[Tensor, Tensor | None]:
        loss = loss_of(batch)
        (GAIN * loss).backward()
        grad, batch.pred.grad = batch.pred.grad, None
        return loss, grad

    return step


def _summed(row_losses: RowLosses, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    if pred.dtype is not torch.float32:  # areas overflow in float16
        pred, target = pred.float(), target.float()
    rows = row_losses(pred, target)
    return rows.sum() if weight is None else (rows * weight).sum()


def _peer(row_losses: RowLosses, **compiled: Any) -> Step:
    total: Callable[..., Tensor] = partial(_summed, row_losses)
    total = torch.compile(total, fullgraph=True, dynamic=False, **compiled) if compiled else total

    def loss_of(batch: Batch) -> Tensor:
        if compiled.get("mode") == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        if batch.mask is None or batch.weight is None:
            return total(batch.pred, batch.target, None)
        rows = batch.mask.nonzero().squeeze(1)
        return total(batch.pred[rows], batch.target[rows], batch.weight[rows])

    return _with_backward(loss_of)


def peers(case: Case, batch: Batch) -> dict[str, Step]:
    box_format, settings = options_of(case, batch)["box_format"], SETTINGS.get(case.kind, {})

    def plain(pred: Tensor, target: Tensor) -> Tensor:
        return eager.row_losses(pred.unbind(1), target.unbind(1), case.kind, box_format, **settings)

    def transposed(pred: Tensor, target: Tensor) -> Tensor:
        return eager.row_losses(
            pred.T.contiguous().unbind(), target.T.contiguous().unbind(), case.kind, box_format, **settings
        )

    found = {"eager": _peer(plain)}
    if case.peers:
        torch.compiler.reset()
        found["compile"] = _peer(plain, mode="default")
        found["compile, transposed"] = _peer(transposed, mode="default")
        if batch.pred.is_cuda:
            found["compile, reduce-overhead"] = _peer(plain, mode="reduce-overhead")
    names = {"giou": "generalized", "diou": "distance", "ciou": "complete"}
    if case.kind in names and importlib.util.find_spec("torchvision"):
        import torchvision.ops

        found["torchvision"] = _peer(getattr(torchvision.ops, f"{names[case.kind]}_box_iou_loss"))
    if case.kind in ("iou", *names) and importlib.util.find_spec("ultralytics"):
        from ultralytics.utils.metrics import bbox_iou

        flags = {flag: flag.lower() == case.kind for flag in ("GIoU", "DIoU", "CIoU")}
        found["ultralytics"] = _peer(lambda pred, target: 1 - bbox_iou(pred, target, xywh=False, **flags).squeeze(1))
    return found


def fused_backends(device: torch.device) -> list[str]:
    details = {name: backends()[name].devices.get(str(device)) for name in ("triton", "native")}
    return [name for name, detail in details.items() if detail and "interpreted" not in detail]


def ours(case: Case, batch: Batch) -> dict[str, Step]:
    found: dict[str, Step] = {}
    for backend in fused_backends(batch.pred.device):
        loss, both = (partial(f, backend=backend, **options_of(case, batch)) for f in (box_loss, box_loss_and_grad))
        found[backend] = _with_backward(partial(_on_boxes, loss))
        found[f"{backend}, loss_and_grad"] = partial(_on_boxes, both)
    return found


def _on_boxes(function: Callable[..., Any], batch: Batch) -> Any:
    return function(batch.pred, batch.target)


def bytes_moved(batch: Batch) -> int:
    """The least that a loss and its gradient can move: both boxes in, one gradient out."""
    if batch.mask is None:
        return 3 * batch.pred.nbytes
    return batch.mask.nbytes + batch.pred.nbytes + int(batch.mask.sum()) * (2 * batch.pred[0].nbytes + 4)


def limits(copies: list[Batch]) -> dict[str, Callable[[], object]]:
    """Autograd's own cost, and a copy into fresh memory that moves as many bytes as `bytes_moved`."""
    size, device = bytes_moved(copies[0]) // 2, copies[0].pred.device
    sources = itertools.cycle([torch.ones(size, dtype=torch.uint8, device=device) for _ in copies])
    floor = rotating(_with_backward(lambda batch: batch.pred.sum()), copies)
    return {"limit: sum().backward()": floor, "limit: copy": lambda: next(sources).clone()}
