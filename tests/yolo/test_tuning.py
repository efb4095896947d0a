"""tune() on a patched model."""

import random
import subprocess
from functools import partial

import numpy as np
import pytest

from .helpers import TINY

pytest.importorskip("ultralytics")
from ultralytics import RTDETR, YOLO
from ultralytics.engine import trainer, tuner
from ultralytics.utils import YAML
from ultralytics.utils.torch_utils import init_seeds

from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import patch
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.training import tuning
from smoothciou_kernels.yolo.training.record import read_record


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(tuner, "plot_tune_results", lambda *_: None)


@pytest.mark.slow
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


SUM = "inner_ciou+inner_siou"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": SUM, "ratio": 0.6}, 0.6),
        ({"kind": SUM, "ratio_1": 0.6}, 0.7),
        ({"kind": "ciou", "contrast_below": 0.1, "otherwise": "inner_siou", "ratio": 0.6}, 0.6),
        ({"kind": SUM, "ratio_1": 0.6, "ratio_2": 0.8}, "no trial would use ratio"),
        ({"kind": SUM, "ratio": (0.6, 0.9)}, "schedule of ratio"),
        ({"kind": "ciou", "contrast_below": 0.1, "otherwise": "inner_siou", "ratio": (0.6, 0.9)}, "schedule of ratio"),
    ],
)
def test_a_name_that_stands_for_other_settings_starts_at_their_value(options, expected):
    first_value = partial(tuning._first_value, YOLO(TINY).model, options, "ratio", (0.5, 1.5))
    if isinstance(expected, float):
        assert first_value() == expected
    else:
        with pytest.raises(ValueError, match=expected):
            first_value()


@pytest.mark.parametrize(("error", "trials"), [(UnsupportedError("refused"), 1), (OSError("no room"), 2)])
def test_a_search_whose_trials_fail_raises_and_leaves_the_tuners_numbers_alone(error, trials, arguments, monkeypatch):
    started = []

    def train(*_, **__):
        started.append(init_seeds(7))
        raise error

    monkeypatch.setattr(YOLO, "train", train)
    monkeypatch.setattr(tuner.Tuner, "_mutate", lambda *_, **__: {"lr0": 0.01})
    model, before = patch(YOLO(TINY)), (random.getstate(), np.random.get_state()[1].tolist())
    with pytest.raises(type(error), match=str(error)):
        model.tune(iterations=2, space={"lr0": (0.001, 0.1)}, **arguments)
    assert len(started) == trials and (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_resumed_search_keeps_the_default_that_it_recorded(tmp_path):
    network = RTDETR(TINY.replace("tiny.yaml", "tiny-rtdetr.yaml")).model
    for diagonal, given in (("enclosing", {}), ("max", {"diagonal": "max"})):  # which was the default in 0.3.0
        tuning._options_in(folder := tmp_path / diagonal, network, given)
        (folder / "tune_results.csv").touch()
        assert tuning._options_in(folder, network, {}) == {"diagonal": diagonal}


def test_a_tuner_that_trains_in_another_way_is_noticed(arguments, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "__call__", lambda self, **_: self._mutate())
    with pytest.raises(UnsupportedError, match="with our loss"):
        patch(YOLO(TINY)).tune(iterations=1, **arguments)
