"""Whole studies on a tiny model."""

import csv
import itertools
import json
import os
import pickle
import re
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock

from ..yolo.helpers import QUICK, TINY, KilledError, as_words, kill_at_epoch, logged, make_data

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
import cv2
from ultralytics import YOLO
from ultralytics.nn import tasks

from smoothciou_kernels import cli, kinds
from smoothciou_kernels.compare import api, compare
from smoothciou_kernels.compare.scoring import detections, evaluation, verdicts
from smoothciou_kernels.compare.study import meter, ownership, runs
from smoothciou_kernels.compare.study.arms import folder_name, make_arms
from smoothciou_kernels.compare.study.data import load_split
from smoothciou_kernels.compare.study.models import Layers
from smoothciou_kernels.compare.study.study import Study
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.training.migrations import fingerprint

NAMES = ("007", r"a|b <i> $\x$ *c*")
SCHEDULED = "smooth_ciou,lambda_dist=5to2,eps_shape=0.3"
LOSSES = ["loss=stock", "loss=ciou", "loss=lambda_dist=(5,2),eps_shape=0.3"]
TINY_DETR, TO_99 = Path(TINY).with_name("tiny-rtdetr.yaml"), "/".join(map(str, range(1, 100)))
OWN = """
from torch import nn
from smoothciou_kernels import kinds

class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x

def my_iou(pair, gain=0.5):
    return kinds.diou(pair) + gain * (pair.w / pair.target_w).log() ** 2
"""


def main(words):
    """A later word takes the place of an earlier one for the same argument."""
    cli.main(list({word if word.startswith("loss=") else word.partition("=")[0]: word for word in words}.values()))


def command(data, *extra):
    given = QUICK | {"model": TINY, "data": data, "epochs": 2, "seeds": 1, "val": False, "conf": 0.01}
    return ["compare", *as_words(given), *extra]


def weights(folder):
    return torch.load(Path(folder, "weights/last.pt"), weights_only=False)["model"].state_dict()


def edit_checkpoint(folder, change):
    file = Path(folder, "weights/last.pt")
    saved = torch.load(file, weights_only=False)
    change(saved)
    torch.save(saved, file)


def report_of(project="study"):
    return json.loads(Path(project, "report.json").read_text()), Path(project, "report.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A study whose third run was killed after its first epoch."""
    root = tmp_path_factory.mktemp("compare")
    data, load = make_data(root / "data", names=NAMES), runs.load_model

    def killed_in_the_third_run(name):
        model = load(name)
        if (root / "study/ciou/seed0/scores.json").exists():
            model.add_callback("on_train_epoch_start", kill_at_epoch(1))
        return model

    with pytest.MonkeyPatch.context() as patched, pytest.raises(KilledError):
        patched.setattr(runs, "load_model", killed_in_the_third_run)
        main(command(data, *LOSSES, f"project={root / 'study'}"))
    return SimpleNamespace(data=data, project=root / "study")


@pytest.fixture
def words(interrupted):
    """The command for a copy of that study, in another place."""
    shutil.copytree(interrupted.project, "study")
    return command(interrupted.data, *LOSSES)


@pytest.fixture
def own_data(interrupted, tmp_path):
    """A copy of the data set, which a test may edit."""
    shutil.copytree(Path(interrupted.data).parent, "data")
    Path("data/data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": NAMES}))
    return tmp_path / "data/data.yaml"


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("smoothciou_kernels.compare.report.report.write_plots", lambda *_: None)


def as_release_wrote_it(data):
    """Turns ./study into the files of release 0.1."""
    shutil.rmtree("study/stock")
    given = QUICK | {"model": TINY, "data": data, "epochs": 2, "val": False, "conf": 0.01}
    training = {name: repr(value) for name, value in given.items() if name not in ("device", "workers", "plots")}
    Path("study/study.json").write_text(json.dumps({"format_version": 1, "training": training}))
    Path("study/report.json").write_text(json.dumps({"format_version": 1, "seeds": 1}))
    Path("study/report.md").write_text("my notes")
    losses = {"ciou": ("ciou", 3.0, 0.1), SCHEDULED: ("smooth_ciou", [5.0, 2.0], 0.3)}

    def without_record(saved):
        del saved["smoothciou"]
        saved["train_args"]["exist_ok"] = True

    for name, values in losses.items():
        run = Path("study", name, "seed0")
        for file in ("run.json", "scores.json", "weights/best.pt"):
            (run / file).unlink(missing_ok=True)
        edit_checkpoint(run, without_record)
        loss = dict(zip(("kind", "lambda_dist", "eps_shape"), values, strict=True))
        rest = {"diagonal": "max", "backend": "auto", "scope": "auto"}
        (run / "smoothciou.json").write_text(json.dumps({"format_version": 1, **loss, **rest}))


