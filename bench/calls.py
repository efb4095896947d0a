"""Times every public call beside its peer, on many shapes and dtypes. It lists the smallest speed-ups last."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smoothciou_kernels import BoxLoss, SmoothCIoULoss, box_loss, box_loss_and_grad, box_overlap, soft_nms
from smoothciou_kernels.diagnostics.speed import eager

from . import boxes, measure
from .contenders import GAIN

Case = tuple[str, str, measure.Work, measure.Work]  # the call, its input, our work, and the peer's
OVERLAPS = {"iou": "box_iou", "giou": "generalized_box_iou", "diou": "distance_box_iou", "ciou": "complete_box_iou"}
MATRICES = ((1, 1), (30, 7), (900, 100), (1500, 60), (8400, 1), (8400, 6), (3, 5000), (8400, 100))


def _boxes(count: int, box_format: str, dtype: torch.dtype, device: torch.device, objects: int = 4096) -> Tensor:
    """Scattered round so many objects, whose order is the same in each call."""
    centres = boxes.targets(None, torch.Generator().manual_seed(0))[torch.arange(count) % objects]
    return boxes.as_format(boxes.scattered(centres, torch.default_generator), box_format).to(device, dtype)


def _gradient(loss: Callable[[Tensor, Tensor], Tensor], pred: Tensor, target: Tensor) -> Tensor:
    return torch.autograd.grad(GAIN * loss(pred, target), pred)[0]


def overlaps(device: torch.device) -> Iterator[Case]:
    from torchvision import ops

    for dtype, sizes in itertools.product((torch.float32, torch.float64, torch.float16, torch.int64), MATRICES):
        first, second = (_boxes(count, "xyxy", dtype, device) for count in sizes)
        for kind, name in OVERLAPS.items():
            ours = partial(box_overlap, first, second, box_format="xyxy", kind=kind)
            torch.testing.assert_close(
                ours().double(), getattr(ops, name)(first.double(), second.double()), rtol=0, atol=1e-5
            )
            yield f"box_overlap {kind}", f"{dtype} {sizes}", ours, partial(getattr(ops, name), first, second)
    for dtype, sizes in itertools.product((torch.float32, torch.float64), MATRICES[1:3]):
        first, second = (torch.cat((box := _boxes(n, "cxcywh", dtype, device), box[:, :1]), 1) for n in sizes)
        ours = partial(box_overlap, first, second, box_format="cxcywhr")
        yield "box_overlap, oriented", f"{dtype} {sizes}", ours, partial(ops.box_iou, first, second, "cxcywhr")


def losses(device: torch.device) -> Iterator[Case]:
    from torchvision import ops

    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.int64)  # integers are for the target alone
    for dtype, rows in itertools.product(dtypes, (1, 333, 50_000)):
        wide = _boxes(rows, "xyxy", dtype if dtype.is_floating_point else torch.float32, device).repeat(1, 3)
        pred, target = wide[:, 4:8].requires_grad_(), _boxes(rows, "xyxy", dtype, device)  # as a slice of a head
        giou = partial(_gradient, partial(ops.generalized_box_iou_loss, reduction="mean"), pred, target)
        ciou = partial(_gradient, partial(ops.complete_box_iou_loss, reduction="mean"), pred, target)
        loss, case = partial(box_loss, box_format="xyxy", kind="giou"), f"{dtype} {rows}"
        yield "box_loss giou", case, partial(_gradient, loss, pred, target), giou
        yield (
            "box_loss_and_grad ciou",
            case,
            partial(box_loss_and_grad, pred, target, box_format="xyxy", kind="ciou"),
            ciou,
        )
        yield "BoxLoss ciou", case, partial(_gradient, BoxLoss("ciou", box_format="xyxy"), pred, target), ciou
        yield "SmoothCIoULoss", case, *(partial(_gradient, each, pred, target) for each in (SmoothCIoULoss(), eager))  # type: ignore[misc]


def suppressions(device: torch.device) -> Iterator[Case]:
    """OpenCV takes whole pixels, on a CPU. Converting them for it is not timed."""
    import cv2

    for count, (code, method) in itertools.product((10, 300, 3000, 30_000), enumerate(("linear", "gaussian"), 1)):
        corners, scores = _boxes(count, "xyxy", torch.float32, device, 100).round(), torch.rand(count) ** 4
        rectangles = torch.cat((corners[:, :2], corners[:, 2:] - corners[:, :2]), 1).int().cpu().numpy()
        arguments: Any = rectangles, scores.numpy(), 0.001, 0.3, 300, 0.5, code
        peer: Any = partial(cv2.dnn.softNMSBoxes, *arguments)
        ours = partial(soft_nms, corners, scores.to(device), method=method)
        assert math.isclose(ours()[1].sum(), peer()[0].sum(), rel_tol=1e-3)
        yield f"soft_nms {method}", f"{count} boxes", ours, peer


GROUPS = {"overlaps": overlaps, "losses": losses, "soft-nms": suppressions}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.calls", description=__doc__)
    parser.add_argument("--only", choices=GROUPS, nargs="+", default=GROUPS)
    measure.add_arguments(parser, seconds=0.03)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    torch.manual_seed(0)
    results: list[dict[str, Any]] = []
    for call, given, ours, peer in itertools.chain.from_iterable(GROUPS[name](device) for name in args.only):
        times = measure.medians({"ours": ours, "peer": peer}, device, args.seconds)
        results.append(
            {"call": call, "input": given, "median_us": times["ours"], "speedup": times["peer"] / times["ours"]}
        )
    print(f"{'':<54}{'median us':>12}{'speed-up':>10}")
    for row in sorted(results, key=lambda row: -row["speedup"]):
        print("{call:<24}{input:<30}{median_us:>12,.1f}{speedup:>9.2f}x".format(**row))
    print(f"Wrote {measure.save(args.out, device, 'calls', results)}")


if __name__ == "__main__":
    main()
