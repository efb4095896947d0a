"""Counts the work in each of our Triton kernels, on usual and on extreme scenes. It needs the rig, and times nothing.

A YOLO scene stands for a batch of 16 in half precision. Fewer images are emulated, and the totals are scaled up.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from smoothciou_kernels import box_loss, box_overlap, detection, soft_nms
from smoothciou_kernels.core.backends import verify
from smoothciou_kernels.detection import Assigner, Head, Keypoints, Labels, Masks, Terms
from smoothciou_kernels.detection.dense.assign import CROWD

from . import scenes
from .counting import is_on_the_rig
from .tasks import labels_for

BATCH = 16
Scene = tuple[Callable[[], object], int]  # the work, and what its counts are multiplied by


def fit(head: Head, labels: Labels) -> None:
    """Makes YOLO26's anchors predict about the smallest box that they lie in. Ranking masks costs by that box."""
    cells = [torch.cartesian_prod(*map(torch.arange, shape)).flip(1) + 0.5 for shape in head.level_shapes]
    strides = torch.cat([torch.full((len(c), 1), s) for c, s in zip(cells, head.strides, strict=True)])
    points, reach = torch.cat(cells) * strides, head.box_logits.detach().cpu().float().abs()
    for image, box in zip(labels.image.long(), labels.box * head.image_size[0], strict=True):
        sides = torch.cat((points - (box[:2] - box[2:] / 2), box[:2] + box[2:] / 2 - points), 1) / strides
        inside = sides.amin(1) > 0
        reach[image][:, inside] = (sides * (1 + 0.1 * torch.randn_like(sides)))[inside].T
    head.box_logits.data.copy_(reach)


def yolo(task: str, images: int, objects: int, boxes: Path | None, side: float = 0, **options: Any) -> Scene:
    """With `side`, each object spans that share of the image. A task that ends in 26 has YOLO26's branches."""
    is_26, classes, size = task.endswith("26"), options.get("classes", 80), (options.get("pixels", 640),) * 2
    labels = labels_for(boxes, images, objects)
    labels = labels._replace(category=labels.category % classes)
    if side:
        sides = side * (1 - 0.02 * torch.rand(len(labels.box), 2))
        labels = labels._replace(box=torch.cat((sides / 2 + (1 - sides) * labels.box[:, :2], sides), 1))
    head = scenes.untrained_head(images, classes, size, bins=1 if is_26 else 16, dtype=torch.half, device="cuda")
    outputs: dict[str, Any] = {}
    assigner, terms = Assigner(), Terms("ciou")
    if is_26:
        fit(head, labels)
    if task == "obb":
        head, labels = head._replace(angles=scenes.random_angles(head)), scenes.turned(labels)
        assigner, terms = Assigner(kind="probiou"), Terms("probiou")
    elif task.startswith("segment"):
        outputs, truth = scenes.with_masks(head, labels, mask_ratio=options.get("mask_ratio", 4), semantic=is_26)
        layout = options.get("layout", torch.channels_last)  # Ultralytics' default on a GPU
        outputs["proto"] = outputs["proto"].detach().to(memory_format=layout).requires_grad_()
        masks = Masks(outputs["mask_coefficient"], outputs["proto"], truth["masks"])
        assigner = Assigner(overlap=masks) if is_26 else assigner
    elif task.startswith("pose"):
        outputs, truth = scenes.with_keypoints(head, labels)
        keypoints = Keypoints(outputs["kpts"], truth["keypoints"], torch.full((17,), 0.06, device="cuda"))
        assigner = Assigner(overlap=keypoints) if is_26 else assigner
    labels = Labels(*(part.cuda() for part in labels))

    def branch(assigner: Assigner) -> torch.Tensor:
        losses, assignment = detection.loss_and_assignment(head, labels, assigner, terms, backend="triton")
        if "proto" in outputs:
            own = masks._replace(prototypes=masks.prototypes.detach()) if assigner.one_to_one else masks
            losses = losses + detection.mask_loss(head, labels, assignment, own, backend="triton")
        if "semantic" in outputs and not assigner.one_to_one:
            pixels = truth["sem_masks"][:, ::2, ::2]
            losses = losses + detection.semantic_loss(outputs["semantic"], pixels, backend="triton")
        if "kpts" in outputs:
            losses = losses + detection.keypoint_losses(head, labels, assignment, keypoints, backend="triton").sum()
        return losses.sum()

    assigners = [assigner, assigner._replace(top_k=7, one_to_one=True)][: 1 + is_26]
    return lambda: torch.stack(list(map(branch, assigners))).sum().backward(), BATCH // images