@pytest.mark.slow
def test_a_study_goes_on_after_a_kill_and_reports(words, log, capsys):
    finished = Path("study/ciou/seed0/weights/last.pt")
    Path("study/stock/seed0/results.csv").rename("results.csv")  # the report rests on the checkpoint's own log
    written = finished.stat().st_mtime_ns
    main([*words, "seeds=2"])
    assert finished.stat().st_mtime_ns == written and "seed 0: resuming" in log.text
    assert re.search(r"the other 3 run\(s\) will take about \d+:\d\d:\d\d", log.text)
    assert "scoring ciou, seed 1" in log.text and "scoring ciou, seed 0" not in log.text
    assert logged(Path("study", SCHEDULED, "seed0"), "epoch") == [1, 2]
    stock, first, second = (
        logged(Path(run), "train/box_loss") for run in (".", "study/ciou/seed0", "study/ciou/seed1")
    )
    assert first != second and first == pytest.approx(stock, rel=1e-2)

    report, text = report_of()
    assert report["curves"]["stock"][0]["train/box_loss"] == dict(zip("12", stock, strict=True))
    assert [part["name"] for part in report["slices"] if part["by"] == "class"] == list(NAMES)
    assert list(report["slices"][0]["losses"]) == list(report["soft_nms"]) == ["stock", "ciou", SCHEDULED]
    assert {part["by"] for part in report["slices"]} == {"all", "size", "class", "aspect ratio", "contrast"}
    assert [run["resumed"] for arm in report["arms"].values() for run in arm["runs"]] == [0, 0, 0, 0, 1, 0]
    for arm in report["arms"].values():
        assert all(run["seconds"] > 0 and 1e5 < run["peak_bytes"] < 1e8 for run in arm["runs"])
    assert text.split("\n\n")[1] == report["answer"] and report["answer"] in capsys.readouterr().out
    assert report["slices"][0]["losses"]["ciou"]["AP"]["verdict"] == verdicts.TOO_LOW and f"{SCHEDULED} †" in text
    assert "| 007 | 8 |" in text and r"a\|b \<i\> \$\\x\$ \*c\*" in text and "<br>" not in text
    for plot in ("differences", "precision_recall", "loss_curves", "shape_error", "gradients", "hard_images"):
        assert f"({plot}.png)" in text and Path(f"study/{plot}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"study/{plot}.pdf").read_bytes().startswith(b"%PDF")
    assert list(report["curves"]["ciou"][0]["metrics/mAP50(B)"]) == ["2"]
    assert "val=False, only" in text and "ap_by_epoch.png" not in text
    with Path("study/report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len({(row["arm"], row["seed"], row["slice"]) for row in rows}) == len(rows) == 6 * len(report["slices"])
    ciou = [float(row["seconds"]) for row in rows if (row["arm"], row["slice"]) == ("ciou", "all")]
    assert ciou == report["arms"]["ciou"]["seconds"]["by_seed"]
    assert {"class 007", f"class {NAMES[1]}", "size small"} <= {row["slice"] for row in rows}


@pytest.mark.slow
def test_stock_trains_the_weights_of_plain_ultralytics(interrupted, tmp_path):
    YOLO(TINY).train(**QUICK, data=interrupted.data, epochs=2, val=False, project=tmp_path, name="plain")
    torch.testing.assert_close(weights(interrupted.project / "stock/seed0"), weights("plain"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("has_study_file", [True, False])
def test_a_study_of_the_release_resumes_and_extends(words, interrupted, has_study_file, no_plots):
    as_release_wrote_it(interrupted.data)
    if not has_study_file:
        Path("study/study.json").unlink()
    words.remove("loss=stock")
    for change, message in (("epochs=3", "epochs=2"), ("model=yolo11n.yaml", "model=.*tiny.yaml")):
        with pytest.raises(SystemExit, match=message):
            main([*words, change])
    before = weights("study/ciou/seed0")
    main([*words, *["loss=giou"] * has_study_file])
    torch.testing.assert_close(weights("study/ciou/seed0"), before, rtol=0, atol=0)
    assert logged(Path("study", SCHEDULED, "seed0"), "epoch") == [1, 2]
    report, text = report_of()
    assert Path("study/earlier_report/report.md").read_text() == "my notes"
    assert list(report["arms"]) == ["ciou", SCHEDULED, *["giou"] * has_study_file]
    assert report["arms"]["ciou"]["seconds"]["mean"] > 0 and report["arms"][SCHEDULED]["seconds"]["mean"] is None
    assert report["arms"]["ciou"]["runs"][0]["adopted"] and re.search("path and date.*ciou seed 0", text)
    assert json.loads(Path("study/study.json").read_text())["format_version"] == report["format_version"] == 2


@pytest.mark.slow
def test_labels_corrected_after_a_study_of_the_release_are_noticed(words, interrupted):
    as_release_wrote_it(interrupted.data)
    label = Path(interrupted.data).with_name("labels") / "3_*.txt"
    times = label.stat()
    os.utime(label, (time.time() + 9,) * 2)
    try:
        with pytest.raises(SystemExit, match="labels that have changed since"):
            main(words)
    finally:
        os.utime(label, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.slow
def test_a_study_of_the_second_release_knows_its_npy_files_by_their_dates(words, own_data, no_plots):
    for file in (Path("study/study.json"), *Path("study").glob("*/seed0/run.json")):
        file.write_text(
            json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "arrays"})
        )
    words = [*words[:-1], f"data={own_data}"]
    np.save(array := "data/images/3_*.npy", np.zeros((64, 64, 3), np.uint8))
    with pytest.raises(SystemExit, match=r"other \.npy files"):
        main(words)
    os.utime(array, ns=(Path("data/images/3_*.png").stat().st_mtime_ns,) * 2)  # as if it had always been there
    main(words)
    assert "1 of 8 images have a .npy file" in report_of()[0]["warnings"][0]
    os.remove(array)
    with pytest.raises(SystemExit, match=r"other \.npy files"):
        main(words)


def _relabel(data):
    label = data.with_name("labels") / "3_*.txt"
    label.write_text("1" + label.read_text()[1:])


def _swap_in(source, target, *files):
    for file in files:
        shutil.copy(Path("study", source, "seed0", file), Path("study", target, "seed0", file))


def _edit_model(_data):
    Path("tiny.yaml").write_text(Path(TINY).read_text().replace("[8, 3, 2]", "[16, 3, 2]"))
    return ["model=tiny.yaml"]


def _damage_record(_data):
    record = Path("study/ciou/seed0/run.json")
    record.write_text(record.read_text().replace('"seconds"', '"minutes"'))


def _foreign(**arguments):
    def put_there(_data):
        Path("study/ciou/seed0/run.json").unlink()
        edit_checkpoint("study/ciou/seed0", lambda saved: saved["train_args"].update(arguments))

    return put_there


@pytest.mark.slow
@pytest.mark.parametrize("has_study_file", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_relabel, "other training images or labels"),
        (lambda data: cv2.imwrite(str(data.with_name("images") / "3_*.png"), np.zeros((64, 64), np.uint8)), "images"),
        (lambda _: np.save("data/images/3_*.npy", np.zeros((64, 64, 3), np.uint8)), r"other \.npy files"),
        (_edit_model, "another model file"),
        (lambda _: ["epochs=3"], "with epochs=2"),
        (lambda _: ["cache=ram"], "with cache=False"),
        (lambda _: ["cache=True"], "with cache=False"),
        (lambda _: _swap_in("stock", "ciou", "run.json", "weights/last.pt"), "loss=stock"),
        (lambda _: _swap_in("stock", "ciou", "weights/last.pt"), "replaced"),
        (lambda _: _swap_in("ciou", SCHEDULED, "weights/last.pt"), "the run has 'ciou'"),
        (lambda _: shutil.copytree("study/ciou/seed0", "study/ciou/seed1") and ["seeds=2"], "seed=0"),
        (_foreign(epochs=7), "epochs=7"),
        (_foreign(data="day.yaml"), "data=day.yaml"),
        (_foreign(box=10), "box=10"),
        (_foreign(distill_model="teacher.pt"), "distill_model=teacher.pt"),
        (_damage_record, "run.json is damaged"),
        (lambda _: Path("study/ciou/seed0/weights/last.pt").write_bytes(b"PK"), "damaged"),
    ],
)
def test_runs_that_the_study_did_not_train_are_refused(words, own_data, change, message, has_study_file):
    extra = change(own_data)
    if not has_study_file:
        Path("study/study.json").unlink()
    with pytest.raises(SystemExit, match=message):
        main([*words, f"data={own_data}", *(extra if isinstance(extra, list) else [])])
    assert not Path("study/report.json").exists()


@pytest.mark.slow
def test_scores_are_kept_until_what_they_rest_on_changes(words, own_data, monkeypatch, no_plots):
    scored = []
    monkeypatch.setattr(
        evaluation, "detect", lambda *given, soft: scored.append(given) or detections.detect(*given, soft)
    )
    make_data(Path("data/held_out").absolute(), images=3)
    own_data.write_text(json.dumps(json.loads(own_data.read_text()) | {"test": "held_out/images"}))

    def predictions(*extra):
        scored.clear()
        main([*words[:-1], f"data={own_data}", *extra])
        return len(scored)

    assert predictions() == 0  # the data set has moved, and is the same
    assert predictions("split=test") == 4 and report_of()[0]["images"] == 3
    assert predictions("split=test") == 0
    Path("data/held_out/labels/1_*.txt").write_text("")
    assert predictions("split=test") == 4 and report_of()[0]["slices"][0]["objects"] == 4
    np.save("data/held_out/images/0_*.npy", np.zeros((64, 64, 3), np.uint8))
    assert predictions("split=test") == 4
    assert predictions("split=test", "iou=0.5") == 4
    own_data.write_text(own_data.read_text().replace("007", "bar"))  # without pretrained weights a name is only a name
    assert predictions("split=test", "iou=0.5") == 0 and "| bar | 2 |" in report_of()[1]


@pytest.mark.slow
def test_weights_that_must_be_fetched_and_the_class_names_that_they_go_by(interrupted, own_data, monkeypatch, no_plots):
    def fetch(url, file, **_):
        shutil.copy(interrupted.project / "stock/seed0/weights/last.pt", file)

    def study():
        return compare(TINY, own_data, seeds=1, epochs=1, conf=0.01, **QUICK | {"pretrained": "yolo11n.pt"})

    monkeypatch.setattr("ultralytics.utils.downloads.safe_download", fetch)
    assert study() == study()
    own_data.write_text(own_data.read_text().replace("007", "bar"))
    with pytest.raises(ValueError, match="the name '007' for class 0"):
        study()
    shutil.copy(interrupted.project / "ciou/seed0/weights/last.pt", "yolo11n.pt")
    with pytest.raises(ValueError, match="another model file"):
        study()


@pytest.mark.slow
def test_a_study_of_the_second_release_is_scored_again_without_training(words, no_plots, log):
    file, checkpoint = Path("study/ciou/seed0/scores.json"), Path("study/ciou/seed0/weights/last.pt")
    stored, written = json.loads(file.read_text()), checkpoint.stat().st_mtime_ns
    file.write_text(json.dumps({"format_version": 1, "key": "0" * 16, "slices": stored["slices"]["box"]}))
    main(words[:-1])
    assert json.loads(file.read_text()) == stored and checkpoint.stat().st_mtime_ns == written
    YOLO(checkpoint).val(plots=False, project=Path.cwd())
    parameters = re.findall(r"\(fused\): \d+ layers, ([\d,]+) parameters", log.text)[-1]
    results = report_of()[0]["results"]["ciou"]
    assert f"{results['parameters']['mean']:,.0f}" == parameters
    assert results["GFLOPs"]["mean"] == pytest.approx(YOLO(checkpoint).fuse().info()[3])
    assert "{ciou} & " in Path("study/report.tex").read_text()


@pytest.mark.slow
def test_unequal_training_is_shown(words, no_plots):
    edit_checkpoint("study/ciou/seed0", lambda saved: saved["train_args"].update(batch=2))  # as when memory runs out
    file = Path("study/ciou/seed0/run.json")
    record = json.loads(file.read_text())
    del record["weights"]
    record["sittings"][0] |= {"workers": 2, "cache": "ram"}
    file.write_text(json.dumps(record))
    main(words[:-1])
    report, text = report_of()
    assert report["arms"]["ciou"]["runs"][0]["deviations"] == {"batch": 2, "cache": "ram"}
    assert re.search("batch=2.*ciou seed 0", text) and re.search("workers.*0 for stock seed 0.* 2 for", text)


@pytest.mark.slow
def test_a_users_own_layer_and_kind_from_python(interrupted, monkeypatch, no_plots):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_parts.py").write_text(OWN)
    Path("own.yaml").write_text(
        Path(TINY).read_text().replace("head:\n", "head:\n  - [-1, 1, Doubled, []]\n").replace("3, 4]", "3, 5]")
    )
    losses = {"=mine": "my_iou,gain=0.2", "wise": {"kind": "wiou_v3", "alpha": (1.9, 1.7), "box": 10}}

    def study(**more):
        sys.modules.pop("own_parts", None)
        return compare(Path("own.yaml"), interrupted.data, losses, seeds=1, **QUICK, epochs=1, conf=0.01, **more)

    with pytest.raises(ValueError, match=r"Doubled.*import=my_modules"):
        compare("own.yaml", interrupted.data)
    try:
        report = study(imports="own_parts")
        assert report == report_of()[0] and report["baseline"] == "=mine"
        assert [arm["loss"] for arm in report["arms"].values()] == [
            "own_parts:my_iou,gain=0.2",
            "wiou_v3,alpha=1.9to1.7",
        ]
        assert torch.load("study/wise/seed0/weights/last.pt", weights_only=False)["train_args"]["box"] == 10
        assert re.search(r"\| wise \| wiou_v3, alpha=1.9 to 1.7, delta=3.*, box=10 \|", report_of()[1])
        assert "\n'=mine,0,all," in Path("study/report.csv").read_text(encoding="utf-8")
        sent = pickle.dumps(Layers.of([sys.modules["own_parts"]]))  # as to the ranks of several GPUs
        del tasks.Doubled
        pickle.loads(sent)
        assert tasks.Doubled is sys.modules["own_parts"].Doubled
        only_large_boxes = ("kinds.diou(pair)", "kinds.diou(pair).where(pair.target_w < 96, kinds.giou(pair))")
        for old, new, message in ((*only_large_boxes, "an earlier formula"), ("2 * x", "30 * x", "another model")):
            Path("own_parts.py").write_text(OWN.replace(old, new))
            with pytest.raises(ValueError, match=message):
                study(imports=["own_parts"])

        # As release 0.2 left the run: it is known by sampled values at first, and by its identity from then on.
        run, sampled = (
            Path("study/=mine/seed0"),
            fingerprint(LossSettings(sys.modules["own_parts"].my_iou, gain=0.2).term),
        )
        edit_checkpoint(run, lambda saved: saved["smoothciou"].update(identity=[], fingerprint=sampled))
        record = json.loads((run / "run.json").read_text())
        del record["identity"], record["weights"]
        (run / "run.json").write_text(json.dumps(record))
        Path("own_parts.py").write_text(OWN)
        assert study(imports="own_parts")["slices"] == report["slices"]
        Path("own_parts.py").write_text(OWN.replace(*only_large_boxes))
        with pytest.raises(ValueError, match="an earlier formula"):
            study(imports="own_parts")
    finally:
        vars(tasks).pop("Doubled", None)
        sys.modules.pop("own_parts", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "head", "labels", "classes"),
    [
        ("segment", "Segment, [nc, 4, 8]", {"classes": [1]}, {"post": 8}),
        ("pose", "Pose, [nc, [1, 2]]", {"single_cls": True}, {"item": 16}),
    ],
)
def test_segment_and_pose_models_are_scored(task, head, labels, classes, tmp_path, no_plots, monkeypatch):
    Path("tiny.yaml").write_text(Path(TINY).read_text().replace("Detect, [nc]", head) + "kpt_shape: [1, 2]\n")
    data = make_data(tmp_path / "data", task)
    report = compare("tiny.yaml", data, ["stock", "nwd"], seeds=1, epochs=1, conf=0.01, **QUICK, **labels)
    assert {part["name"]: part["objects"] for part in report["slices"] if part["by"] == "class"} == classes
    metric = {"segment": "mask AP", "pose": "keypoint AP"}[task]
    assert 0 <= report["results"]["nwd"][metric]["mean"] <= 100
    assert report_of()[1].count(f"| {metric} |") == 2 and metric in Path("study/report.tex").read_text()

    output = metric.split()[0]
    assert re.search(f"best box AP.* {metric} is .*metric={output}", report["answer"])

    monkeypatch.setattr(evaluation, "detect", None)  # nothing is scored again
    chosen = compare(
        "tiny.yaml", data, ["stock", "nwd"], seeds=1, epochs=1, conf=0.01, metric=output, **QUICK, **labels
    )
    assert re.search(f"{metric}.* box AP is .*metric=box", chosen["answer"])
    assert all(f"| {title} |" in report_of()[1] for title in (f"{metric} ± sd", f"{metric} by class", "box AP"))

    run = SimpleNamespace(checkpoint=Path("study/nwd/seed0/weights/last.pt"), arguments={})
    split = load_split({"data": data, "task": task}, "val")
    found = detections.detect(run, split, {"conf": 1e-4}, soft=False)
    own = YOLO(run.checkpoint).predict(split.samples[0].file, conf=1e-4)[0].boxes.xyxy.numpy()
    assert len(own) and all(np.isclose(found.boxes[found.image == 0], box, atol=1e-3).all(1).any() for box in own)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["loss=ciou"], "two or more different losses"),
        (["loss=ciou", "loss=smooth_ciou,name=a", "loss=lambda_dist=3"], "two or more different losses"),
        (["loss=ciou,eps_shape=0.3", "loss=giou"], "ciou has no setting eps_shape"),
        (["loss=ciou", "loss=stock,lambda_dist=2"], "has no setting lambda_dist"),
        (["loss=ciou", "loss=tests.yolo.helpers:tilted,gain=-5"], "scores a wrong box below a perfect one"),
        (["loss=ciou", "loss=lambda=3"], "no argument lambda"),
        (["loss=ciou", "loss=smooth_ciou,giou"], "gives a setting twice"),
        (["loss=ciou", "loss=lambda_dist=5,2"], r"needs brackets, as in \"loss=lambda_dist=\(5,2\)\""),
        (["loss=ciou", "loss=giou,single_cls=True"], "cannot have its own single_cls"),
        (["loss=ciou", "loss=giou,seed=3"], "does not take seed"),
        (["loss=ciou", "loss=giou,batch=-1"], "give a number"),
        ([f"loss=ciou,model={TINY}", f"loss=ciou,model={Path(TINY).parent}/./tiny.yaml"], "would share a folder"),
        (["loss=ciou,name=a", "loss=giou,name=A"], "would share a folder"),
        (["loss=nwd,sweep_constant=8,12"], "sweep_constant=8/12"),
        (["loss=nwd,sweep_constant=8/12,20"], "sweep_constant=8/12/20"),
        (["loss=nwd,sweep_constant=8//12"], "sweep_constant="),
        (["loss=nwd,constant=4,sweep_constant=8/12"], "constant both"),
        (["loss=ciou", "loss=nwd,sweep_constant=[]"], "no values"),
        (["sweep_box=5/10"], "belongs to one loss"),
        (["name=ours"], "loss=ciou,name="),
        (["epochs=3.5"], "epochs=3.5"),
        (["lambda_dist=5"], "belongs to one loss"),
        (["seeds=0"], "seeds must be"),
        (["seeds=1000000000"], "from 1 to 1000"),
        ([f"loss=ciou,sweep_box={TO_99},sweep_cls={TO_99},sweep_dfl={TO_99}"], "at most 100 arms"),
        (["loss=ciou", "loss=CIoU"], "would share a folder"),
        (["loss=ciou", "loss=ciou,box=7.5"], "ciou and ciou,box=7.5 are the same"),
        (["loss=ciou,sweep_lr0=0.1/0.001"], "lr0=0.1 has no effect: optimizer=auto"),
        (["loss=ciou", "loss=ciou,kobj=2"], "kobj=2 has no effect: it is for pose models"),
        ([f"model={TINY_DETR}", "loss=nwd", "loss=nwd,box=100"], "box=100 has no effect"),
        ([f"model={TINY_DETR}", "loss=nwd", "loss=nwd,assign_with=nwd"], "assign_with"),
        (["loss=ciou", "loss=ciou,match_with=nwd"], "loss=ciou,match_with=nwd: .*match_with"),
        (["metric=mask"], "detect model, metric must be one of 'box'"),
        (["metric=boxes"], "Did you mean 'box'"),
        (["metirc=box"], "Did you mean 'metric'"),
        (["los=ciou"], "Did you mean 'loss'"),
        (["split=tset"], "Did you mean 'test'"),
        (["seed=3"], "does not take seed"),
        (["time=0.1"], "use epochs="),
        (["batch=-1"], "give a number"),
        (["epoks=3"], "epoks"),
        (["split=test"], "'test:' images not found"),
        (["import=nothing_here"], "import=nothing_here"),
        (["model=data/data.yaml"], "goes in data="),
        (["project=data/data.yaml"], "is a file"),
        (["data=missing.yaml"], "missing.yaml"),
    ],
)
def test_a_bad_setting_is_refused_in_one_line_before_anything_trains(extra, message, tmp_path):
    with pytest.raises(SystemExit, match=message) as refusal:
        main(command(make_data(tmp_path / "data"), *extra))
    assert "\n" not in str(refusal.value) and not Path("study").exists()


