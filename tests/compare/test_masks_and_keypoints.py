"""The AP of masks and keypoints, on scenes that are worked out by hand."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as rle
from ultralytics.engine.results import Results
from ultralytics.utils.ops import scale_masks

from smoothciou_kernels.compare.report import plots
from smoothciou_kernels.compare.scoring import evaluation
from smoothciou_kernels.compare.scoring.detections import matched
from smoothciou_kernels.compare.scoring.masks_and_keypoints import encoded
from smoothciou_kernels.compare.study.data import OUTPUTS, load_split

WIDTH, HEIGHT = 200, 100


def split_with(task, labels, **settings):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save("images/a.png")
    Path("labels/a.txt").write_text(labels)
    Path("data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": ["a", "b"], **settings}))
    return load_split({"data": "data.yaml", "task": task}, "val")


def slices(split, task, boxes, **outputs):
    """The figures of each slice, for a model that predicts this."""
    result = Results(np.zeros((HEIGHT, WIDTH, 3)), "a.png", split.names, boxes, **outputs)
    evaluator, output = evaluation.Evaluator(split, OUTPUTS[task]), OUTPUTS[task][1]
    with mock.patch.multiple(evaluation, YOLO=str, predictions=lambda *_: [result]):
        rows = evaluator._slices(SimpleNamespace(checkpoint=""), {}, output)
    return {part.name: row for (part, _), row in zip(evaluator.scorers[output].slices, rows, strict=True)}


def ap(split, task, category=0, count=1, **outputs):
    found = slices(split, task, torch.tensor([[0, 0, 9, 9, 0.9, category]])[:count], **outputs)
    return [found["all"][name] if found else None for name in ("AP50", "AP75", "AP")]


@pytest.mark.parametrize("shape", [(302, 403), (403, 189), (48, 64), (30, 41), (96, 128), (5, 700)])
def test_masks_are_encoded_as_if_they_had_been_scaled(shape):
    masks = torch.rand(6, 64, 64).gt(torch.tensor([0.5, 0.1, 0.9, 0.5, 0, 1])[:, None, None]).byte()
    masks[3] = masks[3, :8, :8].repeat_interleave(8, 0).repeat_interleave(8, 1)
    scaled = np.asfortranarray(scale_masks(masks[None].float(), shape)[0].gt(0.5).byte().permute(1, 2, 0))
    found = encoded(masks.numpy(), shape)
    np.testing.assert_array_equal(rle.decode(found), scaled)
    expected = rle.encode(scaled)
    np.testing.assert_array_equal(rle.iou(found, expected, [0] * 6), rle.iou(expected, expected, [0] * 6))


def test_each_slice_has_the_ap_of_its_own_masks():
    split = split_with("segment", "0 0.1 0.2 0.2 0.2 0.2 0.4 0.1 0.4\n1 0.5 0.2 0.9 0.2 0.9 0.6 0.5 0.6")
    masks = torch.zeros(2, HEIGHT, WIDTH, dtype=torch.uint8)
    masks[0, 20:60, 100:150] = masks[1, 20:40, 20:40] = 1  # both boxes are exact, and one mask has an IoU of 0.625
    boxes = torch.tensor([[100, 20, 180, 60, 0.5, 1], [20, 20, 40, 40, 0.9, 0]])
    found = {name: row["AP"] for name, row in slices(split, "segment", boxes, masks=masks).items()}
    assert [found[name] for name in ("all", "a", "small", "b", "medium", "2 to 3")] == pytest.approx(
        [65, 100, 100, 30, 30, 30]
    )


def test_keypoint_ap_is_cocos_in_a_crowd_with_unlabelled_objects():
    random = np.random.default_rng(0)
    boxes = np.hstack((random.uniform(0.2, 0.8, (20, 2)), random.uniform(0.1, 0.3, (20, 2))))
    points = np.dstack((boxes[:, None, :2] + random.uniform(-0.05, 0.05, (20, 2, 2)), random.integers(0, 2, (20, 2))))
    labels = "\n".join(" ".join(map(str, [0, *box, *each.flat])) for box, each in zip(boxes, points, strict=True))
    split = split_with("pose", labels, kpt_shape=[2, 3], kpt_oks_sigmas=[0.1, 0.2])
    (sample,), scores = split.samples, random.random(40)
    guesses = np.tile(sample.points, (2, 1, 1)) + random.normal(0, 2, (40, 2, 3))
    rows = np.column_stack((np.tile(sample.boxes, (2, 1)), scores, np.zeros(40)))
    found = slices(split, "pose", torch.tensor(rows), keypoints=torch.tensor(guesses))["all"]["AP"]

    def coco(rows):
        rows = [row | {"id": at, "image_id": 0, "category_id": 0, "iscrowd": 0} for at, row in enumerate(rows, 1)]
        return COCO({"images": [{"id": 0}], "categories": [{"id": 0}], "annotations": rows})

    truth = coco(
        {"bbox": [x, y, X - x, Y - y], "area": 0.53 * (X - x) * (Y - y), "keypoints": each.ravel().tolist()}
        | {"num_keypoints": int(each[:, 2].sum())}
        for (x, y, X, Y), each in zip(sample.boxes.tolist(), sample.points, strict=True)
    )
    predicted = coco({"score": scores[at], "area": 1, "keypoints": guesses[at].ravel().tolist()} for at in range(40))
    reference = COCOeval_faster(truth, predicted, "keypoints", kpt_oks_sigmas=[0.1, 0.2])
    reference.params.maxDets = [40]
    reference.evaluate()
    assert 10 < found < 90 and found == pytest.approx(100 * reference.eval["precision"][:, :, 0, 0].mean())
    assert not split.with_keypoints().all()


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_masks_and_keypoints_are_drawn_in_place_on_a_reduced_image(task, monkeypatch):
    monkeypatch.setattr(plots, "_SHOWN_SIDE", 50)
    labelled, predicted = np.array([[20, 20], [120, 20], [120, 60]]), np.array([[22, 21], [110, 25], [118, 66]])
    box = "" if task == "segment" else "0.5 0.5 0.9 0.9 "
    split = split_with(task, f"0 {box}0.1 0.2 0.6 0.2 0.6 0.6", kpt_shape=[3, 2])
    found = matched(split.samples, [np.array([[20, 20, 120, 60, 0.9, 0]])])
    (axes,) = plots.images_with_boxes(split, [0], {"a": found}, {"a": [[(0, predicted)]]}).axes
    assert axes.images[0].get_array().shape == (25, 50, 3) and axes.axis() == (0, WIDTH, HEIGHT, 0)
    drawn = [each.get_offsets() for each in axes.collections] or [each.get_xy()[:3] for each in axes.patches[2:]]
    np.testing.assert_allclose(drawn, [labelled, predicted], atol=1e-3)


@pytest.mark.parametrize(("width", "expected"), [(50, [100, 100, 100]), (31, [100, 0, 30]), (10, [0, 0, 0])])
def test_masks_are_compared_in_the_images_own_pixels(width, expected):
    split = split_with("segment", "0 0.1 0.2 0.6 0.2 0.6 0.6 0.1 0.6")
    masks = torch.zeros(1, 100, 100, dtype=torch.uint8)  # the network's input: half the size, with 25 rows of padding
    masks[0, 35:55, 10 : 10 + width] = 1
    assert ap(split, "segment", masks=masks) == pytest.approx(expected)
    assert ap(split, "segment", category=1, masks=masks) == ap(split, "segment", count=0) == [0, 0, 0]


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize(("settings", "sigma"), [({}, 0.5), ({"kpt_oks_sigmas": [0.1, 0.3]}, 0.1)])
def test_keypoints_are_scored_by_oks_and_an_unlabelled_one_does_not_count(columns, settings, sigma):
    points = "0.5 0.4 2 0 0 0" if columns == 3 else "0.5 0.4 -0.001 -0.001"
    split = split_with("pose", f"0 0.5 0.5 0.2 0.4 {points}", kpt_shape=[2, columns], **settings)
    for oks, expected in ((1, [100, 100, 100]), (0.62, [100, 0, 30])):
        error = (-np.log(oks) * 2 * 0.53 * 40 * 40) ** 0.5 * 2 * sigma
        keypoints = torch.tensor([[[100 + error, 40, 0.1], [190, 90, 0.9]]])[..., :columns]
        assert ap(split, "pose", keypoints=keypoints) == pytest.approx(expected)
    assert ap(split, "pose", count=0) == [0, 0, 0]


def test_there_is_no_keypoint_ap_without_a_labelled_keypoint():
    split = split_with("pose", "0 0.5 0.5 0.2 0.4 0 0 0", kpt_shape=[1, 3])
    assert ap(split, "pose", keypoints=torch.ones(1, 1, 3)) == [None] * 3


def test_a_wrong_number_of_sigmas_is_refused():
    with pytest.raises(ValueError, match="kpt_oks_sigmas must be 1 positive"):
        split_with("pose", "0 0.5 0.5 0.2 0.4 0.5 0.5 2", kpt_shape=[1, 3], kpt_oks_sigmas=[0.1, 0.2])
