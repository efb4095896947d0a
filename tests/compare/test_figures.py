"""A study's scores, intervals and verdicts, without any training."""

import csv
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ..yolo.helpers import make_data

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from ultralytics.data.dataset import YOLODataset

from smoothciou_kernels import kinds
from smoothciou_kernels.compare.report import figures, plots
from smoothciou_kernels.compare.report.spreadsheet import as_text, write_csv
from smoothciou_kernels.compare.scoring import verdicts
from smoothciou_kernels.compare.scoring.detections import matched, prediction_options
from smoothciou_kernels.compare.scoring.metrics import METRICS, Scorer
from smoothciou_kernels.compare.scoring.statistics import detectable, seeds_needed, summary
from smoothciou_kernels.compare.study.data import Sample, Split, load_split
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.training.contrast import with_contrast


def sample(*boxes, classes=None):
    return Sample("image", np.array(boxes, float), np.array(classes or [0] * len(boxes)), (640, 640))


def scores(samples, found, names):
    scorer = Scorer(samples, dict(enumerate(names)), [0.1 * (1 + image) for image in range(len(samples))])
    rows = scorer.score(matched(samples, found))
    return {part.name: row for (part, _), row in zip(scorer.slices, rows, strict=True)}


def test_scores_of_a_scene_worked_out_by_hand():
    square, slender = [0, 0, 10, 10], [20, 0, 100, 20]
    samples, names = [sample(square), sample(slender, classes=[1])], ("square", "slender", "absent")
    # The square is found exactly, the slender box with an IoU of 0.62, and one weaker box is astray.
    found = [np.array([[*square, 0.9, 0], [50, 50, 60, 60, 0.5, 0]]), np.array([[20, 0, 69.6, 20, 0.8, 1]])]
    rows = scores(samples, found, names)
    exact, loose = pytest.approx([100, 100, 100, 100, 50, 2]), pytest.approx([30, 100, 0, 30, 0, 1])
    assert {name: [row[key] for key in (*METRICS, "detections")] for name, row in rows.items()} == {
        "all": pytest.approx([65, 100, 50, 65, 100 / 3, 3]),
        **dict.fromkeys(["square", "small", "1 to 1.5", "0.100 to 0.100"], exact),
        **dict.fromkeys(["slender", "medium", "3 and over", "0.200 to 0.200"], loose),
    }
    assert rows["all"]["precision"] == {"IoU 0.5": pytest.approx([100] * 101), "IoU 0.75": pytest.approx([50] * 101)}
    nothing = scores(samples, [np.zeros((0, 6))] * 2, names)["all"]
    assert [nothing[metric] for metric in METRICS] == [0, 0, 0, 0, None]


def test_a_box_on_an_object_of_another_class_is_off_target():
    row = scores([sample([0, 0, 10, 10])], [np.array([[0, 0, 10, 10, 0.9, 1]])], ("bar", "post"))["all"]
    assert (row["AP"], row["offset rate"]) == (0, 100)


def test_an_object_on_the_edge_between_two_slices_is_in_the_upper_one_only():
    scorer = Scorer([sample([0, 0, 64, 16], [0, 0, 20, 10])], {0: "bar"}, [0.1])
    counts = {part.name: objects for part, objects in scorer.slices if part.by in ("size", "aspect ratio")}
    assert counts == {"small": 1, "medium": 1, "2 to 3": 1, "3 and over": 1}