@pytest.mark.skipif(not Path("/sys").is_dir(), reason="needs a folder that even root cannot write to")
def test_a_read_only_folder_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="not writable"):
        main(command(make_data(tmp_path / "data"), "project=/sys/study"))


def test_a_data_set_without_objects_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"no labelled object|No labels"):
        main(command(make_data(tmp_path / "empty", labelled=0)))
    assert not Path("study").exists()


def test_an_endless_sweep_is_refused():
    with pytest.raises(ValueError, match="at most 100 arms"):
        make_arms([{"kind": "ciou", "sweep_box": itertools.count(1)}], {}, [])


def plan(losses, tmp_path, model=TINY, modules=(), **arguments):
    data = tmp_path / "data/data.yaml"
    arguments |= {"model": model, "data": data if data.exists() else make_data(data.parent)}
    return Study(Path("study"), make_arms(losses, {}, list(modules)), 1, arguments, Layers({}))


def test_a_shared_setting_is_named_if_no_arm_uses_it(tmp_path):
    assert "lr0=0.1 has no effect" in plan(["ciou", "siou"], tmp_path, lr0=0.1).warnings[0]
    assert not plan(["ciou", "ciou,optimizer=SGD"], tmp_path, lr0=0.1).warnings
    assert not plan(["ciou,sweep_lr0=0.1/0.2"], tmp_path, optimizer="SGD").warnings


