import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from .helpers import QUICK, TINY, KilledError, as_words, kill_at_epoch, logged, make_data

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from ultralytics import YOLO

from smoothciou_kernels.cli import main
from smoothciou_kernels.compare import study
from smoothciou_kernels.compare.dataset import Sample
from smoothciou_kernels.compare.detections import matched
from smoothciou_kernels.compare.scoring import Scorer
from smoothciou_kernels.compare.statistics import summary
from smoothciou_kernels.yolo import use_soft_nms
from smoothciou_kernels.yolo.settings import LossSettings

NAMES = ("007", r"a|b <i> $\x$ *c*")


@pytest.fixture
def words(tmp_path):
    data = make_data(tmp_path / "data", names=NAMES)
    return ["compare", *as_words(QUICK | {"model": TINY, "data": data, "epochs": 2, "seeds": 2, "project": "study"})]


@pytest.mark.slow
def test_a_study_goes_on_after_a_kill_and_reports(words, monkeypatch, log):
    words += ["loss=ciou", "loss=lambda_dist=(5,2),eps_shape=0.3"]
    other, models = "smooth_ciou,lambda_dist=5to2,eps_shape=0.3", []

    def killed_in_the_second_run(name):
        models.append(YOLO(name))
        if len(models) == 3:  # the first is only checked
            models[-1].add_callback("on_train_epoch_start", kill_at_epoch(1))
        return models[-1]

    monkeypatch.setattr(study, "YOLO", killed_in_the_second_run)
    with pytest.raises(KilledError):
        main(words)
    Path("study").rename("moved")
    words.append("project=moved")
    finished = Path("moved/ciou/seed0/weights/last.pt")
    written = finished.stat().st_mtime_ns
    with pytest.raises(SystemExit, match="holds runs with epochs=2"):
        main([*words, "epochs=3"])
    main(words)
    assert finished.stat().st_mtime_ns == written and "seed 0: resuming" in log.text
    assert logged(Path("moved", other, "seed0"), "epoch") == [1, 2]
    first, second = (logged(Path("moved/ciou", seed), "train/box_loss") for seed in ("seed0", "seed1"))
    assert first != second and not Path("study").exists()

    report, text = json.loads(Path("moved/report.json").read_text()), Path("moved/report.md").read_text()
    assert [part["name"] for part in report["slices"] if part["by"] == "class"] == list(NAMES)
    assert list(report["slices"][0]["losses"]) == ["ciou", other, "ciou + Soft-NMS", f"{other} + Soft-NMS"]
    assert {part["by"] for part in report["slices"]} == {"all", "class", "aspect ratio", "contrast"}
    assert "| 007 | 8 |" in text and r"a\|b \<i\> \$\\x\$ \*c\*" in text and r"\_\*.png" in text
    for plot in ("loss_curves", "shape_error", "gradients", "hard_images"):
        assert f"({plot}.png)" in text and Path(f"moved/{plot}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["loss=ciou"], "two or more different losses"),
        (["loss=ciou", "loss=smooth_ciou", "loss=lambda_dist=3"], "two or more different losses"),
        (["loss=ciou,eps_shape=0.3", "loss=giou"], "would not change ciou"),
        (["loss=ciou", "loss=lambda=3"], "has no setting lambda"),
        (["loss=ciou", "loss=smooth_ciou,giou"], "gives a setting twice"),
        (["epochs=3.5"], "epochs=3.5"),
        (["lambda_dist=5"], "belongs to one loss"),
        (["seeds=0"], "seeds must be"),
        (["seed=3"], "does not take seed"),
        (["epoks=3"], "epoks"),
        (["model=yolo11n-seg.yaml"], "detection model"),
        (["data=missing.yaml"], "missing.yaml"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_trains(words, extra, message):
    with pytest.raises(SystemExit, match=message):
        main([*words, *extra])
    assert not Path("study").exists()


def test_a_second_process_cannot_change_the_training_before_a_checkpoint_exists(tmp_path):
    arguments = {"model": TINY, "data": make_data(tmp_path / "data"), "epochs": 2}
    losses = [LossSettings("ciou"), LossSettings()]
    study.Study(tmp_path, losses, 1, arguments | {"epochs": 9})
    run = study.Study(tmp_path, losses, 1, arguments).runs[0]  # nothing has started, so this is allowed
    with FileLock(run.folder.with_suffix(".lock")), pytest.raises(ValueError, match="holds runs with epochs=2"):
        study.Study(tmp_path, losses, 1, arguments | {"epochs": 50})


def test_a_data_set_without_objects_is_refused(words, tmp_path):
    with pytest.raises(SystemExit, match=r"no labelled object|No labels"):
        main([*words, f"data={make_data(tmp_path / 'empty', labelled=0)}"])
    assert not Path("study").exists()


def test_scores_of_a_scene_worked_out_by_hand():
    square, slender = [0, 0, 10, 10], [20, 0, 60, 10]
    samples = [
        Sample("a", np.array([square], float), np.array([0])),
        Sample("b", np.array([slender], float), np.array([1])),
    ]
    # The square is found exactly, the slender box with an IoU of 0.62, and one weaker box is astray.
    found = [np.array([[*square, 0.9, 0], [50, 50, 60, 60, 0.5, 0]]), np.array([[20, 0, 44.8, 10, 0.8, 1]])]
    scorer = Scorer(samples, {0: "square", 1: "slender", 2: "absent"}, [0.1, 0.2])
    scores = {
        part.name: list(row.values())
        for (part, _), row in zip(scorer.slices, scorer.score(matched(samples, found)), strict=True)
    }
    exact, loose = pytest.approx([100, 100, 100, 100, 50]), pytest.approx([30, 100, 0, 30, 0])
    assert scores == {
        "all": pytest.approx([65, 100, 50, 65, 100 / 3]),
        **dict.fromkeys(["square", "1 to 1.5", "0.100 to 0.100"], exact),
        **dict.fromkeys(["slender", "3 and over", "0.200 to 0.200"], loose),
    }
    nothing = scorer.score(matched(samples, [np.zeros((0, 6))] * 2))[0]
    assert list(nothing.values()) == [0, 0, 0, 0, None]


def test_intervals_pair_runs_by_seed():
    clear = summary([11.0, 22.0, 31.5], [10.0, 20.0, 30.0])
    assert clear["interval"] == pytest.approx([0.258, 2.742], abs=1e-3) and clear["verdict"] == "higher"
    assert summary([11.0, 19.0, 31.0], [10.0, 20.0, 30.0])["verdict"] == "no clear difference"
    assert summary([11.0, None], [10.0, 20.0])["verdict"] == "too few seeds to tell"
    assert summary([11.0, 21.0], [10.0, 20.0])["verdict"] == "too few seeds to tell"


def test_soft_nms_when_predicting_and_validating(tmp_path):
    data, model = make_data(tmp_path / "data"), YOLO(TINY)
    for branch in model.model.model[-1].cv3:
        branch[-1].bias.data = torch.tensor([0.0, -9.0])
    hard = model.predict(tmp_path / "data/images", imgsz=64, conf=0.05)[0].boxes
    soft = use_soft_nms(model, sigma=2.0).predict(tmp_path / "data/images", imgsz=64, conf=0.05)[0].boxes
    assert soft.conf[0] == hard.conf[0] and soft.conf.min() < 0.2 < 0.4 < hard.conf.min()
    assert not len(model.predict(tmp_path / "data/images", imgsz=64, conf=0.05, classes=[1])[0].boxes)

    validated = []
    model.add_callback("on_val_end", lambda validator: validated.append((type(validator).__name__, validator.seen)))
    model.val(data=data, imgsz=64, plots=False, project=tmp_path)
    assert validated == [("SoftNMSDetectionValidator", 8)]
