"""Times YOLO11's criterion and a whole training step, stock beside ours: yolo11n, 80 classes."""

import argparse
import copy
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from smoothciou_kernels.detection import Head, Labels

from . import measure, scenes
from .counting import count
from .offline import keep_ultralytics_offline

CLASSES = 80


def yolo11n(device: torch.device) -> Any:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel("yolo11n.yaml", verbose=False).to(device)
    model.args = get_cfg()
    return model


def criterion_step(criterion: Any, head: Head, labels: Labels, as_dict: bool) -> Callable[[], tuple[torch.Tensor, ...]]:
    outputs: Any = scenes.as_outputs(head, as_dict)
    outputs = outputs if as_dict else [level.detach().requires_grad_() for level in outputs]
    batch = scenes.as_batch(labels, head.box_logits.device)

    def step() -> tuple[torch.Tensor, ...]:
        losses = criterion(outputs, batch)[0]
        return losses.detach(), *torch.autograd.grad(losses.sum(), head[:2] if as_dict else outputs)

    return step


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
    for work in works.values():
        work()
    timings, rows = measure.take_turns(works, device, seconds), []
    print(f"\n{title:<44}{'median ms':>11}{'quartiles':>22}{'speed-up':>10}{'allocated MB':>14}{'peak MB':>9}")
    for name, timing in timings.items():
        used, speedup = measure.memory(works[name], device), timings["stock"].median_us / timing.median_us
        quartiles = f"{timing.low_us / 1e3:,.2f} - {timing.high_us / 1e3:,.2f}"
        print(
            f"  {name:<42}{timing.median_us / 1e3:>11,.2f}{quartiles:>22}{speedup:>9.2f}x"
            f"{used.allocated / 1e6:>14,.0f}{used.peak / 1e6:>9,.0f}"
        )
        rows.append({"case": title, "contender": name, **timing._asdict(), "speedup": speedup, **used._asdict()})
    return rows


def counted(stock: Any, ours: Any, head: Head, scenarios: dict[str, Labels], as_dict: bool) -> list[dict[str, Any]]:
    """The Triton path's costs, on the stand-in driver."""
    from smoothciou_kernels.yolo.settings import LossSettings

    from . import stand_in

    driver, rows = stand_in.install(), []
    ours.live.settings = LossSettings(kind="ciou", backend="triton")  # the probe cannot pass where nothing runs
    print(f"\n{'counted without a GPU':<44}{'launches':>11}{'host syncs':>12}{'allocated MB':>14}")
    for title, labels in scenarios.items():
        for name, criterion in (("stock", stock), ("Triton path", ours)):
            found = count(criterion_step(criterion, head, labels, as_dict), driver)
            print(f"  {f'{title}: {name}':<42}{found.launches:>11}{found.syncs:>12}{found.allocated / 1e6:>14,.0f}")
            rows.append({"case": f"counted, {title}", "contender": name, **found._asdict()})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.criterion", description=__doc__)
    parser.add_argument(
        "--boxes", type=Path, help="a CSV file of real labels: image_id, img_w, img_h, class, x, y, w, h"
    )
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--crowd", type=int, default=500, help="objects an image in the crowded case")
    parser.add_argument("--count", action="store_true", help="also count launches and syncs, on a stand-in driver")
    measure.add_arguments(parser, seconds=2.0)
    args = parser.parse_args(argv)
    if not importlib.util.find_spec("ultralytics"):
        parser.error("Ultralytics is not installed")
    keep_ultralytics_offline()
    from smoothciou_kernels.yolo import make_criterion

    device = measure.prepare(args)
    try:
        usual, crowded = (
            scenes.real_labels(args.boxes, args.batch, objects)
            if args.boxes
            else scenes.random_labels(args.batch, objects or 9, CLASSES)
            for objects in (None, args.crowd)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    model = yolo11n(device)
    stock, ours = model.init_criterion(), make_criterion(model, kind="ciou")
    criteria = {"stock": stock, "box term": make_criterion(model, kind="ciou", scope="box"), "whole criterion": ours}
    if not ours.fused:
        raise SystemExit("the fused criterion does not match this release of Ultralytics")
    head, as_dict = (
        scenes.untrained_head(args.batch, CLASSES, (args.imgsz,) * 2, device=device),
        hasattr(stock, "parse_output"),
    )
    scenarios = {f"{len(usual.box)} objects": usual, f"{args.crowd} objects an image": crowded}

    results = []
    for title, labels in scenarios.items():
        works = {name: criterion_step(criterion, head, labels, as_dict) for name, criterion in criteria.items()}
        expected, *others = (work()[0] for work in works.values())
        for found in others:  # ties, which stock breaks arbitrarily, move a few anchors
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
        results += timed(f"criterion, {title}", works, device, args.seconds)
    batch = scenes.as_batch(usual, device) | {"img": torch.rand(args.batch, 3, args.imgsz, args.imgsz, device=device)}
    steps = {name: training_step(model, criteria[name], batch) for name in ("stock", "whole criterion")}
    results += timed("whole training step", steps, device, args.seconds)
    if args.count:
        results += counted(stock, ours, head, scenarios, as_dict)
    print(f"\nWrote {measure.save(args.out, device, 'criterion', results)}")


if __name__ == "__main__":
    main()
