"""Two CUDA devices on a machine that has none. Import this before torch. docs/development.md explains it.

from tests.rigs import cuda

cuda.syncs()             # how often the host has waited for a device
cuda.launches()          # how many kernels were launched, torch's and ours
cuda.emulator.launches   # ours alone
cuda.meter()             # a context that lists the work in each launch of ours
cuda.only_the_host()     # a context for timing, in which no kernel runs
cuda.host_times(steps, rounds)   # the same for whole training steps
"""

from .runtime import syncs  # first, since it must be loaded before torch

# isort: split
from . import graphs, operators
from .kernels import emulator
from .steps import host_times
from .targets import compile_for
from .timing import only_the_host

__all__ = ["compile_for", "emulator", "host_times", "launches", "meter", "only_the_host", "syncs"]

meter = emulator.meter


def launches() -> int:
    """One of torch's ops counts as one launch, and a copy between devices as none."""
    return operators.launches + emulator.launches


operators.replace()
graphs.replace()
