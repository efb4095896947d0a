"""Builds, tests and benchmarks on a GPU in under 10 minutes, with no network. It goes on after a failure.

The exit status is 0 only if every step ran whole and passed.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 560
_EXCUSED = ("needs two GPUs",)


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: float  # its share of the time; what earlier steps leave over is added
    environment: tuple[tuple[str, str], ...] = ()
    folder: Path = ROOT
    skip: str = ""
    report: Path | None = None  # pytest's, which lists the tests that it skipped


def plan(out: Path, scratch: Path, rehearsal: bool) -> list[Step]:
    def python(*arguments: str | Path) -> list[str]:
        return [sys.executable, *map(str, arguments)]

    # Without pyproject.toml beside it, setup.py works with any setuptools.
    shutil.copytree(ROOT / "csrc", scratch / "csrc")
    shutil.copy(ROOT / "setup.py", scratch)
    arch = "90" if rehearsal else "{}{}".format(*torch.cuda.get_device_capability())
    build = python("setup.py", "-q", "build_ext", "--build-lib", scratch / "built" if rehearsal else ROOT)
    pytest = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--show-capture=no")
    workers = ["-n", str(min(14, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") and not rehearsal else []
    layouts = ["tests/test_layouts.py", "tests/detection/test_forms.py"]
    # Other files have no GPU test, and would only report the packages that they miss.
    with_routes = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"\broute\b|mark\.gpu", path.read_text("utf-8"))
    ]
    selection = ["-k", "view and ptx"] if rehearsal else ["-m", "gpu"]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    no_sanitizer = "compute-sanitizer is not installed" if not sanitizer else "it needs a GPU" if rehearsal else ""
    missing = [name for name in ("ultralytics", "polars") if not importlib.util.find_spec(name)]
    no_yolo = f"{' and '.join(missing)} must be installed" if missing else ""

    def tests(name: str, arguments: list[Any], seconds: float, skip: str = "") -> Step:
        report = scratch / f"{name}.xml"
        return Step(name, [*pytest, f"--junitxml={report}", *map(str, arguments)], seconds, skip=skip, report=report)

    def sanitized(tool: str, selection: str, seconds: float) -> Step:
        only_ours = [
            word
            for name in ("box_loss", "finish", "decode", "pick", "claim", "weigh", "terms", "total")
            for word in ("--kernel-name", f"kns={name}_kernel")
        ]
        command = [
            sanitizer or "",
            f"--tool={tool}",
            "--error-exitcode=1",
            *only_ours,
            *pytest,
            "-m",
            "gpu",
            *layouts,
            "-k",
            selection,
        ]
        # With a cache of allocations, a read past one tensor would land in another.
        return Step(tool, command, seconds, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),), skip=no_sanitizer)

    def bench(module: str, *small: str) -> list[str]:
        return python("-m", module, "--out", out, *(("--seconds", "0.01", *small) if rehearsal else ()))

    amp = ["tests/yolo/test_training.py::test_amp_training_on_a_gpu"]
    small = ("batch=2", "imgsz=64", "steps=2") if rehearsal else ("batch=16", "imgsz=640")
    return [
        Step("build", build, 60, (("SMOOTHCIOU_STRICT_BUILD", "1"), ("SMOOTHCIOU_CUDA_ARCHS", arch)), scratch),
        Step("check", python("-m", "smoothciou_kernels", "check"), 60),
        tests("tests", [*workers, *selection, *with_routes, "--deselect", *amp], 120),
        tests("amp", amp, 30, no_yolo),
        Step("bench", python("-m", "bench.training", *small), 45, skip=no_yolo),
        Step("benchmark", [*bench("bench", "--rows", "100"), "--full", "--seconds", "0.1"], 100),
        Step("criterion", bench("bench.criterion", "--batch", "2", "--imgsz", "64", "--crowd", "20"), 40, skip=no_yolo),
        Step("sweep", bench("bench.sweep"), 30, skip="it needs a GPU" if rehearsal else ""),
        sanitized("memcheck", "random_shapes or view or bad_label", 45),
        sanitized("racecheck", "mask_is_indexing or padding", 30),
    ]


def passed(step: Step) -> str:
    skipped = ElementTree.parse(step.report).iter("skipped") if step.report else ()
    reasons = [f"{test.get('message')}: {test.text}"[:200] for test in skipped if test.get("message") not in _EXCUSED]
    return f"INCOMPLETE: {len(reasons)} skipped, such as {reasons[0]}" if reasons else "ok"


def run(step: Step, seconds: float, log: TextIO) -> str:
    if step.skip:
        return f"SKIPPED: {step.skip}"
    print(f"\n===== {step.name}: {' '.join(step.command)}", file=log, flush=True)
    environment = os.environ | dict(step.environment, PYTHONUNBUFFERED="1")
    process = subprocess.Popen(
        step.command, cwd=step.folder, env=environment, stdout=log, stderr=log, start_new_session=True
    )
    try:
        return passed(step) if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports what it has
        try:
            process.wait(12)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        return "FAILED: out of time"


def run_all(steps: list[Step], out: Path, total_seconds: float = TOTAL_SECONDS) -> bool:
    deadline, outcomes, whole = time.monotonic() + total_seconds, [], True
    with (out / "gpu_check.log").open("w") as log:
        for done, step in enumerate(steps, 1):
            start = time.monotonic()
            outcome = run(step, deadline - start - sum(later.seconds for later in steps[done:] if not later.skip), log)
            outcomes.append(f"{step.name:<10} {time.monotonic() - start:4.0f} s  {outcome}")
            whole &= outcome == "ok"
            print(outcomes[-1], flush=True)
        print("\n===== summary", *outcomes, sep="\n", file=log)
    return whole


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the log and the results")
    parser.add_argument("--rehearse", action="store_true", help="run a small form of each step on the CPU")
    args = parser.parse_args(argv)
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse tries the steps without one")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        whole = run_all(plan(args.out.resolve(), Path(scratch), args.rehearse), args.out)
    print("Every step passed." if whole else "NOT PASSED: a step failed, or did not run whole.")
    print(f"The log and the results are in {args.out}")
    sys.exit(not whole)


if __name__ == "__main__":
    main()
