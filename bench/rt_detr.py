"""Times the loss of Ultralytics' RT-DETR, stock beside ours. On the rig it counts launches and syncs instead."""

import argparse
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import measure, offline, scenes
from .counting import is_on_the_rig
from .frameworks import compared, counted

CLASSES, QUERIES, DECODER_LAYERS = 80, 300, 6  # as in rtdetr-l


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.rt_detr", description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--kind", default="giou")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contender")
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    offline.keep_ultralytics_offline()
    from ultralytics.cfg import get_cfg
    from ultralytics.models.utils.ops import get_cdn_group
    from ultralytics.nn.tasks import RTDETRDetectionModel

    from smoothciou_kernels.yolo import make_criterion

    torch.manual_seed(0)
    network = RTDETRDetectionModel("yolov8n-rtdetr.yaml", nc=CLASSES, verbose=False).to(device)
    network.args, network.nc = get_cfg(), CLASSES
    image, classes, boxes = scenes.random_labels(args.batch, 7, CLASSES)
    batch = {"batch_idx": image.long(), "cls": classes.long(), "bboxes": boxes}
    counts = {"gt_groups": image.long().bincount(minlength=args.batch).tolist()}
    meta = get_cdn_group(batch | counts, CLASSES, QUERIES, torch.zeros(CLASSES, 1), training=True)[3]
    targets = {name: values.to(device) for name, values in batch.items()} | counts
    shapes = (DECODER_LAYERS + 1, args.batch, QUERIES), (DECODER_LAYERS, args.batch, meta["dn_num_split"][0])
    leaves = [
        torch.empty(*shape, columns).uniform_(low, high).to(device).requires_grad_()
        for shape in shapes
        for low, high, columns in ((0.05, 0.8, 4), (-6, -1, CLASSES))
    ]

    def step(criterion: Any) -> Tensor:
        total: Any = sum(criterion(leaves[:2], targets, *leaves[2:], meta).values())
        torch.autograd.grad(total, leaves)
        return total.detach()

    criteria = {"stock": network.init_criterion(), "patched": make_criterion(network, kind=args.kind)}
    works = {name: partial(step, criterion) for name, criterion in criteria.items()}
    if args.kind == "giou":
        torch.testing.assert_close(works["patched"](), works["stock"](), rtol=1e-5, atol=0)
    if is_on_the_rig():
        counted(works)
    else:
        compared(f"loss, {len(boxes)} objects", works, device, args.seconds)


if __name__ == "__main__":
    main()
