"""Times several functions in turns, and names the hardware."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

Work = Callable[[], object]
_SHORTEST_TURN = 3e-3  # seconds: long enough to hide the wait for a GPU at its end


class Timing(NamedTuple):
    """Microseconds a call: the median of the turns, and their quartiles."""

    median_us: float
    low_us: float
    high_us: float


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    description = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", description.read_text()) if description.exists() else None
    return f"{model[1] if model else platform.processor()} {torch.backends.cpu.get_cpu_capability()}"


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    """Wall time a call, until the device has finished."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait(device)
    return (time.perf_counter() - start) / calls


def take_turns(contenders: Mapping[str, Work], device: torch.device, budget: float) -> dict[str, Timing]:
    """Each gets about `budget` seconds, in 5 to 300 turns, so that a change in the machine's load affects all."""
    once = {name: seconds(work, device) for name, work in contenders.items()}
    turns = max(5, min(300, int(budget / max(*once.values(), _SHORTEST_TURN))))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, work in contenders.items():
            samples[name].append(1e6 * seconds(work, device, max(1, int(budget / turns / once[name]))))
    quartiles = {name: statistics.quantiles(values, n=4, method="inclusive") for name, values in samples.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}
