"""`smoothciou check`: whether each backend is right on this machine, and how much faster than eager PyTorch."""

import argparse
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

from .. import __version__
from ..core import backends
from ..core.backends.interface import FailedError, UnusableError
from ..diagnostics import checks, speed


class Result(NamedTuple):
    device: str
    backend: str
    check: str
    status: str  # "ok", "FAILED", or "absent" for a backend that is not installed
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<7}{self.device:<8}{self.backend:<11}{self.check:<15}{self.detail}"


def machine() -> dict[str, str]:
    found = {"python": f"{platform.python_version()} on {platform.platform()}", "smoothciou_kernels": __version__}
    for package in ("torch", "triton", "triton-windows", "numpy", "ultralytics"):
        for installed in metadata.distributions(name=package):
            found.setdefault(package, installed.version)
    for device in backends.devices()[1:]:
        major, minor = torch.cuda.get_device_capability(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"sm_{major}{minor}, CUDA {torch.version.cuda}"
        found[str(device)] = f"{torch.cuda.get_device_name(device)}, {toolkit}"
    return found


def _checked(device: torch.device, backend: str, timed: bool) -> Iterator[Result]:
    def result(check: str, status: str, detail: str) -> Result:
        return Result(str(device), backend, check, status, " ".join(detail.split()))

    def attempted(name: str, check: checks.Check) -> Result:
        try:
            return result(name, "ok", check(backend, device))
        except Exception as error:
            cause = str(error) if isinstance(error, FailedError) else f"{type(error).__name__}: {error}"
            return result(name, "FAILED", cause)

    try:
        kernel = backends.choose(backend, device)
    except UnusableError as error:
        if isinstance(error, FailedError) or device.type != "cpu" or backend != "triton":
            yield result("first use", "FAILED" if isinstance(error, FailedError) else "absent", str(error))
        return
    if backend != "reference":
        yield result("first use", "ok", kernel.detail)
    is_right = True
    for name, check in checks.checks_for(kernel, device).items():
        yield (found := attempted(name, check))
        is_right &= found.status == "ok"
    if timed and is_right and backend != "reference":
        yield attempted("speed", speed.against_eager)


def main(words: list[str]) -> int:
    """Returns the exit status."""
    description = "Tests each backend on each device against float64, and times it against eager PyTorch."
    parser = argparse.ArgumentParser("smoothciou check", description=description)
    parser.add_argument("--json", action="store_true", help="print everything as JSON, for a bug report")
    parser.add_argument("--no-speed", action="store_true", help="leave out the timing")
    args = parser.parse_args(words)
    described, results = machine(), []
    if not args.json:
        print(", ".join(f"{name} {text}" for name, text in described.items()), flush=True)
    for device in backends.devices():
        for backend in ("triton", "native", "reference"):
            for result in _checked(device, backend, not args.no_speed):
                results.append(result)
                if not args.json:
                    print(result, flush=True)
    failures = sum(result.status == "FAILED" for result in results)
    report: dict[str, Any] = {"machine": described, "results": [r._asdict() for r in results], "passed": not failures}
    no_gpu = "" if len(backends.devices()) > 1 else " torch sees no NVIDIA or AMD GPU, so only the CPU was checked."
    verdict = f"{failures} FAILED. Please report that with `smoothciou check --json`." if failures else "All passed."
    print(json.dumps(report, indent=2) if args.json else verdict + no_gpu)
    return int(failures > 0)