def test_ranking_functions_are_found_in_the_users_modules_and_keep_their_settings(tmp_path):
    @kinds.ranks
    def score(pair, beta=0.1):
        return 1 - pair.iou + beta * (pair.w / pair.target_w).log() ** 2

    modules = [SimpleNamespace(score=score)]
    assert plan(["giou", "giou,match_with=score"], tmp_path, TINY_DETR, modules).arms[1].loss.match_with is score
    passed_to_patch = plan(["ciou", "ciou,assign_with=score"], tmp_path, TINY, modules).arms[1].loss.options()
    assert LossSettings(**passed_to_patch).assign_beta is None


@pytest.mark.parametrize(
    ("head", "loss", "setting", "then", "now"),
    [
        ("RTDETRDecoder, [nc, 16, 12, 2, 2, 2, 16]", "smooth_ciou", "diagonal", "max", "enclosing"),
        ("OBB, [nc, 1]", "smooth_ciou,contrast_below=0.2", "otherwise", "ciou", "probiou"),
    ],
)
def test_an_arm_of_the_third_release_keeps_the_default_that_it_trained_with(head, loss, setting, then, now, tmp_path):
    model = Path("obb.yaml" if "OBB" in head else "rtdetr.yaml")
    model.write_text(Path(TINY).read_text().replace("Detect, [nc]", head))
    make_data(tmp_path / "data", "obb")

    def planned():
        return plan([loss, "stock"], tmp_path, model).runs[0]

    assert planned().arm.loss.options()[setting] == now
    run = plan([f"{loss},{setting}={then}", "stock"], tmp_path, model).runs[0]
    run.folder.mkdir()
    meter.write_run_record(run.folder, run.recipe | {"sittings": []})
    assert planned().arm.loss.options()[setting] == now  # that run was asked for by its setting
    meter.write_run_record(run.folder, {key: run.recipe[key] for key in ("loss", "training")} | {"sittings": []})
    assert (planned().arm.loss.options()[setting], planned().folder) == (then, run.folder)
    assert not planned().recipe["model_defaults"]  # so that its further seeds keep it too


