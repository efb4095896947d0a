"""Measures the memory that tensors take, on a CPU or a GPU."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass
class Memory:
    """In bytes. All stay 0 on a device that torch does not count them for."""

    peak: int = 0  # above what was held before
    allocated: int = 0  # in all allocations
    held: int = 0  # before; known only on a GPU


@contextmanager
def memory_used(device: torch.device) -> Iterator[Memory]:
    """Yields figures that are filled in when the block ends. On a CPU this runs torch's profiler, which is slow."""
    used = Memory()
    if device.type == "cpu":
        os.environ["KINETO_LOG_LEVEL"] = "6"  # Ultralytics' 5 lets the profiler print each start and stop
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield used
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
            events = [each for each in json.loads(trace.read_bytes())["traceEvents"] if each.get("name") == "[memory]"]
        live: dict[int, int] = {}  # by address, so that freeing an older tensor does not lower the peak
        total = 0
        for event in sorted(events, key=lambda event: event["ts"]):
            address, size = event["args"]["Addr"], max(event["args"]["Bytes"], 0)
            total += size - live.get(address, 0)
            live[address], used.peak, used.allocated = size, max(used.peak, total), used.allocated + size
    elif device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        used.held, allocated = torch.cuda.memory_allocated(device), _ever_allocated(device)
        yield used
        used.peak = torch.cuda.max_memory_allocated(device) - used.held
        used.allocated = _ever_allocated(device) - allocated
    else:
        yield used


def _ever_allocated(device: torch.device) -> int:
    return torch.cuda.memory_stats(device).get("allocated_bytes.all.allocated", 0)
