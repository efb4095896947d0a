import contextlib
import os

import pytest
import torch

from bench.offline import keep_ultralytics_offline

HAS_GPU = torch.cuda.is_available()
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
keep_ultralytics_offline()

from smoothciou_kernels.core import backends, plan  # noqa: E402

from .routes import ROUTES, activated, as_parameters, emulated  # noqa: E402


@pytest.fixture(params=as_parameters(ROUTES))
def route(request):
    """Every way in which a call can be computed. `only_routes` narrows it."""
    with contextlib.ExitStack() as stack:
        yield activated(request.param, stack)


@pytest.fixture
def emulator():
    """The CPU counts as an sm_90 GPU, for "auto" too."""
    with emulated() as gpu:
        yield gpu


@pytest.fixture
def untried(monkeypatch):
    """No backend has been loaded yet. List it after `emulator` or `route`."""
    monkeypatch.setattr(backends, "_loaded", {})


@pytest.fixture(autouse=True)
def _fresh(request):
    if request.node.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
    plan.plans.clear()
    backends._warned.clear()