@pytest.mark.parametrize(
    "name",
    [
        *("report.tex", "report.md", "report.csv", "report.json", "gradients.pdf", "study.json", "written.json"),
        *("ciou/seed0/results.csv", "ciou/seed0/weights/best.pt", "ciou/seed0/run.json"),
    ],
)
@pytest.mark.parametrize("text", ["mine", '{"seeds": 3}'])
def test_a_users_file_is_refused_before_anything_trains(name, text, tmp_path):
    file = Path("study", name)
    file.parent.mkdir(parents=True)
    file.write_text(text)
    with pytest.raises(ValueError, match=file.name):
        plan(["ciou", "siou"], tmp_path)
    assert file.read_text() == text


def test_a_report_replaces_only_itself(words):
    before = set(os.listdir("study"))
    main(words[:-1])
    assert set(os.listdir("study")) - before == {*ownership._REPORT, "written.json"}
    with ownership.report_drafts(Path("study")) as folder:
        (folder / "report.md").write_text("a later report")
    Path("study/report.tex").write_text("my caption")
    with pytest.raises(SystemExit, match=r"holds report\.tex, which"):
        main(words[:-1])
    with pytest.raises(ValueError, match=r"report\.tex"), ownership.report_drafts(Path("study")) as folder:
        (folder / "report.tex").write_text("as if it was edited while the study trained")
    assert Path("study/report.tex").read_text() == "my caption"