def test_a_perfect_detector_scores_100_in_a_crowd():
    grid = [[20 * (at % 30), 20 * (at // 30), 20 * (at % 30) + 10, 20 * (at // 30) + 10] for at in range(450)]
    samples = [sample(*grid[:count]) for count in (148, 219, 277, 450)]
    found = [np.hstack((each.boxes, np.tile([0.9, 0], (len(each.boxes), 1)))) for each in samples]
    assert scores(samples, found, ["cell"])["all"]["AP"] == pytest.approx(100)
    assert prediction_options({}, samples)["max_det"] > 450
    assert prediction_options({"max_det": 50, "conf": 0.1}, samples) == {"max_det": 50, "conf": 0.1}


def test_contrast_is_that_of_the_image_as_the_model_gets_it():
    flat, striped = np.zeros((8, 8), np.uint8), np.tile(np.array([0, 255], np.uint8), (8, 4))
    Image.fromarray(flat).save("pages.tif", save_all=True, append_images=[Image.fromarray(striped)] * 3)
    Image.fromarray(np.dstack((striped, flat, flat))).save("red.png")
    assert Split([], {}, 4).contrast("pages.tif") == pytest.approx(0.5 * 3 / 4)
    assert Split([], {}, 3).contrast("red.png") == pytest.approx(0.5 / 3)


def test_contrast_is_the_one_that_training_compares_with_its_limit(tmp_path):
    data = make_data(tmp_path / "data", images=1)
    Image.fromarray(np.random.default_rng(0).integers(0, (30, 90, 256), (75, 100, 3), np.uint8)).save(
        file := "data/images/0_*.png"
    )
    split = load_split({"data": data, "imgsz": 64}, "val")
    training = YOLODataset("data/images", data={"names": split.names, "channels": 3}, imgsz=64, augment=False)
    assert split.contrast(file) == with_contrast(training).__getitems__([0])[0]["contrast"]


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_has_its_gradients_shown(kind):
    samples = [sample([10, 10, 50, 30])] * 2
    found = matched(samples, [np.array([[13, 11, 50, 32, 0.9, 0]])] * 2)
    loss = LossSettings(kind, contrast_below=0.15, otherwise="giou")
    run = SimpleNamespace(arguments={"imgsz": 320}, arm=SimpleNamespace(loss=loss))
    shown = figures.histograms(run, [found], samples, [0.1, 0.1])
    assert shown["shape error"]["median_size"] == pytest.approx(-np.log(37 / 21 / 2))
    assert sum(shown["gradient y"]["counts"]) == 2 and 0 < shown["gradient y"]["median_size"] < 10


def test_ap_by_epoch_is_the_mean_of_the_seeds_and_has_no_line_without_validation():
    def logged(*values, validated=True):
        return figures.logged_curves({"epoch": [1, 2, 3][: len(values)], "metrics/mAP50(B)": values}, validated)

    curves = {"a": [logged(0, 0.2, 0.3), logged(0, 0.4)], "b": [logged(0, 0, 0.5, validated=False)] * 2}
    arms = {"a": {"validated": True}, "b": {"validated": False}}
    figure = plots.ap_by_epoch({"seeds": 2, "metric": "box", "baseline": "a", "arms": arms, "curves": curves})
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 0], [2, 30]], [[3, 50]]]
    baseline, other = figure.axes[0].lines
    assert baseline.get_linewidth() > 2 * other.get_linewidth() and baseline.zorder < other.zorder  # so both show


def test_intervals_pair_runs_by_seed():
    clear = summary([11.0, 22.0, 31.5], [10.0, 20.0, 30.0])
    assert clear["interval"] == pytest.approx([0.258, 2.742], abs=1e-3) and clear["verdict"] == "higher"
    assert summary([11.0, 22.0, 31.5], [10.0, 20.0, 30.0], comparisons=2)["verdict"] == "no clear difference"
    assert summary([11.0, 19.0, 31.0], [10.0, 20.0, 30.0])["verdict"] == "no clear difference"
    assert summary([11.0, None], [10.0, 20.0])["verdict"] == "too few seeds to tell"
    assert summary([11.0, 21.0], [10.0, 20.0])["verdict"] == "too few seeds to tell"


def simulated(studies, seeds, gains, noise):
    """Each study's verdicts on the arms after the first. A seed's luck is shared by its arms."""
    rng = np.random.default_rng(0)
    for _ in range(studies):
        baseline, *arms = (35 + rng.normal(size=(seeds, 1)) + gains + noise * rng.normal(size=(seeds, len(gains)))).T
        yield [summary(arm, baseline, len(arms))["verdict"] for arm in arms]


@pytest.mark.parametrize(("seeds", "noise"), [(3, [0.4] * 2), (3, [0.4] * 8), (5, [0.1, 0.01, 0.4, 0.4, 3])])
def test_equal_arms_name_a_winner_in_at_most_one_report_of_twenty(seeds, noise):
    reports = list(simulated(1000, seeds, np.zeros(len(noise)), np.array(noise)))
    assert 0 < np.mean(["higher" in report for report in reports]) <= 0.05
    # A loser counts here too. Two arms use the whole 5%, so the simulation's own error is allowed for.
    assert np.mean([bool({"higher", "lower"} & set(report)) for report in reports]) <= 0.05 + 2 * 0.007


