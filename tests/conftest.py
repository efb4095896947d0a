import os

import pytest
import torch

from bench.offline import keep_ultralytics_offline

HAS_GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if HAS_GPU else "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
keep_ultralytics_offline()

from .routes import ROUTES, activate  # noqa: E402

# test_without_gpu.py runs these in a process of their own, where Triton compiles.
collect_ignore = [] if os.environ.get("SMOOTHCIOU_TEST_COMPILED") else ["compiled"]


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * name.endswith("-gpu")) for name in ROUTES])
def route(request, monkeypatch):
    """Every way in which a call can be computed. `only_routes` narrows it."""
    return activate(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _seeded_and_placed(request):
    if request.node.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
