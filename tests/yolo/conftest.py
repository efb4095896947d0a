import pytest
import torch

from .helpers import QUICK, make_data


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    from ultralytics.utils import SETTINGS

    SETTINGS.update(sync=False)
    for name in ("get_github_assets", "safe_download"):  # it looks for any missing .pt file there, offline or not
        monkeypatch.setattr(f"ultralytics.utils.downloads.{name}", lambda *_, **__: pytest.fail("a file is missing"))
    monkeypatch.chdir(tmp_path)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(1)


@pytest.fixture
def arguments(tmp_path):
    return QUICK | {"data": make_data(tmp_path / "data"), "epochs": 2, "project": str(tmp_path), "name": "run"}


@pytest.fixture
def log(caplog):
    from ultralytics.utils import LOGGER

    LOGGER.addHandler(caplog.handler)
    yield caplog
    LOGGER.removeHandler(caplog.handler)


@pytest.fixture
def uses(monkeypatch):
    """(whether training, the options) for each use of our loss by a model, which leaves out the start-up comparison."""
    from smoothciou_kernels.yolo.criterion.criterion import Criterion
    from smoothciou_kernels.yolo.criterion.live import LiveLoss

    seen, call, use = [], Criterion.__call__, LiveLoss.terms

    def recorded_use(live, mean):
        seen.append((torch.is_grad_enabled(), {"kind": live.settings.kind, **live.box_terms[0].settings}))
        return use(live, mean)

    def recorded_call(*arguments):
        with monkeypatch.context() as inside:
            inside.setattr(LiveLoss, "terms", recorded_use)
            return call(*arguments)

    monkeypatch.setattr(Criterion, "__call__", recorded_call)
    return seen
