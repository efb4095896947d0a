"""`smoothciou bench`. No test rests on how long anything really takes."""

import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from ..yolo.helpers import TINY, as_words, make_data

pytest.importorskip("ultralytics")
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils.loss import v8DetectionLoss

from smoothciou_kernels.cli import main
from smoothciou_kernels.cli.bench import measure, report
from smoothciou_kernels.diagnostics import scenes, speed, steps
from smoothciou_kernels.yolo.criterion.criterion import Criterion


@pytest.fixture
def words(tmp_path):
    """Ten images, so that each epoch ends with a short batch, and an optimizer's step for every two batches."""
    data = make_data(tmp_path / "data", images=10, labelled=10)
    return as_words({"model": TINY, "data": data, "imgsz": 64, "batch": 4, "nbs": 8, "steps": 5})


@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_it_prints_every_ratio_and_leaves_no_run(device, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ultralytics.engine.trainer.check_amp", lambda model: device != "cpu")  # it downloads a model
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    main(["bench", *words, "kind=nwd", "constant=9,12", "contrast_below=0.15", "plots=False", f"device={device}"])
    output = capsys.readouterr().out
    for title in ("step", "  waiting for the loader", "criterion, forward and back", "peak memory"):
        assert re.search(rf"^{title} +[\d,.]+ (ms|MB) +[\d,.]+ (ms|MB) +\d+\.\d\dx$", output, re.MULTILINE), title
    assert "ours: nwd (constant=(9.0, 12.0)) where contrast is below 0.15, otherwise ciou; whole criterion" in output
    assert not [file for pattern in ("*.pt", "args.yaml", "results.csv") for file in Path().rglob(pattern)]


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(speed, "SIZES", (100,))
    monkeypatch.setattr(scenes, "IMAGES", 4)


@pytest.mark.parametrize(
    "task", ["detect", *(pytest.param(t, marks=pytest.mark.slow) for t in ("segment", "pose", "obb"))]
)
def test_without_model_and_data_it_downloads_nothing_and_ends_with_a_block(task, few, tmp_path, monkeypatch, capsys):
    for download in ("data.utils.check_font", "engine.trainer.check_amp"):
        monkeypatch.setattr(f"ultralytics.{download}", lambda *_: pytest.fail("it may download"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    main([task, "bench", "imgsz=64", "steps=2", "device=cpu"])
    _, block, end = capsys.readouterr().out.split("```")
    assert re.search(r"(?s)torch \d.*ultralytics \d.*x eager at 100 boxes.*yolo11n.*batch 2.*\nstep .*x\n", block)
    assert not end.strip() and not [file for pattern in ("*.jpg", "*.cache") for file in Path().rglob(pattern)]


def test_without_ultralytics_it_times_the_loss(few, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    main(["bench"])
    assert re.search(r"(?s)```.*x eager at 100 boxes.*pip install.*```", capsys.readouterr().out)


def test_each_time_goes_to_its_own_criterion(words, monkeypatch):
    """On a clock that only the loader and the two criteria move."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(steps, "time", clock)

    def costing(owner, name, seconds):
        real = getattr(owner, name)

        def slowed(*arguments):
            started, result = clock.now, real(*arguments)
            clock.now = started + seconds
            return result

        monkeypatch.setattr(owner, name, staticmethod(slowed) if name == "collate_fn" else slowed)

    from ultralytics.data.dataset import YOLODataset

    costing(YOLODataset, "collate_fn", 100)
    costing(v8DetectionLoss, "__call__", 7)
    costing(Criterion, "__call__", 2)
    timings = measure([*words, "device=cpu", "epochs=1"])
    stock, ours = timings.stock, timings.ours
    assert " 6 steps" in timings.conditions and (stock.turns, ours.turns) == ([107] * 3, [102] * 3)
    assert {*stock.waits, *ours.waits} == {100} and (stock.criterion, ours.criterion) == (7, 2)
    assert stock.peak_bytes > 1e5 and ours.peak_bytes > 1e5
    assert "98%" in report(timings) and "3.50x" in report(timings)


def test_the_pace_of_the_loader_s_workers_is_measured(words, monkeypatch):
    start = DetectionTrainer._setup_train

    def with_a_worker(trainer):  # Ultralytics allows none on a CPU
        trainer.args.workers = 1
        start(trainer)

    monkeypatch.setattr(DetectionTrainer, "_setup_train", with_a_worker)
    timings = measure([*words, "device=cpu"])
    assert " 1 loader worker" in timings.conditions and timings.loader_pace > 0


@pytest.mark.parametrize(
    ("ours", "pace", "verdict"),
    [
        ([0.040, 0.040, 0.040], 0.010, r"1\.50x as fast.* 0\.00\.$"),
        ([0.040, 0.075, 0.060], 0.010, r"give or take 0\.90: no clear difference"),  # t is 4.303
        ([0.040, 0.040, 0.040], 0.050, r"loader.* 50\.0 ms.* 1\.20x.* 1\.50x"),
    ],
)
def test_the_verdict(ours, pace, verdict):
    costs = (steps.Costs(turns, [0] * 3, 0.01) for turns in ([0.06] * 3, ours))
    assert re.search(verdict, report(steps.Timings(*costs, pace, "", None)))
