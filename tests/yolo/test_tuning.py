"""tune() on a patched model."""

import subprocess

import pytest

from .helpers import TINY

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.engine import trainer, tuner
from ultralytics.utils import YAML

from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import patch
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.training.record import read_record

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(tuner, "plot_tune_results", lambda *_: None)


def test_each_trial_trains_with_our_loss_and_its_own_settings(arguments, tmp_path, uses):
    arguments |= {"epochs": 1, "space": {"kind_scale": (0.1, 1.5), "scale": (0.2, 0.2), "class_gamma": (1, 1)}}
    model, folder, stock_tuner = (
        patch(YOLO(TINY), "shape_iou", scale=0.5, class_loss="focal"),
        tmp_path / "run",
        tuner.Tuner,
    )
    model.tune(iterations=1, **arguments)
    assert {options["scale"] for _, options in uses} == {0.5}
    best = folder / "weights" / "best.pt"
    assert read_record(best).loss["class_gamma"] == 1 and YOLO(best).ckpt["train_args"]["scale"] == 0.2
    assert YAML.load(folder / "best_hyperparameters.yaml") == {"kind_scale": 0.5, "scale": 0.2, "class_gamma": 1}

    with pytest.raises(ValueError, match="another loss"):
        patch(YOLO(TINY), "shape_iou", class_loss="focal").tune(iterations=2, resume=True, **arguments)
    uses.clear()
    model.tune(iterations=3, resume=True, **arguments)
    scales = {options["scale"] for _, options in uses}
    assert {options["kind"] for _, options in uses} == {"shape_iou"} and 0.1 <= min(scales) <= max(scales) <= 1.5
    assert scales != {0.5} or hasattr(tuner, "subprocess")  # 8.3 may mutate only the values that are fixed here
    assert trainer.subprocess is subprocess and tuner.Tuner is stock_tuner

    found = YAML.load(cfg := folder / "best_hyperparameters.yaml")
    given = [f"{name}={value}" for name, value in arguments.items() if name != "space"]
    main(["train", f"model={TINY}", f"cfg={cfg}", "kind=shape_iou", "class_loss=focal", *given])
    assert uses[-1][1]["scale"] == found["kind_scale"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"space": {"ratio": (0.5, 1)}}, "no setting ratio"),
        ({"space": {"eps_shape": (-1, 1)}}, "eps_shape must be"),
        ({"space": {"lambda_dist": (1, 4)}}, "schedule of lambda_dist"),
        ({"eps_shape": 0.3}, "eps_shape.*patch"),
        ({"use_ray": True}, "use_ray"),
    ],
)
def test_a_bad_search_is_refused_before_it_starts(given, message, arguments, tmp_path):
    with pytest.raises((ValueError, UnsupportedError), match=message):
        patch(YOLO(TINY), lambda_dist=(5, 2)).tune(iterations=1, **arguments, **given)
    assert not (tmp_path / "run").exists()


def test_a_tuner_that_trains_in_another_way_is_noticed(arguments, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "__call__", lambda self, **_: self._mutate())
    with pytest.raises(UnsupportedError, match="with our loss"):
        patch(YOLO(TINY)).tune(iterations=1, **arguments)
