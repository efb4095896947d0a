"""Times the host's part of a whole training step on the rig: stock, ours, and with a criterion that costs nothing.

A small model on a fast GPU waits for the host, so this is the best evidence that we have for such a GPU. It leaves out
the kernels' own time, the driver, cuDNN's and cuBLAS's host code, the optimizer and the loader.
"""

import argparse
import copy
import statistics
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from smoothciou_kernels.detection import Labels

from . import frameworks, scenes
from .counting import is_on_the_rig
from .criterion import MODELS, network, task_tensors
from .offline import keep_ultralytics_offline

CLASSES = 80
Steps = Mapping[str, Callable[[], object]]


def free_loss(outputs: Any) -> Tensor:
    """Keeps every output in the graph, at one op each. It shows the most that any criterion could gain."""
    parts = [part for part in tree_leaves(outputs) if isinstance(part, Tensor) and part.requires_grad]
    return torch.stack([part.sum(dtype=torch.float32) for part in parts]).sum()


def step(model: Any, loss: Callable[[], Tensor]) -> None:
    with torch.autocast("cuda"):
        total = loss()
    total.backward()
    model.zero_grad()


def ultralytics_steps(name: str, labels: Labels, images: int) -> Steps:
    """Small images do not change the host's time. As on a GPU, the model is in channels_last."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import RTDETRDetectionModel

    from smoothciou_kernels.yolo import make_criterion

    size, free = (64 if name in MODELS else 128,) * 2, lambda outputs, _: (free_loss(outputs),)
    batch = scenes.as_batch(labels, "cuda") | {"img": torch.rand(images, 3, *size, device="cuda")}
    if name in MODELS:
        model, task = network(name, CLASSES, torch.device("cuda"))
        batch |= task_tensors(scenes.untrained_head(images, CLASSES, size, device="cuda"), labels, task)[1]
        kind = "probiou" if task == "obb" else "ciou"
    else:
        model, kind = RTDETRDetectionModel(f"{name}.yaml", nc=CLASSES, verbose=False).cuda(), "giou"
        model.args, model.nc = get_cfg(), CLASSES
        names = ("loss_giou", "loss_class", "loss_bbox")
        free = lambda outputs, _, **more: dict.fromkeys(names, free_loss((outputs, more)))  # type: ignore  # noqa: E731
    model.to(memory_format=torch.channels_last)

    def loss(criterion: Any) -> Tensor:
        vars(model)["criterion"] = criterion
        return model(batch)[0].sum()

    criteria = {"stock": model.init_criterion(), "ours": make_criterion(model, kind=kind), "free": free}
    return {title: partial(step, model, partial(loss, criterion)) for title, criterion in criteria.items()}


def framework_steps(name: str, labels: Labels, images: int) -> Steps:
    make = frameworks.from_torchvision if name in frameworks.TORCHVISION else frameworks.from_transformers
    subject = make(name, torch.rand(images, 3, 128, 128, device="cuda"), labels)
    stock = subject.model.cuda().train()
    models = {"stock": stock, "ours": subject.patch(copy.deepcopy(stock)), "free": copy.deepcopy(stock)}

    def free(*given: Any, **more: Any) -> Any:
        total = free_loss((given, more))
        return {"loss": total} if name in frameworks.TORCHVISION else (total, {}, None)

    setattr(models["free"], subject.loss_name, free)
    losses = {title: partial(lambda m: subject.total(m(**subject.inputs)), model) for title, model in models.items()}
    return {title: partial(step, models[title], loss) for title, loss in losses.items()}


def report(name: str, steps: Steps, rounds: int) -> None:
    """`steps` has "stock" first. A speed-up is the median of the rounds'."""
    from tests.rigs import cuda

    found, cells = cuda.host_times(steps, rounds), []
    for title, (seconds, kernels) in found.items():
        gain = statistics.median(stock / own for stock, own in zip(found["stock"].seconds, seconds, strict=True))
        cells.append(f"{title} {1e3 * statistics.median(seconds):6.1f} ms {gain:.2f}x ({kernels:>5,})")
    print(f"{name:<17}" + "   ".join(cells), flush=True)


def main(argv: list[str] | None = None) -> None:
    others = [*frameworks.TRANSFORMERS, *frameworks.TORCHVISION]
    usual = [*MODELS, "rtdetr-l", "detr", "d_fine", *frameworks.TORCHVISION]
    parser = argparse.ArgumentParser("python -m tests.rigs.cuda bench.host", description=__doc__)
    parser.add_argument("--models", choices=[*MODELS, "rtdetr-l", *others], nargs="+", default=usual)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--objects", type=int, default=7, help="in each image")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args(argv)
    if not is_on_the_rig():
        parser.error("this needs the rig")
    keep_ultralytics_offline()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*deterministic")
    print(
        "The host's time for forward, loss and backward, the speed-up, and how many of torch's kernels were launched."
    )
    for name in args.models:
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(name not in others, warn_only=True)  # as Ultralytics' trainer sets them
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        steps_of = framework_steps if name in others else ultralytics_steps
        report(name, steps_of(name, scenes.random_labels(args.batch, args.objects, CLASSES), args.batch), args.rounds)


if __name__ == "__main__":
    main()
