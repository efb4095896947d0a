"""Tests and benchmarks on a GPU, in stages, with no network. It goes on after a failure.

The extensions are built first if they are missing or stale. That and any one stage take under 10 minutes together.
The exit status is 0 only if every stage ran whole and passed.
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
from typing import NamedTuple, TextIO
from xml.etree import ElementTree

import torch

from smoothciou_kernels.core.backends import native
from smoothciou_kernels.core.backends.interface import UnusableError

ROOT = Path(__file__).resolve().parents[1]
BUILD_SECONDS, STAGE_SECONDS, SECONDS_TO_STOP = 110, 460, 10
_DETRS, _TORCHVISION = ("detr", "deformable_detr", "rt_detr", "d_fine", "deimv2", "lw_detr"), ("fcos", "retinanet")
# The most telling come first.
STAGES = {
    "check": "smoothciou check: each backend against float64, with streams and graphs",
    "train": "Ultralytics' trainer in mixed precision, stock beside ours",
    "models": "each supported kind of model against stock; no test may be skipped",
    "tests": "every GPU test",
    "loss": "the loss's speed against eager PyTorch",
    "criterion": "the criterion's speed against stock",
    "step": "smoothciou bench: real training steps against stock",
    "tasks": "the criteria of segment and pose models against stock",
    "task-steps": "whole steps of segment and pose models against stock",
    "obb": "an OBB model's criterion and whole step against stock",
    "rt-detr": "the loss of Ultralytics' RT-DETR against stock",
    **dict.fromkeys(_DETRS, "the loss of this model from transformers against stock"),
    **dict.fromkeys(_TORCHVISION, "the loss of this model from torchvision against stock"),
    "matching": "linear_assignment against scipy",
    "memcheck": "compute-sanitizer, for stray memory accesses",
    "racecheck": "compute-sanitizer, for races in shared memory",
    "sweep": "block sizes and warps",
    "full": "the loss's whole benchmark, with every kind and torch.compile",
}
_NEEDS = {
    **dict.fromkeys(("train", "criterion", "step", "tasks", "task-steps", "obb", "rt-detr"), "ultralytics"),
    **dict.fromkeys(_DETRS, "transformers"),
    **dict.fromkeys(_TORCHVISION, "torchvision"),
}
_TASK_TESTS = ("tests/detection/test_masks.py", "tests/detection/test_keypoints.py")
# A test may be skipped for these reasons, which say nothing against the product.
_EXCUSED = re.compile(r"needs (two GPUs|the rig|a real GPU)|could not import '[\w.]+'|module '\w+' has __version__")


class Model(NamedTuple):
    tests: tuple[str, ...]  # against stock. They must run on a real GPU, so they take no `emulator`.
    stages: tuple[str, ...]  # that time it


# By a pattern that finds its row in the README's table of supported models.
MODELS = {
    "YOLO-World": Model(
        ("tests/detection/test_against_stock.py::test_assignment_losses_and_gradients_are_stocks",),
        ("criterion", "step"),
    ),
    "segment and pose": Model(
        ("tests/detection/test_tasks.py::test_losses_and_gradients_are_stocks",), ("tasks", "task-steps")
    ),
    "OBB": Model(("tests/yolo/test_obb.py::test_probiou_gives_ultralytics_losses_and_gradients",), ("obb",)),
    "yolo.md#rt-detr": Model(("tests/yolo/test_rt_detr.py::test_on_a_gpu_too",), ("rt-detr",)),
    "transformers": Model(("tests/transformers/test_families.py::test_on_a_gpu_it_is_stocks",), _DETRS),
    "torchvision": Model(("tests/torchvision/test_patching.py::test_on_a_gpu_the_losses_are_stocks",), _TORCHVISION),
    # Their repositories are not here. transformers' ports of them run the same criterion of ours.
    r"docs/detrs?\.md|repositor": Model(
        (
            "tests/detr/test_originals.py::test_the_results_are_the_originals",
            "tests/detection/test_set_criterion.py::test_it_equals_the_plain_form",
            "tests/test_matching.py::test_the_total_is_scipys",
        ),
        ("rt_detr", "d_fine", "deimv2", "matching"),
    ),
}
MODEL_TESTS = [test for model in MODELS.values() for test in model.tests]


class Stage(NamedTuple):
    name: str
    command: list[str]
    seconds: float = STAGE_SECONDS
    environment: tuple[tuple[str, str], ...] = ()
    folder: Path = ROOT
    skip: str = ""
    report: Path | None = None  # pytest's, which lists the tests that it skipped


def is_built() -> bool:
    try:
        return all(native.import_extension(name, "") for name in ("_cpu", "_cuda"))
    except UnusableError:
        return False


def build(scratch: Path, arch: str) -> Stage:
    """In a copy: without pyproject.toml beside it, setup.py works with any setuptools."""
    shutil.copytree(ROOT / "csrc", scratch / "csrc")
    shutil.copy(ROOT / "setup.py", scratch)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", str(ROOT)]
    environment = ("SMOOTHCIOU_STRICT_BUILD", "1"), ("SMOOTHCIOU_CUDA_ARCHS", arch)
    return Stage("build", command, BUILD_SECONDS, environment, scratch)


def _files_with_gpu_tests() -> list[str]:
    """The others would only report the packages that they miss."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if re.search(r"route|mark\.gpu", file.read_text("utf-8"))]


