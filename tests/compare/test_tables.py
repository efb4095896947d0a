"""The table of results, in Markdown and in LaTeX."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from torchvision.ops import box_iou
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils.metrics import ap_per_class

from smoothciou_kernels.compare.report import tables, text
from smoothciou_kernels.compare.report.latex import escaped, latex
from smoothciou_kernels.compare.scoring.detections import matched
from smoothciou_kernels.compare.scoring.overview import at_best_f1
from smoothciou_kernels.compare.scoring.statistics import spread, summary
from smoothciou_kernels.compare.study.data import Sample

STUDY = {"seeds": 2, "task": "detect", "metric": "box"}
NAMES = ["[a]", r"*a_b 5% & #1 $x$ ^ ~ \bye {}", "a--b <c> |d| \"e\" 'f' `g`"]


def report_with(names):
    values = {"F1": [50, 52], "AP": [30, 34], "parameters": [2_590_035] * 2, "GFLOPs": [6.44] * 2}
    arms = {name: {"settings": name, "seconds": spread([60 + 120 * at, None])} for at, name in enumerate(names)}
    results = {name: {key: spread(values[key]) for key in values} for name in names}
    return STUDY | {"baseline": names[0], "split": "val", "images": 5, "arms": arms, "results": results}


def test_precision_recall_and_f1_are_those_of_ultralytics_validator(tmp_path):
    rng, samples, found, correct = np.random.default_rng(0), [], [], []
    validator = DetectionValidator(save_dir=tmp_path)
    for _ in range(6):  # crowded, so that detections compete for objects
        corners, classes = rng.uniform(0, 25, (12, 2)), rng.integers(0, 3, 12)
        objects = np.hstack((corners, corners + 30))
        boxes, predicted = objects.repeat(3, 0) + rng.normal(0, 4, (36, 4)), classes.repeat(3)
        predicted[::7] = 1
        samples.append(Sample("image", objects, classes, (64, 64)))
        found.append(np.column_stack((boxes, -np.sort(-rng.random(36)), predicted)))
        iou = box_iou(torch.tensor(objects), torch.tensor(boxes))
        correct.append(validator.match_predictions(torch.tensor(predicted), torch.tensor(classes), iou))
    rows, labels = np.concatenate(found), np.concatenate([sample.classes for sample in samples])
    expected = [100 * each.mean() for each in ap_per_class(np.concatenate(correct), *rows[:, 4:].T, labels)[2:5]]
    assert list(at_best_f1(samples, matched(samples, found)).values()) == pytest.approx(expected)
    assert 10 < min(expected) < max(expected) < 99
    assert at_best_f1(samples, matched(samples, [np.zeros((0, 6))] * 6)) == {"precision": 0, "recall": 0, "F1": 0}


def test_the_table_has_means_with_deviations_and_one_unit_of_time():
    header, first, second = tables.results(report_with("ab"))
    assert header[2:] == ["F1", "AP", "parameters (M)", "GFLOPs", "training time (min)"]
    assert first[2:] == ["51.0 ± 1.4", "32.0 ± 2.8", "2.59", "6.4", "1.0 (1 of 2 seeds)"]
    assert second[-1].startswith("3.0")


def test_a_slice_has_each_arms_own_ap_and_its_difference():
    losses = {"a": {"AP": spread([30, 32])}, "b": {"AP": summary([29, 30], [30, 32])}}
    part = {"by": "size", "name": "small", "objects": 9, "losses": losses}
    row = tables.slices(STUDY | {"arms": losses, "slices": [part]}, "size", "AP")[1]
    assert row == ["small", "9", "31.0 ± 1.4", "29.5 ± 0.7 (-1.5 ± 0.7)"]


def test_no_table_has_a_negative_zero():
    losses = {"a": {"AP": spread([30, 32])}, "b": {"AP": summary([29.99, 31.989], [30, 32])}}
    arms = {name: {"runs": []} for name in losses}
    report = STUDY | {"arms": arms, "slices": [{"by": "size", "name": "small", "objects": 9, "losses": losses}]}
    assert tables.verdicts(report)[2][3] == "+0.0 (+0.0 to +0.0)"
    assert tables.slices(report, "size", "AP")[1][3] == "31.0 ± 1.4 (+0.0 ± 0.0)"


def test_a_name_is_not_printed_as_a_verdict():
    table = [["arm", "verdict"], ["higher", "lower"]]
    assert text._table(table, ends_in_verdicts=True).endswith("| higher | **lower** |") and "*" not in text._table(
        table
    )


def test_every_column_of_a_pose_model_says_what_it_scores():
    report = report_with("ab") | {"task": "pose", "metric": "keypoint"}
    for arm in report["results"].values():
        arm["keypoint AP"] = spread([3, 5])
    assert tables.results(report)[0][2:5] == ["box F1", "box AP", "keypoint AP"]


def test_latex_gets_no_special_character_from_a_name():
    assert escaped("a_b%&#${}\n\n行") == r"a\_b\%\&\#\$\{\} 行"
    assert escaped(r"\x^~--") == r"\textbackslash{}x\textasciicircum{}\textasciitilde{}-{}-"
    assert "\n{[a]} & " in latex(report_with(NAMES))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles():
    if subprocess.run(["kpsewhich", "booktabs.sty"], check=False).returncode:
        pytest.skip("needs the booktabs package")
    Path("report.tex").write_text(latex(report_with(NAMES)), encoding="utf-8")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{report.tex}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], check=True)
    assert Path("paper.pdf").stat().st_size
