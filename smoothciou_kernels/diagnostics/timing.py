"""Times several functions in turns, and names the hardware."""

import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Work = Callable[[], object]
Clock = Callable[[], float]
_SHORTEST_TURN = 3e-3  # seconds: long enough to hide the wait for a GPU at its end


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    description = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", description.read_text()) if description.exists() else None
    return f"{model[1] if model else platform.processor()} {torch.backends.cpu.get_cpu_capability()}"


def seconds(work: Work, device: torch.device, calls: int = 1, clock: Clock = time.perf_counter) -> float:
    """The time of a call, until the device has finished."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = clock()
    for _ in range(calls):
        work()
    wait(device)
    return (clock() - start) / calls


def take_turns(
    works: Mapping[str, Work], device: torch.device, budget: float, fewest: int = 5, clock: Clock = time.perf_counter
) -> dict[str, list[float]]:
    """Seconds a call, in each turn. Each gets about `budget` seconds, and a change in load affects all."""
    for work in works.values():  # the first call may compile
        work()
    once = {name: seconds(work, device) for name, work in works.items()}
    for name in works:  # a quick call that was held up once would get turns too short to warm the caches
        once[name] = min([once[name], *(seconds(works[name], device) for _ in range(9 * (once[name] < budget / 9)))])
    turns = max(fewest, min(300, int(budget / max(*once.values(), _SHORTEST_TURN))))
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(turns):
        for name, work in works.items():
            samples[name].append(seconds(work, device, max(1, int(budget / turns / once[name])), clock))
    return samples
