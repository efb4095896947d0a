"""Studies of oriented boxes."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ..yolo.helpers import QUICK, TINY, make_data

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from ultralytics import YOLO

from smoothciou_kernels.compare import compare
from smoothciou_kernels.compare.boxes import from_centres, iou, to_centres
from smoothciou_kernels.compare.report import figures, plots
from smoothciou_kernels.compare.scoring.detections import detect, matched
from smoothciou_kernels.compare.scoring.overview import at_best_f1
from smoothciou_kernels.compare.study.data import Sample, load_split
from smoothciou_kernels.yolo.options import LossSettings

from .test_figures import scores

CORNERS = np.array([[20, 10], [100, 70], [88, 86], [8, 26]])  # 100 by 20 pixels, turned by atan(3 / 4)
TURN = math.atan2(3, 4)


def rows(*values):
    return from_centres(np.array(values, float))


def sample(*boxes):
    return Sample("image", rows(*boxes), np.zeros(len(boxes), int), (640, 640))


def split_with(label):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for name in "ab":  # the second has no object
        Image.new("RGB", (200, 100)).save(f"images/{name}.png")
    Path("labels/a.txt").write_text(" ".join(map(str, [0, *label])))
    Path("data.yaml").write_text("{train: images, val: images, names: [bar]}")
    return load_split({"data": "data.yaml", "task": "obb"}, "val")


def test_labels_are_rectangles_in_pixels_and_are_drawn_turned():
    split = split_with((CORNERS / (200, 100)).ravel())
    assert to_centres(split.samples[0].boxes)[0] == pytest.approx([54, 48, 100, 20, TURN], abs=1e-4)
    found = matched(split.samples, [rows([54, 48, 20, 100, TURN + math.pi / 2, 0.9, 0]), np.zeros((0, 7))])
    assert found.best_iou == pytest.approx([1], abs=1e-5)
    label, detection = plots.images_with_boxes(split, [0], {"arm": found}).axes[0].patches
    for shape in (label, detection):
        assert sorted(shape.get_corners().round(2).tolist()) == sorted(CORNERS.tolist())


def test_upright_labels_are_refused():
    with pytest.raises(ValueError, match=r"(?i)OBB"):
        split_with([0.5, 0.5, 0.2, 0.2])


def test_ap_rests_on_the_exact_iou_and_slices_on_a_boxs_own_sides():
    samples = [sample([50, 50, 20, 20, 0]), sample([54, 48, 100, 20, TURN])]
    # A square turned by 45° has an IoU of 0.707, where its ProbIoU is 1. The bar is found with its sides swapped.
    found = [rows([50, 50, 20, 20, math.pi / 4, 0.9, 0]), rows([54, 48, 20, 100, TURN - math.pi / 2, 0.8, 0])]
    by_slice = scores(samples, found, ["thing"])
    aps = {name: [by_slice[name][key] for key in ("AP", "AP50", "AP75")] for name in by_slice}
    assert aps["small"] == aps["1 to 1.5"] == pytest.approx([50, 100, 0])
    assert aps["medium"] == aps["3 and over"] == pytest.approx([100, 100, 100])
    crossed = [rows([54, 48, 100, 20, -TURN, 0.8, 0])]
    assert at_best_f1(samples[1:], matched(samples[1:], crossed))["recall"] == 0


def test_a_crowd_that_is_turned_as_a_whole_scores_as_it_does_upright():
    random = np.random.default_rng(0)
    objects = np.hstack((random.uniform(0, 150, (3, 30, 2)).reshape(-1, 2), random.uniform(10, 60, (90, 2))))
    objects, classes = objects.reshape(3, 30, 4), random.integers(0, 2, (3, 30))
    guesses = np.tile(objects, (1, 2, 1)) + random.normal(0, 2, (3, 60, 4))
    rest = np.dstack((random.uniform(0, 1, (3, 60)).round(1), np.tile(classes, 2)))  # scores with ties

    def turned(boxes):
        return np.hstack((boxes[:, :2] @ [[0.8, 0.6], [-0.6, 0.8]], boxes[:, 2:], np.full((len(boxes), 1), TURN)))

    def scored(place):
        samples = [Sample("image", from_centres(place(objects[at])), classes[at], (640, 640)) for at in range(3)]
        found = [from_centres(np.hstack((place(guesses[at]), rest[at]))) for at in range(3)]
        return scores(samples, found, ["a", "b"])

    upright = scored(lambda boxes: boxes)
    assert scored(turned) == upright and 10 < upright["all"]["AP"] < 90


@pytest.mark.parametrize("written", [[100, 25, TURN], [25, 100, TURN + math.pi / 2], [100, 25, TURN - math.pi]])
def test_the_shape_error_does_not_depend_on_how_a_box_is_written(written):
    samples = [sample([54, 48, 100, 20, TURN])]
    found = matched(samples, [rows([54, 48, *written, 0.9, 0])])
    run = SimpleNamespace(arguments={"imgsz": 320}, arm=SimpleNamespace(loss=LossSettings("iou")))
    shown = figures.histograms(run, [found], samples, [0.1])
    assert shown["shape error"]["median_size"] == pytest.approx(math.log(25 / 20))
    assert shown["gradient h"]["median_size"] == pytest.approx(20 / 25**2 * 2000**0.5)


@pytest.mark.slow
def test_a_study_of_an_obb_model(tmp_path):
    Path("tiny.yaml").write_text(Path(TINY).read_text().replace("Detect, [nc]", "OBB, [nc, 1]"))
    data = make_data(tmp_path / "data", "obb")
    report = compare("tiny.yaml", data, seeds=1, epochs=1, conf=0.01, **QUICK)
    assert list(report["arms"]) == ["probiou", "smooth_ciou"] and report["slices"][0]["objects"] == 16
    text = Path("study/report.md").read_text()
    assert "exact IoU" in text and "Soft-NMS" not in text and report["soft_nms"] == {}

    run = SimpleNamespace(checkpoint=Path("study/probiou/seed0/weights/last.pt"), arguments={})
    split = load_split({"data": data, "task": "obb"}, "val")
    found = detect(run, split, {"conf": 1e-4}, soft=False)
    own = YOLO(run.checkpoint).predict(split.samples[0].file, conf=1e-4)[0].obb
    same = iou(found.boxes[found.image == 0], from_centres(own.xywhr.double().numpy())).diagonal()
    assert len(own) and same == pytest.approx(np.ones(len(own))) and np.allclose(found.scores[: len(own)], own.conf)
