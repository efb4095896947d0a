"""Two CUDA devices on a machine that has none. Import this before torch. docs/development.md explains it.

from tests.rigs import cuda

cuda.syncs()             # how often the host has waited for a device
cuda.emulator.launches   # how many of our own kernels were launched
cuda.only_the_host()     # a context for timing, in which no kernel runs
"""

from .runtime import syncs  # first, since it must be loaded before torch

# isort: split
from . import graphs, operators
from .kernels import emulator
from .targets import compile_for
from .timing import only_the_host

__all__ = ["compile_for", "emulator", "only_the_host", "syncs"]

operators.replace()
graphs.replace()