def test_the_difference_that_could_be_shown_and_the_seeds_needed_hold_in_simulation():
    def found(seeds, gain):
        reports = simulated(400, seeds, np.array([0, gain, gain, gain]), 0.5)
        return np.mean([verdict == "higher" for report in reports for verdict in report])

    sd = 0.5 * 2**0.5
    needed = seeds_needed(1.0, sd, 3)
    assert found(3, detectable(sd, 3, 3)) == pytest.approx(0.8, abs=0.04)
    assert found(needed, 1.0) > 0.78 > found(needed - 2, 1.0)
    assert detectable(sd, needed, 3) <= 1 < detectable(sd, needed - 1, 3)


def verdict(baseline, *arms, unequal=()):
    return verdicts.judge(dict(enumerate((baseline, *arms))), unequal)[1]["verdict"]


def test_a_verdict_is_withheld_only_if_both_arms_have_learned_too_little():
    low, also_low, trained = [1.0, 1.1, 1.2], [1.5, 1.61, 1.7], [30, 31, 32]
    assert verdict(low, also_low) == verdicts.TOO_LOW
    assert (verdict(low, trained), verdict(trained, low)) == ("higher", "lower")


def test_a_verdict_allows_for_the_number_of_arms_and_for_unequal_training():
    baseline, better = [10.0, 20.0, 30.0], [11.0, 22.0, 31.5]
    assert verdict(baseline, better) == "higher"
    assert verdict(baseline, better, baseline) == "no clear difference"
    assert verdict(baseline, better, unequal=[1]) == verdicts.UNEQUAL


def answer(unequal=(), **arms):
    return verdicts.answer(verdicts.judge(arms, unequal), len(arms["base"]))


def test_the_answer_gives_the_figures_that_matter():
    base, better, worse, same = [30, 31, 32], [33, 34.1, 34.9], [28, 29.1, 29.9], [30.5, 30.5, 32]
    text = answer(base=base, better=better, worse=worse, same=same)
    assert re.search(r"31\.0.*higher.*better \(\+3\.0\).*lower.*worse \(-2\.0\)", text) and "same" not in text
    assert re.search(r"1\.6 AP.* 5 seeds", answer(base=base, same=same))
    text = answer(["better"], base=base, better=better)
    assert "unequal" in text and "higher" not in text
    assert "1.6" in answer(base=[1.0, 1.1, 1.2], other=[1.5, 1.61, 1.7])
    assert "(+0.0)" in answer(["same"], base=base, same=[29.99, 31, 32])
    assert "more seeds" in answer(base=[30], other=[40])


def test_each_row_of_the_spreadsheet_has_its_own_seeds_figures():
    figures = {metric: {"by_seed": [10, 20]} for metric in METRICS} | {"detections": [1, 2]}
    run = dict.fromkeys(("resumed", "epochs", "batch", "seconds", "cpu_seconds", "peak_bytes"), 0)
    whole = {"by": "all", "objects": 3, "losses": {"a": figures}}
    write_csv(
        {
            "seeds": 2,
            "metric": "box",
            "slices": [whole],
            "soft_nms": {"a": figures},
            "results": {"a": {"recall": {"by_seed": [3, 4]}}},
            "arms": {"a": {"runs": [run] * 2}},
        },
        Path("a"),
    )
    rows = list(csv.DictReader(Path("a").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["recall"], row["recall at best F1"]) for row in rows] == [("10", "3"), ("20", "4")]
    assert [(row["AP"], row["Soft-NMS AP"], row["detections"]) for row in rows] == [
        ("10", "10", "1"),
        ("20", "20", "2"),
    ]


def test_names_stay_text_in_a_spreadsheet():
    risky, plain = ["=1+1", "+a", "-a", "@a", "007", "1e3", "TRUE", "March 1", "\t=a"], ["ciou,box=10", "decay", "夜"]
    assert [as_text(name) for name in risky + plain] == [f"'{name}" for name in risky] + plain
