"""Counts the work in each launch that the emulator executes. meter.h does the counting. None of it is a time."""

import contextlib
import ctypes
import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .parse import Program

# The first that matches is an instruction's role. The assembler removes nearly all of the first kind.
ROLES = {
    r"mov|ld\.param|cvta|cvt\.[us](32|64)\.u(32|64)|ret|trap": 0,
    r"ld\.global": 2,
    r"(st|atom|red)\.global": 3,
    r"bra|bar(?!\.warp)": 4,
    r"": 1,
}
SECTOR_BYTES = 32


class Launch(NamedTuple):
    name: str
    blocks: int
    instructions: int  # PTX instructions, each counted once for a whole warp
    bytes_asked: int  # by loads from global memory, in the whole sectors that each warp's load touches
    longest_block: int  # the instructions of the block that has most, which one multiprocessor must issue alone
    chain: int  # the most loads from global memory that each wait for the one before
    float64: int  # the instructions in float64, which most GPUs run 32 or 64 times more slowly
    by_line: Counter[str]  # the instructions of each source line


@functools.cache
def _rows(program: Program) -> np.ndarray:
    """Each row's role, and how many of its operands are results."""
    rows = []
    for source, before, row in zip(program.sources, [None, *program.sources], program.rows, strict=False):
        name, operands = re.match(r"`(?:@\S+ )?([^\s`]+)", source)[1], row[8]
        role = next(role for pattern, role in ROLES.items() if re.match(pattern, name))
        results = {"ld": operands - 2, "ldmatrix": operands - 2, "shfl": 2}.get(name.split(".")[0], 1)
        # parse.py makes several rows of some instructions.
        rows.append((role * (source != before), 0 if re.match("st|bra|bar", name) else min(results, operands)))
    return np.array(rows, np.int32)


@contextlib.contextmanager
def metered(machine: ctypes.CDLL, program: Program, blocks: int, launches: list[Launch]) -> Iterator[None]:
    """Appends the launch that is made inside."""
    rows = _rows(program)
    executed = np.zeros(len(rows), np.uint64)
    meter = np.array([rows.ctypes.data, executed.ctypes.data, 0, 0, 0], np.uint64)
    machine.ptxrun_meter(meter.ctypes)
    try:
        yield
    finally:
        machine.ptxrun_meter(None)
    by_line, float64, (sectors, longest_block, chain) = Counter(), 0, meter[2:].tolist()
    for source, times in zip(program.sources, executed.tolist(), strict=True):
        by_line[source.rpartition("(")[2][:-1]] += times
        float64 += times * (".f64" in source)
    counts = by_line.total(), SECTOR_BYTES * sectors, longest_block, chain, float64
    launches.append(Launch(program.name, blocks, *counts, by_line))