def test_a_tex_file_beside_a_report_that_had_none_is_the_users(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"format_version": 2, "seeds": 1}))
    (tmp_path / "report.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"holds report\.tex, which"):
        ownership.check_report_files(tmp_path)


def test_arms_with_the_same_weights_are_named(words, no_plots):
    """An arm that is known to have no effect is not refused once it has been trained."""
    shutil.copytree("study/ciou", "study/ciou,lr0=0.1")
    record = meter.read_run_record(Path("study/ciou/seed0"))
    meter.write_run_record("study/ciou,lr0=0.1/seed0", record | {"training": record["training"] | {"lr0": 0.1}})
    main([*words[:-1], "loss=ciou,lr0=0.1"])
    (warning,) = report_of()[0]["warnings"]
    assert re.fullmatch(r"ciou and ciou,lr0=0.1 ended with the same weights.* with lr0=0.1.", warning)
    assert warning in report_of()[1]


def test_an_argument_given_twice_is_refused():
    with pytest.raises(SystemExit, match=r"box is given twice, as 5 and 10.*loss=ciou,box=10"):
        cli.main(["compare", "box=5", "box=10"])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("data.yaml", "{train: images, val: images, names: {1: bar, 2: post}}", "class indices 0-1"),
        ("data.yaml", "{train: 2024, val: images, names: [bar, post]}", "'train' must be"),
        ("labels/0_*.txt", "0 32 32 10 10", "No valid images.*non-normalized"),
    ],
)
def test_a_data_set_that_cannot_be_read_is_refused(file, text, message, tmp_path):
    data = make_data(tmp_path / "data", images=1)
    Path("data", file).write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(command(data))


