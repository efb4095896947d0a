"""Times contenders in turns, measures their memory, and records where that was done."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

RESULTS = Path(__file__).with_name("results")
Work = Callable[[], object]


class Timing(NamedTuple):
    """Microseconds a call: the median of the turns, and their quartiles."""

    median_us: float
    low_us: float
    high_us: float


def add_arguments(parser: argparse.ArgumentParser, seconds: float = 0.5) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each contender in each case")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")


def prepare(args: argparse.Namespace) -> torch.device:
    torch.set_num_threads(args.threads)
    device = torch.empty(0, device=args.device).device
    print(f"{device_name(device)}, {args.threads} CPU thread(s), torch {torch.__version__}")
    return device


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
    """Each gets about `budget` seconds, in 5 to 25 turns, so that a drift of the machine hits all alike."""
    once = {name: seconds(work, device) for name, work in contenders.items()}
    turns = max(5, min(25, int(budget / max(once.values()))))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, work in contenders.items():
            samples[name].append(1e6 * seconds(work, device, max(1, int(budget / turns / once[name]))))
    quartiles = {name: statistics.quantiles(values, n=4, method="inclusive") for name, values in samples.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


class Memory(NamedTuple):
    peak: int  # bytes above what was held before
    allocated: int  # bytes in all allocations


def memory(work: Work, device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)
        work()
        after = torch.cuda.memory_stats(device)
        peak = after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"]
        return Memory(peak, after["allocated_bytes.all.allocated"] - before["allocated_bytes.all.allocated"])
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    changes = [event.nbytes() for event in events]
    return Memory(max(accumulate(changes, initial=0)), sum(change for change in changes if change > 0))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    description = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", description.read_text()) if description.exists() else None
    return f"{model[1] if model else platform.processor()} {torch.backends.cpu.get_cpu_capability()}"


def commit() -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=RESULTS.parent, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def save(folder: Path, device: torch.device, section: str, results: Any) -> Path:
    """Puts one benchmark's results into the device's file, beside those of the others."""
    name = device_name(device)
    path = folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
    packages = ("smoothciou_kernels", "torch", "triton", "torchvision", "ultralytics")
    versions = {package: found.version for package in packages for found in metadata.distributions(name=package)}
    stamp = {"commit": commit(), "versions": {"python": platform.python_version(), **versions}}
    content = json.loads(path.read_bytes()) if path.exists() else {}
    content = {"device": name, **stamp} | content | stamp
    section += f", {torch.get_num_threads()} threads" if torch.get_num_threads() > 1 else ""
    content[section] = {**stamp, "results": results}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(json.loads(json.dumps(content), parse_float=lambda x: float(f"{float(x):.4g}")), indent=1) + "\n"
    )
    return path
