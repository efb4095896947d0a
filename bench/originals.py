"""Times the criterion of D-FINE's, DEIM's or RT-DETR's own repository, stock beside patched, on its own network.

On the rig it counts launches and syncs instead, and times the host's part of a whole step.
"""

import argparse
import copy
import importlib
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from smoothciou_kernels import detr

from . import host, measure, scenes
from .counting import is_on_the_rig
from .frameworks import assert_same_loss, compared, counted


def load(file: Path, **changes: Any) -> Any:
    """The config in a repository's `configs` folder. It imports that repository, and downloads no weights."""
    root = next(folder.parent for folder in file.resolve().parents if folder.name == "configs")
    sys.path.insert(0, str(root))
    package = "engine" if (root / "engine").is_dir() else "src"
    config = importlib.import_module(f"{package}.core").YAMLConfig(str(file), **changes)
    for backbone in {"HGNetv2", "PResNet"} & config.yaml_cfg.keys():
        config.yaml_cfg[backbone]["pretrained"] = False
    return config


def targets_of(images: int, objects: int, device: torch.device) -> list[dict[str, Tensor]]:
    image, classes, boxes = (part.to(device) for part in scenes.random_labels(images, objects, 80))
    return [{"labels": classes[image == i].long(), "boxes": boxes[image == i]} for i in range(images)]


def as_leaves(outputs: Any) -> tuple[Any, list[Tensor]]:
    """Cut from the network's graph. A tensor that occurs twice stays one."""
    copies: dict[int, Tensor] = {}
    cut = tree_map_only(
        Tensor, lambda x: copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad)), outputs
    )
    return cut, [values for values in tree_leaves(copies) if values.requires_grad]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.originals", description=__doc__)
    parser.add_argument("config", type=Path, help="a YAML file in the repository's configs folder")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--objects", type=int, default=7, help="in each image")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contender")
    parser.add_argument("--rounds", type=int, default=21, help="of the whole step, on the rig")
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    warnings.filterwarnings("error", "The loss of this")  # or stock would be compared with itself
    torch.manual_seed(0)
    config = load(args.config)
    model, stock = config.model.train(), config.criterion.to(device)
    model.multi_scale = None
    with torch.no_grad():  # a new D-FINE's layers all predict the same distributions, and stock then skips a term
        for weights in model.decoder.parameters():
            if weights.requires_grad:
                weights.add_(torch.randn_like(weights), alpha=0.01)
    # The criterion's work does not depend on the size of the images.
    images, targets = torch.rand(args.batch, 3, 128, 128, device=device), targets_of(args.batch, args.objects, device)
    outputs, leaves = as_leaves(model.to(device)(images, targets))

    def step(criterion: Any) -> Tensor:
        total: Any = sum(criterion(outputs, targets).values())
        torch.autograd.grad(total, leaves, allow_unused=True)
        return total.detach()

    criteria = {"stock": stock, "patched": detr.patch(copy.deepcopy(stock))}
    works = {name: partial(step, criterion) for name, criterion in criteria.items()}
    assert_same_loss(works, device, 1e-5)
    if not is_on_the_rig():
        compared(f"loss, {args.batch * args.objects} objects", works, device, args.seconds)
        return
    counted(works)

    def loss(criterion: Any) -> Any:
        predicted = model(images, targets)
        with torch.autocast("cuda", enabled=False):
            return sum(criterion(predicted, targets).values())

    criteria["free"] = lambda predicted, _: {"loss": host.free_loss(predicted)}
    steps = {name: partial(host.step, model, partial(loss, criterion)) for name, criterion in criteria.items()}
    host.report("whole step", steps, args.rounds)


if __name__ == "__main__":
    main()