def test_images_that_ultralytics_leaves_out_are_named_and_a_fraction_is_kept_to(tmp_path):
    arguments = {"model": TINY, "data": make_data(tmp_path / "data"), "fraction": [1, 0.5]}
    Path("data/labels/3_*.txt").write_text("0 0,5 0,5 0,2 0,2")
    study = Study(Path("study"), make_arms(api.DEFAULT_LOSSES, {}, []), 1, arguments, Layers({}))
    found = [re.search(r"(\w+) split, (\d) of (\d).* (\S+png)", text).groups() for text in study.warnings]
    assert found == [("train", "1", "8", "3_*.png"), ("val", "1", "4", "3_*.png")]


def test_other_mirrored_keypoints_make_another_data_set(tmp_path):
    data = Path(make_data(tmp_path / "data", "pose"))
    before = load_split({"data": data, "task": "pose"}, "train").digests()
    data.write_text(json.dumps(json.loads(data.read_text()) | {"flip_idx": [0]}))
    assert load_split({"data": data, "task": "pose"}, "train").digests() != before


@pytest.mark.parametrize("stored", [{"format_version": 2}, {"format_version": 1, "training": {"epochs": "("}}])
def test_a_damaged_study_file_is_named(words, stored):
    Path("study/study.json").write_text(json.dumps(stored))
    with pytest.raises(SystemExit, match=r"study\.json is damaged"):
        main(words)


def test_the_costs_of_a_resumed_run_cover_all_its_sittings(interrupted):
    folder = interrupted.project / "ciou/seed0"
    saved, record = torch.load(folder / "weights/last.pt", weights_only=False), meter.read_run_record(folder)
    first = record["sittings"][0] | {"to_epoch": 1, "seconds": 3, "peak_bytes": 900}
    second = record["sittings"][0] | {"from_epoch": 1, "seconds": 4, "peak_bytes": 500}
    facts = meter.conditions(saved, record | {"sittings": [first, second]})
    assert (facts["seconds"], facts["peak_bytes"], facts["deviations"]) == (7, 900, {})


def test_help_lists_the_commands_own_arguments(capsys):
    main(["compare", "--help"])
    text = capsys.readouterr().out
    assert all(word in text for word in ("loss=stock", "seeds=", "project=", "split=", "import="))


def test_arms_take_every_kind_with_settings_and_training_arguments():
    texts = ["SIoU", "nwd,constant=(20,10),lr0=0.1,box=10", "shape_iou,kind_scale=1,yolo_scale=0.2", "stock,box=9"]
    arms = make_arms([*texts, "contrast_below=0.15,class_loss=focal"], {"scope": "auto"}, [])
    assert [(arm.name, arm.loss, arm.training) for arm in arms] == [
        ("siou", LossSettings("siou"), {}),
        ("nwd,constant=20to10,box=10,lr0=0.1", LossSettings("nwd", constant=(20, 10)), {"box": 10, "lr0": 0.1}),
        ("shape_iou,scale=1,yolo_scale=0.2", LossSettings("shape_iou", scale=1), {"scale": 0.2}),
        ("stock,box=9", None, {"box": 9}),
        ("smooth_ciou,contrast_below=0.15,class_loss=focal", LossSettings(contrast_below=0.15, class_loss="focal"), {}),
    ]


