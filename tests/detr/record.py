"""Stores the results of the original criteria, and prints the digests of code that `detr.patch` does not know.

    python -m tests.detr.record path/to/D-FINE path/to/DEIM path/to/RT-DETR

The stored file comes from Peterande/D-FINE 4a1f73a, Intellindust-AI-Lab/DEIM 09d35d5 and lyuwenyu/RT-DETR 068dfde,
with torch 2.14 on a CPU. It holds numbers only.
"""

import importlib
import inspect
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch

from smoothciou_kernels._adapters.scanner import function_digest, methods, reached
from smoothciou_kernels.detr.sources import REPOSITORIES

from .cases import CASES, CLASSES, FILE, RANKS, SHIPPED, results

# Which repository, the folder in it, and the module.
MODULES = {
    "DFINECriterion": (0, ".", "src.zoo.dfine.dfine_criterion"),
    "DEIMCriterion": (1, ".", "engine.deim.deim_criterion"),
    "RTDETRCriterionv2": (2, "rtdetrv2_pytorch", "src.zoo.rtdetr.rtdetrv2_criterion"),
    "RTDETRCriterion": (2, "rtdetrv2_pytorch", "src.zoo.rtdetr.rtdetr_criterion"),
    "SetCriterion": (2, "rtdetr_pytorch", "src.zoo.rtdetr.rtdetr_criterion"),
}


def original(roots, config, changes):
    name, settings, _ = SHIPPED[config]
    root, folder, module = MODULES[name]
    top = module.partition(".")[0]
    if getattr(sys.modules.get(top), "__path__", None) != (path := [str(Path(roots[root], folder, top))]):
        for imported in [imported for imported in sys.modules if imported.partition(".")[0] == top]:
            del sys.modules[imported]
        sys.modules[top] = ModuleType(top)  # without its own __init__, which imports the data loaders
        sys.modules[top].__path__ = path
    matcher = importlib.import_module(f"{module.rpartition('.')[0]}.matcher").HungarianMatcher
    matcher = matcher({"cost_class": 2, "cost_bbox": 5, "cost_giou": 2}, use_focal_loss=True)
    return getattr(importlib.import_module(module), name)(matcher, num_classes=CLASSES, **settings | changes)


def record_rank(rank, roots, folder):
    torch.distributed.init_process_group("gloo", init_method=Path(folder, "meeting").as_uri(), rank=rank, world_size=2)
    found = {f"{config}: rank {rank}": results(original(roots, config, {}), config, RANKS[rank]) for config in SHIPPED}
    torch.save(found, Path(folder, str(rank)))


def main(roots):
    found, digests = {}, set()
    for case, (config, counts, changes, twist) in CASES.items():
        found[case] = results(criterion := original(roots, config, changes), config, counts, twist)
        with mock.patch.object(torch, "argsort", partial(torch.argsort, stable=True)):
            other = results(criterion, config, counts, twist)
        np.testing.assert_equal(other, found[case], f"{case} depends on how a sort leaves ties")
        for place in reached(REPOSITORIES, methods(type(criterion), type(criterion.matcher))):
            if not REPOSITORIES.knows(value := inspect.getattr_static(*place)):
                digests.add(function_digest(inspect.getsource(value)))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(record_rank, (roots, folder), 2)
        for rank in "01":
            found |= torch.load(Path(folder, rank), weights_only=False)
    np.savez_compressed(FILE, **{f"{case}: {part}": found[case][part] for case in found for part in found[case]})
    print("Unknown digests:", *sorted(digests) or ["none"])


if __name__ == "__main__":
    main(sys.argv[1:])
