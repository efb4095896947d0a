"""Segment and pose: Ultralytics' own mask and keypoint losses on our assignment."""

import pytest
import torch

from bench import scenes

from .helpers import SCENES, assert_same_results, both_forms
from .stock import AS_DICT, from_8_4, loss, ours_for, stand_in_model

ONE_TO_ONE = {"tal_topk": 7, "tal_topk2": 1}


@pytest.mark.parametrize(
    ("name", "overlap", "options"),
    [
        ("v8SegmentationLoss", True, {}),
        ("v8SegmentationLoss", False, {}),
        ("v8PoseLoss", True, {}),
        pytest.param("SegmentLoss26", True, {}, marks=from_8_4),
        pytest.param("SegmentLoss26", False, ONE_TO_ONE, marks=from_8_4),
        pytest.param("PoseLoss26", True, {}, marks=from_8_4),
        pytest.param("PoseLoss26", True, ONE_TO_ONE, marks=from_8_4),
    ],
)
@both_forms
def test_losses_and_gradients_are_stocks(route, name, overlap, options):
    head = scenes.untrained_head(3, 3, (96, 96), bins=1 if "26" in name else 16, device=route.device)
    if head.bins == 1:  # keypoints can win an anchor whose box is inverted, and there our CIoU differs by design
        head.box_logits.data.abs_()
    stock, other = (getattr(loss, name)(stand_in_model(head, overlap_mask=overlap), **options) for _ in range(2))
    ours = ours_for(other, backend=route.backend)
    assert ours.fused
    crowded = scenes.random_labels(3, 8, 3, seed=5)
    crowded = crowded._replace(box=crowded.box.clamp(min=0.3))  # smaller objects would have ties
    for labels in (crowded, SCENES["an empty image"]["labels"], SCENES["no objects"]["labels"]):
        if "Pose" in name:
            others, truth = scenes.with_keypoints(head, labels, 3)
        else:
            others, truth = scenes.with_masks(head, labels, overlap, 4)
        results = []
        for criterion in (ours, stock):
            outputs, batch = scenes.as_outputs(head, AS_DICT, **others), scenes.as_batch(labels, route.device) | truth
            losses = criterion(outputs, batch)[0]
            upstream = torch.linspace(0.5, 2, len(losses)).to(losses)
            grads = torch.autograd.grad(losses, [*head[:2], *others.values()], upstream, materialize_grads=True)
            results.append([*losses, *grads])
        assert_same_results(*results)
        assert (results[0][1] > 0) == (len(labels.box) > 0)