@pytest.mark.parametrize(
    ("loss", "names"),
    [
        ("nwd,name=007", ["007"]),
        ("nwd,name=None", ["None"]),
        ("sweep_constant=8/20,nwd", ["nwd,constant=8", "nwd,constant=20"]),
        ({"kind": "nwd", "sweep_constant": (8, 20), "name": "small"}, ["small,constant=8", "small,constant=20"]),
        ("sweep_lambda_dist=(5,2)/4", ["smooth_ciou,lambda_dist=5to2", "smooth_ciou,lambda_dist=4"]),
        ("sweep_kind=iou/stock,sweep_box=5/9", ["iou,box=5", "iou,box=9", "stock,box=5", "stock,box=9"]),
        ("iou,sweep_model=['a/n.pt','a/s.pt']", ["iou,model=n.pt", "iou,model=s.pt"]),
    ],
)
def test_an_arm_can_be_named_and_swept(loss, names):
    assert [arm.name for arm in make_arms([loss], {}, [])] == names


def test_folder_names_are_valid_on_windows():
    plain = [SCHEDULED, "small objects", "夜", "auxiliary", "ciou,assign_with=nwd,assign_constant=8,assign_top_k=13"]
    assert [folder_name(name) for name in plain] == plain
    changed = {"../a:b": "_._a_b", "0.7*ciou+0.3*nwd": "0.7_ciou+0.3_nwd", "Aux": "_Aux", "nul.a": "_nul.a", "a.": "a_"}
    assert {name: folder_name(name) for name in changed} == changed
    first, second = (folder_name("夜" * 200 + end) for end in "ab")
    assert first != second and len(first.encode()) < 150


def folders_of(losses, data):
    arguments = QUICK | {"model": TINY, "data": data, "epochs": 2, "val": False}
    study = Study(Path("study"), make_arms(losses, {}, []), 1, arguments, Layers({}))
    return {run.arm.name: (run.folder.parent.name, run not in study.pending) for run in study.runs}


@pytest.mark.slow
def test_a_renamed_arm_keeps_its_runs(words, interrupted, no_plots):
    swapped = folders_of({"ciou": "stock", "stock": "ciou", "new": "ciou,box=9"}, interrupted.data)
    assert swapped == {"ciou": ("stock", True), "stock": ("ciou", True), "new": ("new", False)}
    assert folders_of({"a": "ciou", "ciou": "giou"}, interrupted.data) == {
        "a": ("ciou", True),
        "ciou": ("ciou_", False),
    }
    Path("study/ciou").rename("study/first name")
    other_backend = folders_of({"a": "ciou,backend=reference", "b": "ciou"}, interrupted.data)
    assert other_backend == {"a": ("a", False), "b": ("first name", True)}
    main(command(interrupted.data, "loss=stock,name=YOLO", "loss=ciou,name=ours"))
    assert {name: arm["folder"] for name, arm in report_of()[0]["arms"].items()} == {
        "YOLO": "stock",
        "ours": "first name",
    }


@pytest.mark.slow
def test_an_arm_of_the_first_release_can_be_named(words, interrupted):
    as_release_wrote_it(interrupted.data)
    assert folders_of({"a": "ciou", "b": "giou"}, interrupted.data) == {"a": ("ciou", True), "b": ("b", False)}


def test_a_second_process_cannot_change_the_training_before_a_checkpoint_exists(tmp_path):
    arguments = {"model": TINY, "data": make_data(tmp_path / "data")}

    def study(epochs):
        return Study(tmp_path, make_arms(api.DEFAULT_LOSSES, {}, []), 1, arguments | {"epochs": epochs}, Layers({}))

    study(9)
    run = study(2).runs[0]  # nothing has started, so this is allowed
    with FileLock(run.lock), pytest.raises(ValueError, match="with epochs=2"):
        study(50)


def test_narrow_16_bit_images_are_named_before_training_and_a_later_edit_stops_it(tmp_path, log):
    data = Path(make_data(tmp_path / "data"))
    cv2.imwrite("data/images/3_*.png", np.linspace(7700, 8100, 64 * 64).reshape(64, 64).astype(np.uint16))
    cv2.imwrite("data/images/4_*.png", np.linspace(0, 65535, 64 * 64).reshape(64, 64).astype(np.uint16))
    study = Study(Path("study"), make_arms(api.DEFAULT_LOSSES, {}, []), 1, {"model": TINY, "data": data}, Layers({}))
    assert "1 of 8 sampled images are 16-bit" in log.text and "3_*.png reaches the model as 2 grey" in log.text
    _relabel(data)
    with pytest.raises(ValueError, match="files of data= changed while the study was training"):
        study.train(print)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_run_on_a_gpu_records_its_memory(tmp_path):
    study = plan(["stock", "ciou"], tmp_path, **QUICK | {"device": 0, "amp": False, "epochs": 2, "val": False})
    study.runs[0].train({}, study.layers)
    (sitting,) = meter.read_run_record(study.runs[0].folder)["sittings"]
    assert (sitting["device_type"], sitting["to_epoch"]) == ("cuda", 2) and sitting["peak_bytes"] > 1e5
