import warnings

import numpy as np
import pytest
import torch

from smoothciou_kernels import nms, soft_nms

from .routes import only_routes


def crowd(images, boxes):
    """Whole pixels, which is all that OpenCV takes."""
    corner, size = torch.randint(0, 60, (images, boxes, 2)), torch.randint(10, 50, (images, boxes, 2))
    return torch.cat((corner, corner + size), 2).float(), torch.rand(images, boxes)


@pytest.mark.parametrize(("options", "code"), [({"method": "linear", "iou_threshold": 0.35}, 1), ({"sigma": 0.4}, 2)])
def test_each_image_of_a_batch_agrees_with_opencv(options, code):
    cv2 = pytest.importorskip("cv2")
    boxes, scores = crowd(3, 80)
    scores[2, 10:] = 0
    kept, new_scores = soft_nms(boxes, scores, score_threshold=0.05, **options)
    for image in range(3):
        rectangles = torch.cat((boxes[image, :, :2], boxes[image, :, 2:] - boxes[image, :, :2]), 1).int().tolist()
        expected_scores, expected = cv2.dnn.softNMSBoxes(rectangles, scores[image].tolist(), 0.05, 0.35, 0, 0.4, code)
        assert kept[image].tolist() == [*np.ravel(expected), *[-1] * (80 - len(expected))]
        np.testing.assert_allclose(new_scores[image, : len(expected)], np.ravel(expected_scores), rtol=1e-5)
        assert not new_scores[image, len(expected) :].any()


def test_classes_do_not_suppress_each_other_and_half_boxes_do_not_overflow():
    boxes, scores = (
        torch.tensor([[0, 0, 512, 512], [0, 0, 512, 256], [0, 0, 512, 512]]).half(),
        torch.tensor([0.9, 0.8, 0.5]),
    )
    kept, new_scores = soft_nms(boxes, scores, torch.tensor([0, 0, 1]), method="linear")
    assert kept.tolist() == [0, 2, 1] and new_scores.tolist() == pytest.approx([0.9, 0.5, 0.4])
    assert soft_nms(boxes, scores, max_detections=1)[0].tolist() == [0]
    assert soft_nms(boxes[:0], scores[:0])[0].shape == (0,)


@pytest.mark.parametrize("score_threshold", [0.001, 0.6])
@pytest.mark.parametrize("max_detections", [3, 20])
def test_trying_the_best_candidates_first_changes_nothing(score_threshold, max_detections, monkeypatch):
    boxes, scores = crowd(3, 600)
    scores, classes = scores.round(decimals=2), torch.randint(0, 2, scores.shape)
    given = boxes, scores, classes, nms.Decay("gaussian", 0.05, 0.0), score_threshold, max_detections
    monkeypatch.setattr(nms, "_FIRST_CANDIDATES", 1)
    torch.testing.assert_close(nms._in_pytorch(*given), nms._greedy(*given))


@pytest.mark.parametrize("spoiled", [float("nan"), float("inf")])
def test_a_box_that_is_not_finite_is_dropped(spoiled):
    kept, scores = soft_nms(torch.tensor([[0, 0, spoiled, 9], [0, 0, 9, 9]]), torch.tensor([1.0, 0.5]))
    assert kept.tolist() == [1, -1] and scores.tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hard"}, "method"),
        ({"sigma": 0}, "sigma"),
        ({"classes": torch.ones(2)}, "classes"),
        ({"method": "linear", "sigma": 0.4}, "sigma belongs to method='gaussian'"),
        ({"iou_threshold": 0.9}, "iou_threshold belongs to method='linear'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        soft_nms(*crowd(1, 3), **options)


@pytest.mark.parametrize("method", nms.METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@only_routes("scalar")
def test_the_extension_keeps_what_pytorch_keeps(route, method, dtype):
    boxes, scores = (part.to(dtype) for part in crowd(3, 200))
    scores, classes = scores.round(decimals=1), torch.randint(0, 3, scores.shape)
    scores[1, 5:], scores[0, :3], boxes[0, 1, 2], boxes[0, 2] = 0, torch.tensor([torch.nan, 2, 2]), torch.inf, 0
    rows = torch.cat((boxes, scores[..., None]), 2)
    expected = nms._in_pytorch(boxes, scores, classes, nms.Decay.checked(method, None, None), 0.1, 150)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # of a fall back
        found = soft_nms(rows[..., :4], rows[..., 4], classes, method=method, score_threshold=0.1, max_detections=150)
    torch.testing.assert_close(found, expected)
