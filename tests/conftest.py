import contextlib
import dataclasses
import gc
import importlib.util
import os
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

from bench.offline import keep_ultralytics_offline

HAS_GPU = torch.cuda.is_available()
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
keep_ultralytics_offline()

from bench.counting import is_on_the_rig  # noqa: E402
from smoothciou_kernels.core import backends, plan  # noqa: E402

from .routes import ROUTES, activated, as_parameters  # noqa: E402
from .sampling import quick_sample, sample  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run only GPU tests, with N cases of each function")
    parser.addoption("--quick-sample", action="store_true", help="run a few GPU tests: each backend, kind and adapter")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "emulator" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip("needs a CUDA GPU, or `-p tests.rigs.cuda`"))
        if item.get_closest_marker("real_gpu") and is_on_the_rig():
            item.add_marker(pytest.mark.skip("needs a real GPU"))
    if (cases := config.getoption("sample")) or config.getoption("quick_sample"):
        chosen = sample(items, cases) if cases else quick_sample(items)
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    if reasons:
        terminalreporter.line("Skipped: " + "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common()))


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk through all the imported modules and the tests


@pytest.fixture(params=as_parameters(ROUTES))
def route(request):
    """Every way in which a call can be computed. `only_routes` narrows it."""
    with contextlib.ExitStack() as stack:
        yield activated(request.param, stack)


@pytest.fixture
def emulator():
    """What executes our kernels on the rig. A test that takes it is a GPU test, which a real GPU skips."""
    if not is_on_the_rig():
        pytest.skip("needs the rig")
    from .rigs.cuda import emulator

    with mock.patch.object(emulator, "settings", dataclasses.replace(emulator.settings)):
        yield emulator


@pytest.fixture
def untried(monkeypatch):
    """No backend has been loaded yet. List it after `route`."""
    monkeypatch.setattr(backends, "_loaded", {})


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    plan.plans.clear()
    backends.verify._warned.clear()


@pytest.fixture(autouse=True)
def _polars_is_optional(monkeypatch):
    """Ultralytics imports it only to copy results.csv into a checkpoint, and a GPU machine may not have it."""
    trainer = sys.modules.get("ultralytics.engine.trainer")
    if trainer and not importlib.util.find_spec("polars"):
        monkeypatch.setattr(trainer.BaseTrainer, "read_results_csv", lambda _: {})
