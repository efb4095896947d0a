"""Times a segment or pose model's whole training step, stock beside ours, as the images get more crowded."""

import argparse
import itertools
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from smoothciou_kernels.detection import Labels

from . import measure, scenes, training
from .criterion import MODELS, criterion_step, network, task_tensors, training_step
from .offline import keep_ultralytics_offline

CLASSES = 80


def labels_for(boxes: Path | None, images: int, objects: int) -> Labels:
    """Each image's largest object comes first, as from Ultralytics' loader, so that the smaller are drawn over it."""
    labels = (
        scenes.real_labels(boxes, images, objects, letterbox=True)
        if boxes
        else scenes.random_labels(images, objects, CLASSES)
    )
    order = (2 * labels.image - labels.box[:, 2:].prod(1)).argsort(stable=True)
    return Labels(labels.image[order], labels.category[order] % CLASSES, labels.box[order])


def write_polygons(folder: Path, boxes: Path | None, objects: int) -> Path:
    """The images of `bench.training`, labelled with an ellipse in each box."""
    data, labels = training.write_data(folder), labels_for(boxes, training.IMAGES, objects)
    angles = torch.linspace(0, 2 * torch.pi, 25)[:-1]
    points = labels.box[:, None, :2] + labels.box[:, None, 2:] / 2 * torch.stack((angles.cos(), angles.sin()), 1)
    rows = torch.cat((labels.category[:, None], points.clamp(0, 1).flatten(1)), 1)
    for index, own in enumerate(rows.split(objects)):
        np.savetxt(folder / "labels" / f"{index}.txt", own, "%.6g")
    return data


def compared(works: dict[str, measure.Work], device: torch.device, rounds: int, budget: float) -> dict[str, float]:
    """The contenders take turns, and a speed-up is the median of the rounds'."""
    times = measure.turns(works, device, budget, rounds)
    ratios = {name: np.divide(times["stock"], found) for name, found in times.items()}
    return {
        **{f"{name} ms": 1e3 * statistics.median(times[name]) for name in ("stock", "ours")},
        "speed-up": statistics.median(ratios["ours"]),
        "lowest": ratios["ours"].min(),
        "highest": ratios["ours"].max(),
        **({"if free": statistics.median(ratios["free"])} if "free" in works else {}),
        **{f"{name} MB": measure.memory(works[name], device).peak / 1e6 for name in ("stock", "ours")},
    }


def free_criterion(outputs: Any, _: Any) -> tuple[torch.Tensor]:
    """Costs next to nothing, so it shows the most that any criterion could gain."""
    # Not the sum of `host.free_loss`: these steps really train, and that would make the weights diverge.
    return (torch.stack([part.float().mean() for part in tree_leaves(outputs)]),)


def model_for(name: str, device: torch.device) -> tuple[Any, str]:
    model, task = network(name, CLASSES, device)
    if (layer := model.model[-1]).reg_max > 1:  # untrained boxes span 15 cells and miss small objects; these span 4
        for branch in layer.cv2:
            branch[-1].bias.data.copy_(-0.4 * torch.arange(layer.reg_max).repeat(4))
    return model, task


def works_for(model: Any, task: str, labels: Labels, args: argparse.Namespace) -> dict[str, measure.Work]:
    from smoothciou_kernels.yolo import compat, make_criterion

    criteria = {"stock": model.init_criterion(), "ours": make_criterion(model, kind="ciou")}
    device, size, as_dict = next(model.parameters()).device, (args.imgsz,) * 2, compat.HAS_DETECTION_METHOD
    head = scenes.untrained_head(args.batch, CLASSES, size, bins=model.model[-1].reg_max, device=device)
    if args.criterion_only:
        return {name: criterion_step(criterion, head, labels, as_dict, task) for name, criterion in criteria.items()}
    batch = scenes.as_batch(labels, device) | task_tensors(head, labels, task)[1]
    batch["img"] = torch.rand(args.batch, 3, *size, device=device)
    criteria["free"] = free_criterion
    return {name: training_step(model, criterion, batch) for name, criterion in criteria.items()}


def run_on_disk(name: str, objects: int, args: argparse.Namespace) -> None:
    words = {"batch": args.batch, "nbs": args.batch, "imgsz": args.imgsz}
    words |= {"device": 0 if args.device == "cuda" else args.device, "steps": args.rounds}
    write = partial(write_polygons, boxes=args.boxes, objects=objects)
    training.main([f"{word}={value}" for word, value in words.items()], name, write)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.tasks", description=__doc__)
    parser.add_argument(
        "--models", choices=[name for name in MODELS if "-" in name], nargs="+", default=["yolo11n-seg"]
    )
    parser.add_argument("--boxes", type=Path, help="a CSV file of real labels, as for bench.criterion")
    parser.add_argument("--objects", type=int, nargs="+", default=[7, 30, 100], help="in each image")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=5, help="at least this many, and more if --seconds allows")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--criterion-only", action="store_true", help="leave out the network")
    instead.add_argument("--on-disk", action="store_true", help="write a segment data set, and run `smoothciou bench`")
    measure.add_arguments(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.on_disk:
        if not all(name.endswith("-seg") for name in args.models):
            parser.error("--on-disk needs segment models")
        for name, objects in itertools.product(args.models, args.objects):
            run_on_disk(name, objects, args)
        return
    keep_ultralytics_offline()
    device = measure.prepare(args)
    for name in args.models:
        (model, task), results = model_for(name, device), []
        for objects in args.objects:
            labels = labels_for(args.boxes, args.batch, objects)
            area = labels.box[:, 2:].prod(1).sum().item() / args.batch  # of an image's boxes together, in images
            found = compared(works_for(model, task, labels, args), device, args.rounds, args.seconds)
            results.append({"objects": objects, "their area": area, **found})
        section = f"{'criterion' if args.criterion_only else 'whole step'}, {name}, batch {args.batch}, {args.imgsz} px"
        print(f"\n{section}\n" + "".join(f"{column:>12}" for column in results[0]))
        for row in results:
            print("".join(f"{value:>12.4g}" for value in row.values()))
        print(f"Wrote {measure.save(args.out, device, f'by objects: {section}', results)}", flush=True)


if __name__ == "__main__":
    main()
