"""Times and counts YOLO's criterion, and times a whole training step, stock beside ours."""

import argparse
import contextlib
import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from smoothciou_kernels.detection import Head, Labels

from . import measure, scenes
from .counting import count, is_on_the_rig
from .offline import keep_ultralytics_offline

MODELS = [f"yolo{family}n{task}" for family in (11, 26) for task in ("", "-seg", "-pose", "-obb")]
# What the Triton criterion is counted with, the defaults first.
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "wiou_v3": {"kind": "wiou_v3"},
    "contrast_below": {"contrast_below": 0.15},
    "focal": {"class_loss": "focal"},
}


def network(name: str, classes: int, device: torch.device) -> tuple[Any, str]:
    """The model and its task."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    task = {"seg": "segment", "pose": "pose", "obb": "obb"}.get(name.partition("-")[2], "detect")
    model_classes = {"segment": tasks.SegmentationModel, "pose": tasks.PoseModel, "obb": tasks.OBBModel}
    model_class = model_classes.get(task, tasks.DetectionModel)
    model = model_class(f"{name}.yaml", nc=classes, verbose=False).to(device)
    model.args = get_cfg()
    return model, task


def task_tensors(head: Head, labels: Labels, task: str, keypoints: int = 17) -> tuple[Any, Any]:
    is_yolo26 = head.bins == 1
    if task == "obb":
        return {"angle": scenes.random_angles(head)}, {"bboxes": scenes.turned(labels).box.to(head.box_logits.device)}
    if task == "segment":
        return scenes.with_masks(head, labels, semantic=is_yolo26)
    return scenes.with_keypoints(head, labels, keypoints, spreads=is_yolo26) if task == "pose" else ({}, {})


def criterion_step(
    criterion: Any, head: Head, labels: Labels, as_dict: bool, task: str = "detect", keypoints: int = 17
) -> Callable[[], tuple[torch.Tensor, ...]]:
    others, truth = task_tensors(head, labels, task, keypoints)
    outputs: Any = scenes.as_outputs(head, as_dict, **others)
    if hasattr(criterion, "one2many"):  # each branch has its own outputs, but only the first trains the prototypes
        second = tree_map_only(torch.Tensor, lambda part: part.detach().requires_grad_(part.requires_grad), outputs)
        if "proto" in others:
            second["proto"] = tree_map_only(torch.Tensor, torch.detach, outputs["proto"])
        outputs = {"one2many": outputs, "one2one": second}
    leaves = [part for part in tree_leaves(outputs) if part.requires_grad]
    batch = scenes.as_batch(labels, head.box_logits.device) | truth
    if getattr(criterion, "contrast_below", None) is not None:
        batch["img"] = torch.rand(len(head.box_logits), 3, *head.image_size, device=head.box_logits.device)

    def step() -> tuple[torch.Tensor, ...]:
        losses = criterion(outputs, batch)[0]
        return losses.detach(), *torch.autograd.grad(losses.sum(), leaves, allow_unused=True)

    return step


def flow_step(flow: Any) -> measure.Work:
    """Forward and backward through the small network in YOLO26's keypoint loss, which stays Ultralytics'."""
    errors = torch.zeros(8, 2, device=flow.mask.device, requires_grad=True)
    upstream = errors.new_ones(8)
    return lambda: torch.autograd.grad(flow.log_prob(errors), errors, upstream)


def training_step(model: Any, criterion: Any, batch: dict[str, torch.Tensor]) -> measure.Work:
    """Under fp16 autocast on a GPU, as Ultralytics trains by default."""
    model, on_gpu = copy.deepcopy(model), batch["img"].is_cuda
    model.criterion = criterion
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=on_gpu or None)
    scaler = torch.amp.GradScaler(enabled=on_gpu)

    def step() -> None:
        with torch.autocast(batch["img"].device.type, enabled=on_gpu):
            loss = model(batch)[0].sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()

    return step


def timed(title: str, works: dict[str, Any], device: torch.device, seconds: float) -> list[dict[str, Any]]:
    timings, rows = measure.take_turns(works, device, seconds), []
    print(f"\n{title:<44}{'median ms':>11}{'quartiles':>22}{'speed-up':>10}{'allocated MB':>14}{'peak MB':>9}")
    for name, timing in timings.items():
        used, speedup = measure.memory(works[name], device), timings["stock"].median_us / timing.median_us
        quartiles = f"{timing.low_us / 1e3:,.2f} - {timing.high_us / 1e3:,.2f}"
        print(
            f"  {name:<42}{timing.median_us / 1e3:>11,.2f}{quartiles:>22}{speedup:>9.2f}x"
            f"{used.allocated / 1e6:>14,.0f}{used.peak / 1e6:>9,.0f}"
        )
        rows.append({"case": title, "contender": name, **timing._asdict(), "speedup": speedup, **vars(used)})
    return rows


def counted(model: Any, title: str, step_of: Callable[..., measure.Work], variants: bool) -> list[dict[str, Any]]:
    """What each route costs a GPU."""
    from smoothciou_kernels.yolo import make_criterion
    from tests.rigs.cuda import emulator

    stock, flow = model.init_criterion(), getattr(model.model[-1], "flow_model", None)
    found = {"stock": count(step_of(stock))}
    for name, backend in (("the extension, no Triton", "native"), ("plain PyTorch", "reference")):
        found[name] = count(step_of(make_criterion(model, backend=backend)))
    for name, options in (VARIANTS if variants else {"": VARIANTS[""]}).items():
        criterion, layer = make_criterion(model, backend="triton", **options), model.model[-1]
        small = scenes.untrained_head(1, layer.nc, (64, 64), bins=layer.reg_max, device="cuda")
        step_of(criterion, head=small, labels=scenes.random_labels(1, 2, layer.nc))()  # it verifies its kernels
        step = step_of(criterion)
        # Only the size of a flow's work depends on what the kernels compute.
        with contextlib.nullcontext() if flow else emulator.not_executing():
            found[f"Triton {name}".strip()] = count(step)
    if flow:
        found["in every row, twice: the keypoints' flow"] = count(flow_step(flow))
    print(f"\n{f'counted, {title}':<44}{'launches':>11}{'host syncs':>12}{'allocated MB':>14}{'peak MB':>9}")
    for name, (launches, syncs, allocated, peak) in found.items():
        print(f"  {name:<42}{launches:>11,}{syncs:>12}{allocated / 1e6:>14,.0f}{peak / 1e6:>9,.0f}", flush=True)
    return [{"case": f"counted, {title}", "contender": name, **counts._asdict()} for name, counts in found.items()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.criterion", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="yolo11n")
    parser.add_argument(
        "--boxes", type=Path, help="a CSV file of real labels: image_id, img_w, img_h, class, x, y, w, h"
    )
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--crowd", type=int, default=500, help="objects an image in the crowded case; 0 leaves it out")
    parser.add_argument("--count", action="store_true", help="count launches, syncs and memory, instead of timing")
    parser.add_argument("--crowded-step", action="store_true", help="time the whole training step on the crowded case")
    parser.add_argument("--no-step", action="store_true", help="leave out the whole training step")
    measure.add_arguments(parser, seconds=2.0)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not importlib.util.find_spec("ultralytics"):
        parser.error("Ultralytics is not installed")
    if args.count and not is_on_the_rig():
        parser.error("--count needs the rig: python -m tests.rigs.cuda bench.criterion --count")
    keep_ultralytics_offline()
    from ultralytics.utils.loss import v8DetectionLoss

    from smoothciou_kernels.yolo import make_criterion
    from smoothciou_kernels.yolo.criterion.criterion import own_kind

    device = measure.prepare(args)
    try:
        usual, *crowded = (
            scenes.real_labels(args.boxes, args.batch, objects)
            if args.boxes
            else scenes.random_labels(args.batch, objects or 9, args.classes)
            for objects in ((None, args.crowd) if args.crowd else (None,))
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    scenarios = {f"{len(usual.box)} objects": usual} | {f"{args.crowd} objects an image": crowd for crowd in crowded}
    scenarios = {title: found._replace(category=found.category % args.classes) for title, found in scenarios.items()}
    model, task = network(args.model, args.classes, device)
    criteria = {"stock": model.init_criterion(), "whole criterion": make_criterion(model, kind=own_kind(model))}
    if not criteria["whole criterion"].fused:
        raise SystemExit("the fused criterion does not match this release of Ultralytics")
    size, as_dict = (args.imgsz,) * 2, hasattr(v8DetectionLoss, "parse_output")
    head = scenes.untrained_head(args.batch, args.classes, size, bins=model.model[-1].reg_max, device=device)
    if head.bins == 1:  # on an inverted box our CIoU differs by design
        head.box_logits.data.abs_()

    results = []
    for title, labels in scenarios.items():
        step_of = partial(criterion_step, head=head, labels=labels, as_dict=as_dict, task=task)
        if args.count:
            results += counted(model, title, step_of, variants=args.model == "yolo11n")
            continue
        works = {name: step_of(criterion) for name, criterion in criteria.items()}
        expected, found = (work()[0] for work in works.values())
        # Ties, which stock breaks arbitrarily, move a few anchors.
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
        results += timed(f"criterion, {title}", works, device, args.seconds)
    if not (args.count or args.no_step):
        labels = list(scenarios.values())[-1 if args.crowded_step else 0]
        batch = scenes.as_batch(labels, device) | task_tensors(head, labels, task)[1]
        batch["img"] = torch.rand(args.batch, 3, *size, device=device)
        steps = {name: training_step(model, criterion, batch) for name, criterion in criteria.items()}
        results += timed("whole training step", steps, device, args.seconds)
    conditions = f"{args.model}, {args.classes} classes, batch {args.batch}, {args.imgsz} px"
    section = f"criterion, {conditions}{', counted' * args.count}"
    print(f"\nWrote {measure.save(args.out, device, section, results)}")


if __name__ == "__main__":
    main()
