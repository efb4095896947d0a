"""What the benchmarks share: arguments, timing, memory, and a record of where they ran."""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from smoothciou_kernels.diagnostics import timing
from smoothciou_kernels.diagnostics.memory import Memory, memory_used
from smoothciou_kernels.diagnostics.timing import Work as Work
from smoothciou_kernels.diagnostics.timing import device_name as device_name
from smoothciou_kernels.diagnostics.timing import seconds as seconds

ROOT = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser, seconds: float = 0.5) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each contender in each case")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / "bench", help="the committed results are in bench/results"
    )


def prepare(args: argparse.Namespace) -> torch.device:
    torch.set_num_threads(args.threads)
    device = torch.empty(0, device=args.device).device
    print(f"{device_name(device)}, {args.threads} CPU thread(s), torch {torch.__version__}")
    return device


def memory(work: Work, device: torch.device) -> Memory:
    with memory_used(device) as used:
        work()
    return used


class Timing(NamedTuple):
    """Microseconds a call: the median of the turns, and their quartiles."""

    median_us: float
    low_us: float
    high_us: float


def turns(works: Mapping[str, Work], device: torch.device, budget: float, fewest: int = 5) -> dict[str, list[float]]:
    """On one CPU thread it reads the process's own time, which other programs do not add to. Windows' is too coarse."""
    is_alone = device.type == "cpu" and torch.get_num_threads() == 1 and sys.platform != "win32"
    return timing.take_turns(works, device, budget, fewest, time.process_time if is_alone else time.perf_counter)


def take_turns(works: Mapping[str, Work], device: torch.device, budget: float) -> dict[str, Timing]:
    quartiles = {
        name: statistics.quantiles(times, method="inclusive") for name, times in turns(works, device, budget).items()
    }
    return {name: Timing(1e6 * median, 1e6 * low, 1e6 * high) for name, (low, median, high) in quartiles.items()}


def medians(works: Mapping[str, Work], device: torch.device, budget: float) -> dict[str, float]:
    return {name: found.median_us for name, found in take_turns(works, device, budget).items()}


def commit() -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def save(folder: Path, device: torch.device, section: str, results: Any) -> Path:
    """Puts one benchmark's results into the device's file, beside those of the others."""
    name = device_name(device)
    path = folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
    packages = ("torch", "triton", "torchvision", "ultralytics")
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
