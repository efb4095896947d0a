"""What the benchmarks share: arguments, memory, and a record of where they ran."""

import argparse
import json
import os
import platform
import re
import subprocess
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from smoothciou_kernels.diagnostics.timing import Work as Work
from smoothciou_kernels.diagnostics.timing import seconds as seconds
from smoothciou_kernels.diagnostics.timing import take_turns as take_turns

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
    os.environ["KINETO_LOG_LEVEL"] = "6"  # below that, the profiler prints each start and stop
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
