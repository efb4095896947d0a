"""Counts the launches, host syncs and bytes that a piece of work costs a GPU. It needs the rig, tests.rigs.cuda."""

import gc
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from .measure import memory


class Counts(NamedTuple):
    launches: int  # of our kernels, and one for each of PyTorch's ops that has a CUDA kernel
    syncs: int  # each time that the host waits for the device: for a value, for a size, or in a blocking copy
    allocated: int
    peak: int


def is_on_the_rig() -> bool:
    return "tests.rigs.cuda" in sys.modules


def count(work: Callable[[], object]) -> Counts:
    """Runs `work` twice, and counts the second run. Its tensors must be on the current GPU."""
    from tests.rigs import cuda

    work()
    gc.collect()  # or what the first run left would be freed in the second, and lower its peak
    launches, syncs = cuda.launches(), cuda.syncs()
    used = memory(work, torch.device("cuda"))
    return Counts(cuda.launches() - launches, cuda.syncs() - syncs, used.allocated, used.peak)
