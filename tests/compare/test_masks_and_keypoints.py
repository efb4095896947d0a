"""The AP of masks and keypoints, on scenes that are worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
from ultralytics.engine.results import Results

from smoothciou_kernels.compare.scoring.masks_and_keypoints import task_ap
from smoothciou_kernels.compare.study.data import load_split

WIDTH, HEIGHT = 200, 100


def split_with(task, labels, **settings):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save("images/a.png")
    Path("labels/a.txt").write_text(labels)
    Path("data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": ["a", "b"], **settings}))
    return load_split({"data": "data.yaml", "task": task}, "val")


def ap(split, task, category=0, count=1, **outputs):
    boxes = torch.tensor([[0, 0, 9, 9, 0.9, category]])[:count]
    result = Results(np.zeros((HEIGHT, WIDTH, 3)), "a.png", split.names, boxes, **outputs)
    return list(task_ap(split, [result], task).values())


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