def _under_sanitizer(tests: Stage) -> Stage:
    """It watches only our own kernels. The stage's name is that of its tool."""
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin")
    if not sanitizer:
        return tests._replace(skip="compute-sanitizer is not installed")
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("smoothciou_kernels/**/*.py"))
    kernels = sorted(set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE)))  # the extension has the same names
    command = [sanitizer, f"--tool={tests.name}", "--error-exitcode=1", "--report-api-errors=no"]
    command += [word for kernel in kernels for word in ("--kernel-name", f"kns={kernel}")]
    # With a cache of allocations, a read past one tensor would land in another.
    return tests._replace(command=command + tests.command, environment=(("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),))


def plan(out: Path, scratch: Path, rehearsal: bool) -> dict[str, Stage]:
    def module(name: str, words: str, small: str = "", *more: str) -> Stage:
        """A rehearsal runs on the rig, and adds the `small` arguments."""
        rig, sizes = (["tests.rigs.cuda"], small.split()) if rehearsal else ([], [])
        return Stage(name, [sys.executable, "-m", *rig, *words.split(), *more, *sizes])

    def tests(name: str, *arguments: str, small: str = "") -> Stage:
        report = scratch / f"{name}.xml"
        words = "pytest -q -m gpu -p no:cacheprovider --tb=short --show-capture=no --continue-on-collection-errors"
        return module(name, words, small, f"--junitxml={report}", *arguments)._replace(report=report)

    def benchmark(name: str, words: str, small: str) -> Stage:
        return module(name, words, f"--seconds 0.01 {small}", "--out", str(out))

    def sanitized(tool: str, selection: str) -> Stage:
        stage = tests(
            tool, "tests/core/test_layouts.py", "tests/detection/test_forms.py", *_TASK_TESTS, "-k", selection
        )
        return stage if rehearsal else _under_sanitizer(stage)

    workers = ["-n", str(min(12, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") and not rehearsal else []
    tasks = "bench.tasks --models yolo11n-seg yolo26n-seg yolo11n-pose yolo26n-pose --batch 16"
    few_objects = "--batch 2 --imgsz 64 --objects 2 --rounds 1"
    stages = [
        module("check", "smoothciou_kernels check", "--no-speed"),
        tests("train", "tests/yolo/test_training.py::test_amp_training_on_a_gpu"),
        tests("models", *workers, *MODEL_TESTS, small="--quick-sample"),
        tests("tests", *workers, *_files_with_gpu_tests(), small="-k side_stream"),
        benchmark("loss", "bench --rows 100 2000 20000 1000000 16000000", "--rows 100"),
        benchmark("criterion", "bench.criterion", "--batch 2 --imgsz 64 --crowd 20"),
        module("step", "bench.training device=0", "batch=2 imgsz=64 steps=2 workers=0"),
        benchmark("tasks", f"{tasks} --criterion-only", few_objects),
        benchmark("task-steps", tasks, f"{few_objects} --models yolo11n-seg"),
        benchmark("obb", "bench.criterion --model yolo11n-obb --imgsz 1024", "--batch 2 --imgsz 64 --crowd 20"),
        module("rt-detr", "bench.rt_detr", "--batch 2"),
        *(
            module(name, f"bench.frameworks {name} --imgsz 320", "--batch 2 --imgsz 192 --seconds 0.01")
            for name in (*_DETRS, *_TORCHVISION)
        ),
        module("matching", "bench.matching", "--objects 7 --seconds 0.01"),
        sanitized("memcheck", "random_shapes or view or bad_label or whole_masks or agrees_with"),
        sanitized("racecheck", "mask_is_indexing or padding or soft"),
        benchmark("sweep", "bench.sweep", "--rows 100"),
        benchmark("full", "bench --full --seconds 0.2", "--rows 100"),
    ]
    missing = {name: package for name, package in _NEEDS.items() if not importlib.util.find_spec(package)}
    return {
        stage.name: stage._replace(skip=f"{missing[stage.name]} is not installed") if stage.name in missing else stage
        for stage in stages
    }


def _verdict_on_skips(stage: Stage) -> str:
    skipped = ElementTree.parse(stage.report).iter("skipped") if stage.report else ()
    reasons = [f"{test.get('message')}: {test.text}" for test in skipped]
    if unexcused := [reason for reason in reasons if stage.name == "models" or not _EXCUSED.search(reason)]:
        return f"INCOMPLETE: {len(unexcused)} skipped, such as {unexcused[0][:200]}"
    excuses = sorted({excuse[0] for reason in reasons if (excuse := _EXCUSED.search(reason))})
    return f"ok, with {len(reasons)} skipped: {'; '.join(excuses)}" if reasons else "ok"


def run(stage: Stage, log: TextIO) -> str:
    if stage.skip:
        return f"SKIPPED: {stage.skip}"
    print(f"\n===== {stage.name}: {' '.join(stage.command)}", file=log, flush=True)
    environment = os.environ | dict(stage.environment, PYTHONUNBUFFERED="1")
    process = subprocess.Popen(
        stage.command, cwd=stage.folder, env=environment, stdout=log, stderr=log, start_new_session=True
    )
    try:
        status = process.wait(stage.seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports what it has
        try:
            process.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        return "FAILED: out of time"
    return f"FAILED with status {status}" if status else _verdict_on_skips(stage)


def run_all(stages: list[Stage], out: Path) -> bool:
    all_passed = True
    with (out / "gpu_check.log").open("a") as log:
        for stage in stages:
            start = time.monotonic()
            outcome = run(stage, log)
            all_passed &= outcome.startswith("ok")
            for file in (log, sys.stdout):
                print(f"{stage.name:<15} {time.monotonic() - start:4.0f} s  {outcome}", file=file, flush=True)
    return all_passed


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.gpu_check",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:<17}{purpose}" for name, purpose in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default all, in the order below")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / "gpu", help="the folder for the log and the results"
    )
    parser.add_argument("--rehearse", action="store_true", help="run a small form of each stage on the rig")
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse tries the stages without one")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        planned = plan(args.out.resolve(), Path(scratch), args.rehearse)
        stages = [planned[name] for name in args.stages or STAGES]
        if not is_built():
            arch = "90" if args.rehearse else "{}{}".format(*torch.cuda.get_device_capability())
            stages.insert(0, build(Path(scratch), arch))
        all_passed = run_all(stages, args.out)
    print("Every stage passed." if all_passed else "NOT PASSED: a stage failed, or did not run whole.")
    print(f"The log and the results are in {args.out}")
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
