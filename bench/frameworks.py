"""Times the loss of a detector from transformers or torchvision, stock beside patched, and counts its launches."""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from smoothciou_kernels.detection import Labels

from . import measure, scenes
from .counting import count, is_on_the_rig

CLASSES = 91
# The stages of the ResNet that each takes as its backbone. The others keep their own.
RESNET_STAGES = {
    "detr": [4],
    "table-transformer": [4],
    "conditional_detr": [4],
    "dab-detr": [4],
    "deformable_detr": [2, 3, 4],
}
TRANSFORMERS = (*RESNET_STAGES, "rt_detr", "d_fine", "deimv2", "lw_detr", "rf_detr")
TORCHVISION = {"fcos": "fcos_resnet50_fpn", "retinanet": "retinanet_resnet50_fpn_v2"}


class Subject(NamedTuple):
    """An untrained model of full size, and how its framework trains it."""

    model: Any
    patch: Callable[[Any], Any]
    inputs: dict[str, Any]
    loss_name: str  # the attribute that computes its loss
    total: Callable[[Any], Any]  # of what that returns, or the model does


def from_transformers(name: str, images: Tensor, labels: Labels) -> Subject:
    import transformers

    from smoothciou_kernels.transformers import patch

    options: dict[str, Any] = {}
    if name in RESNET_STAGES:
        options["backbone_config"] = transformers.ResNetConfig(out_indices=RESNET_STAGES[name])
    elif name == "lw_detr":
        options["projector_scale_factors"] = [1.0]
    config = transformers.AutoConfig.for_model(name, num_labels=CLASSES, auxiliary_loss=True, **options)
    image, classes, boxes = (part.to(images.device) for part in labels)
    targets = [{"class_labels": classes[image == i].long(), "boxes": boxes[image == i]} for i in range(len(images))]
    model, inputs = transformers.AutoModelForObjectDetection.from_config(config), {"pixel_values": images}
    return Subject(model, patch, inputs | {"labels": targets}, "loss_function", lambda result: result[0])


def from_torchvision(name: str, images: Tensor, labels: Labels) -> Subject:
    import torchvision

    from smoothciou_kernels.torchvision import patch

    side, (image, classes, boxes) = images.shape[-1], (part.to(images.device) for part in labels)
    model = torchvision.models.get_model(TORCHVISION[name], weights_backbone=None, num_classes=CLASSES, min_size=side)
    if name == "fcos":  # past its first steps, when it no longer predicts sides of 0
        torch.nn.init.constant_(model.head.regression_head.bbox_reg.bias, 3.0)
    boxes = side * torchvision.ops.box_convert(boxes, "cxcywh", "xyxy")
    targets = [{"labels": classes[image == i].long(), "boxes": boxes[image == i]} for i in range(len(images))]
    inputs = {"images": list(images), "targets": targets}
    return Subject(model, patch, inputs, "compute_loss", lambda losses: sum(losses.values()))


def loss_steps(subject: Subject, models: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
    """Each model's loss, forward and backward, on the arguments of one real call."""
    recorder = copy.copy(subject.model)
    setattr(recorder, subject.loss_name, spy := mock.Mock(wraps=getattr(subject.model, subject.loss_name)))
    with torch.no_grad():
        recorder(**subject.inputs)
    arguments, options = spy.call_args
    given = [*arguments, *options.values()]
    given += [value for outputs in given if isinstance(outputs, dict) for value in outputs.values()]
    predictions = [value for value in given if isinstance(value, Tensor) and value.is_floating_point()]
    for values in predictions:
        values.data = values.clone()  # some are views of others
        values.requires_grad_()

    def step(loss: Callable[..., Any]) -> Tensor:
        total = subject.total(loss(*arguments, **options))
        torch.autograd.grad(total, predictions, allow_unused=True)
        return total.detach()

    return {name: partial(step, getattr(model, subject.loss_name)) for name, model in models.items()}


def training_step(subject: Subject, model: Any, device: torch.device) -> measure.Work:
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            total = subject.total(model(**subject.inputs))
        total.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def compared(title: str, works: dict[str, Any], device: torch.device, seconds: float) -> None:
    timings = measure.take_turns(works, device, seconds)
    print(f"\n{title:<32}{'median ms':>11}{'quartiles':>24}{'speed-up':>10}")
    for name, (median, low, high) in timings.items():
        quartiles, speedup = f"{low / 1e3:,.1f} - {high / 1e3:,.1f}", timings["stock"].median_us / median
        print(f"  {name:<30}{median / 1e3:>11,.1f}{quartiles:>24}{speedup:>9.2f}x", flush=True)


def assert_same_loss(works: dict[str, Any], device: torch.device, tolerance: float) -> None:
    """On a GPU we break ties in D-FINE's vote among the layers as a stable sort does, so there stock gets one."""
    with mock.patch.object(torch, "argsort", partial(torch.argsort, stable=device.type == "cuda")):
        torch.testing.assert_close(works["patched"](), works["stock"](), rtol=tolerance, atol=0)


def counted(works: dict[str, Any]) -> None:
    print(f"\n{'counted':<32}{'launches':>11}{'host syncs':>12}")
    for name, work in works.items():
        found = count(work)
        print(f"  {name:<30}{found.launches:>11,}{found.syncs:>12}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.frameworks", description=__doc__)
    parser.add_argument("model", choices=[*TRANSFORMERS, *TORCHVISION])
    parser.add_argument("--boxes", type=Path, help="a CSV file of real labels, as for bench.criterion")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--imgsz", type=int, default=640)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--step", action="store_true", help="also time a whole training step")
    either.add_argument("--count", action="store_true", help="count launches and syncs on the rig, instead of timing")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contender")
    args = parser.parse_args(argv)
    if args.count and not is_on_the_rig():
        parser.error(f"--count needs the rig: python -m tests.rigs.cuda bench.frameworks {args.model} --count")
    device = measure.prepare(args)
    try:
        labels = scenes.real_labels(args.boxes, args.batch) if args.boxes else scenes.random_labels(args.batch, 7, 80)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    warnings.filterwarnings("error", "The loss of this")  # or stock would be compared with itself
    torch.manual_seed(0)
    images = torch.rand(args.batch, 3, args.imgsz, args.imgsz, device=device)
    subject = (from_torchvision if args.model in TORCHVISION else from_transformers)(args.model, images, labels)
    stock = subject.model.to(device).train()
    models = {"stock": stock, "patched": subject.patch(copy.deepcopy(stock))}

    losses = loss_steps(subject, models)
    assert_same_loss(losses, device, 1e-4)
    if args.count:
        counted(losses)
        return
    compared(f"loss, {len(labels.box)} objects", losses, device, args.seconds)
    peaks = (f"{name} {measure.memory(work, device).peak / 1e6:,.1f} MB" for name, work in losses.items())
    print(f"  peak memory: {', '.join(peaks)}")
    if args.step:
        steps = {name: training_step(subject, model, device) for name, model in models.items()}
        compared("whole training step", steps, device, args.seconds)


if __name__ == "__main__":
    main()