def focal(**_: Any) -> Scene:
    """RetinaNet's 76,725 anchors and 91 classes."""
    from smoothciou_kernels.detection.focal import BACKGROUND, Focal, focal_sums

    logits = (torch.randn(1, 76_725 * BATCH // 256, 91) - 4).to("cuda", torch.half).requires_grad_()
    labels = torch.where(torch.rand(logits.shape[:2]) < 0.003, 1, BACKGROUND).cuda()
    return lambda: focal_sums(logits, labels, Focal.balanced(0.25, 2), "triton").sum().backward(), 256


def random_boxes(rows: int, numbers: int = 4, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """cxcywh, and radians."""
    return (torch.rand(rows, 5) * torch.tensor([600, 600, 200, 200, 3]) + 10)[:, :numbers].to("cuda", dtype)


def detr(objects: int, **_: Any) -> Scene:
    """One of RT-DETR's seven layers, on two images."""
    layer = {"pred_logits": torch.randn(2, 300, 80).half() - 4, "pred_boxes": torch.rand(2, 300, 4) / 2}
    outputs = {name: values.cuda().requires_grad_() for name, values in layer.items()}
    labels, criterion = scenes.random_labels(2, objects, 80), detection.SetCriterion("varifocal")
    own = [(labels.category[labels.image == n].long(), labels.box[labels.image == n]) for n in range(2)]
    targets = [{"labels": classes.cuda(), "boxes": boxes.cuda()} for classes, boxes in own]
    return lambda: torch.stack([*criterion(outputs, targets).values()]).sum().backward(), 7 * BATCH // 2


def pairs(rows: int, box_format: str = "cxcywh", dtype: torch.dtype = torch.float32, **_: Any) -> Scene:
    pred, target = (random_boxes(rows, 4 + (box_format != "cxcywh"), dtype).requires_grad_(not i) for i in range(2))
    return lambda: box_loss(pred, target, box_format=box_format, backend="triton").backward(), 1


def overlaps(**_: Any) -> Scene:
    return partial(box_overlap, random_boxes(2100), random_boxes(100), box_format="cxcywh", backend="triton"), 4


def candidates(count: int, **_: Any) -> Scene:
    """One image's, in clusters round 100 objects."""
    found = random_boxes(100)[torch.randint(100, (count,))] * (1 + 0.05 * torch.randn(count, 4).cuda())
    corners = torch.cat((found[:, :2] - found[:, 2:] / 2, found[:, :2] + found[:, 2:] / 2), 1)
    return partial(soft_nms, corners, torch.rand(count).cuda() ** 4), 1


SCENES: dict[str, Callable[..., Scene]] = {
    "detect": partial(yolo, "detect", 4, 7),
    "detect26": partial(yolo, "detect26", 4, 7),
    "detect-filling": partial(yolo, "detect", 1, 1, side=1.0),
    "detect-crowd": partial(yolo, "detect", 1, 500),
    "detect-1203-classes": partial(yolo, "detect", 1, 12, classes=1203),
    "segment": partial(yolo, "segment", 4, 7),
    "segment-contiguous": partial(yolo, "segment", 4, 7, layout=torch.contiguous_format),
    "segment-crowd": partial(yolo, "segment", 1, 100),
    "segment-large": partial(yolo, "segment", 1, 7, side=0.7),
    "segment-ratio-1": partial(yolo, "segment", 2, 7, mask_ratio=1),
    "segment26": partial(yolo, "segment26", 2, 7),
    "segment26-large": partial(yolo, "segment26", 1, 2, side=0.9),
    "pose": partial(yolo, "pose", 2, 7, classes=1),
    "pose26": partial(yolo, "pose26", 2, 7, classes=1),
    "obb": partial(yolo, "obb", 2, 7, classes=15),
    "obb-crowd": partial(yolo, "obb", 1, 500, classes=15, pixels=1024),
    "focal": focal,
    "detr": partial(detr, 7),
    "detr-crowd": partial(detr, 100),
    "pairs": partial(pairs, 2_000),
    "pairs-134400": partial(pairs, 134_400),
    "pairs-float64": partial(pairs, 8_192, dtype=torch.float64),
    "pairs-oriented": partial(pairs, 8_192, "cxcywh_rad"),
    "overlaps": overlaps,
    "soft-nms": partial(candidates, 300),
    "soft-nms-30000": partial(candidates, 30_000),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tests.rigs.cuda bench.work", description=__doc__)
    parser.add_argument("--scenes", choices=SCENES, nargs="+", default=SCENES, metavar="SCENE", help=" ".join(SCENES))
    parser.add_argument("--boxes", type=Path, help="a CSV file of real labels, as for bench.criterion")
    parser.add_argument("--lines", action="store_true", help="also print the source lines with most instructions")
    args = parser.parse_args(argv)
    if not is_on_the_rig():
        parser.error("this needs the rig")
    from tests.rigs import cuda

    print(f"{'':<22}{'blocks':>9}{'instructions':>14}{'float64':>11}{'MB asked':>10}{'longest block':>15}{'chain':>7}")
    for name in args.scenes:
        torch.manual_seed(0)
        work, scale = SCENES[name](boxes=args.boxes)
        crowd = mock.patch("smoothciou_kernels.detection.dense.assign.kernels.CROWD", CROWD / scale)  # as for the batch
        with crowd, mock.patch.object(verify, "attempt"), cuda.meter() as launches:  # a first use's checks do not count
            work()
        print(name)
        for each in launches:
            times = 1 if each.name.startswith(("total", "mean")) else scale
            print(
                f"  {each.name:<20}{each.blocks * times:>9,}{each.instructions * times:>14,}{each.float64 * times:>11,}"
                f"{each.bytes_asked * times / 1e6:>10,.1f}{each.longest_block:>15,}{each.chain:>7,}",
                flush=True,
            )
            if args.lines:
                print(
                    "    " + ", ".join(f"{line} {n / each.instructions:.0%}" for line, n in each.by_line.most_common(9))
                )


if __name__ == "__main__":
    main()
