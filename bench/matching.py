"""Times `linear_assignment` beside scipy. On the rig it counts instructions instead.

If torch-linear-assignment is installed, its Triton kernel is a contender too.
"""

import argparse
import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smoothciou_kernels import linear_assignment

from . import measure
from .counting import is_on_the_rig
from .frameworks import compared

PROBLEMS = 1456  # RF-DETR's 13 groups in 7 layers, for 16 images
EMULATED = 8


def detr_costs(problems: int, objects: int, queries: int, trained: bool) -> Tensor:
    """A new model's queries lie anywhere. A trained model's lie near the objects, several to each."""
    targets = torch.cat((torch.rand(problems, objects, 2), 0.02 + 0.2 * torch.rand(problems, objects, 2)), 2)
    boxes = torch.rand(problems, queries, 4) * torch.tensor([1, 1, 0.3, 0.3])
    if trained:
        boxes = targets[:, torch.randint(objects, (queries,))] + 0.01 * torch.randn_like(boxes)
    return 5 * (boxes[:, None] - targets[:, :, None]).abs().sum(3) + 2 * torch.rand(problems, 1, queries)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.matching", description=__doc__)
    parser.add_argument("--objects", type=int, nargs="+", default=[7, 30, 100], help="in each problem")
    parser.add_argument("--queries", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender")
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    solvers: dict[str, Any] = {"ours": linear_assignment}
    if device.type == "cuda" and importlib.util.find_spec("torch_linear_assignment"):
        solvers["torch-linear-assignment"] = importlib.import_module("torch_linear_assignment").batch_linear_assignment
    for objects in args.objects:
        for trained in (False, True):
            torch.manual_seed(0)
            title = f"{objects} objects, {'trained' if trained else 'new'} model"
            costs = detr_costs(EMULATED if is_on_the_rig() else PROBLEMS, objects, args.queries, trained).to(device)
            works = {name: partial(solver, costs) for name, solver in solvers.items()}
            if is_on_the_rig():
                counts = {name: instructions(work) * PROBLEMS / EMULATED for name, work in works.items()}
                print(f"{title:<28}", *(f"  {name} {count / 1e6:6.1f} million" for name, count in counts.items()))
            else:
                compared(
                    title,
                    {"stock": partial(linear_assignment, costs, backend="reference"), **works},
                    device,
                    args.seconds,
                )


def instructions(work: Any) -> int:
    """The last launch's. Those before it verify a new variant."""
    from tests.rigs import cuda

    with cuda.meter() as launches:
        work()
    return launches[-1].instructions


if __name__ == "__main__":
    main()
