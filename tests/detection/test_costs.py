"""What a step of the criterion costs a GPU, in launches, syncs and memory."""

from functools import partial

import pytest
import torch

from bench import scenes
from bench.counting import count
from bench.criterion import criterion_step, flow_step
from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends.interface import UnusableError
from smoothciou_kernels.detection import detection_loss

from .helpers import SQUARE
from .stock import AS_DICT, from_8_4, loss, ours_for, stand_in_model

untrained_head = partial(scenes.untrained_head, device="cuda")


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("v8DetectionLoss", "detect", {}),
        ("v8SegmentationLoss", "segment", {}),
        ("v8PoseLoss", "pose", {}),
        pytest.param("v8DetectionLoss", "detect", {"tal_topk": 7, "tal_topk2": 1}, marks=from_8_4),
        pytest.param("SegmentLoss26", "segment", {"tal_topk": 10}, marks=from_8_4),
        pytest.param("PoseLoss26", "pose", {"tal_topk": 10}, marks=from_8_4),
        pytest.param("SegmentLoss26", "segment", {"tal_topk": 7, "tal_topk2": 1}, marks=from_8_4),
        pytest.param("PoseLoss26", "pose", {"tal_topk": 7, "tal_topk2": 1}, marks=from_8_4),
    ],
)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_without_triton_the_default_loss_costs_no_more_than_stock(emulator, backend, name, task, options):
    head = untrained_head(4, 3, SQUARE, bins=1 if options else 16)
    stock, other = (getattr(loss, name)(stand_in_model(head), **options) for _ in range(2))
    ours = ours_for(other, "smooth_ciou", backend)
    for objects in (6, 0):
        labels = scenes.random_labels(4, objects, 3)
        found, limit = (count(criterion_step(c, head, labels, AS_DICT, task, keypoints=3)) for c in (ours, stock))
        assert found.syncs <= limit.syncs and found.launches <= limit.launches


@pytest.mark.parametrize(
    ("backend", "kind", "part"),
    [("native", "smooth_ciou", "whole criterion"), ("reference", "probiou", "Ultralytics' own criterion")],
)
def test_without_triton_an_obb_model_keeps_what_is_faster(emulator, backend, kind, part):
    head = untrained_head(4, 3, SQUARE)
    stock, other = (loss.v8OBBLoss(stand_in_model(head)) for _ in range(2))
    ours = ours_for(other, kind, backend)
    steps = [criterion_step(c, head, scenes.random_labels(4, 6, 3), AS_DICT, "obb") for c in (ours, stock)]
    found, limit = map(count, steps)
    assert found.syncs <= limit.syncs and found.launches <= limit.launches and part in ours.description
    ours.kind = "smooth_ciou"  # which Ultralytics does not have
    assert ours.fused == (backend == "native")


def test_the_log_says_how_to_get_the_fast_criterion(emulator, untried, monkeypatch):
    def missing(_):
        raise UnusableError(f"Triton cannot be imported; {backends.triton_advice()}")

    monkeypatch.setattr(backends, "_load_triton", missing)
    monkeypatch.setattr(backends.native, "load", missing)
    with pytest.warns(RuntimeWarning, match="slow PyTorch reference"):
        criterion = ours_for(loss.v8DetectionLoss(stand_in_model(untrained_head(1, 3, SQUARE))))
    assert criterion.fused and "The fast criterion needs Triton" in criterion.description
    assert backends.triton_advice() in criterion.description


@from_8_4
@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({"kind": "ciou"}, 11),
        ({"kind": "ciou", "class_loss": "focal"}, 11),
        ({"kind": "wiou_v3"}, 13),
        ({"kind": "smooth_ciou", "contrast_below": 0.15, "otherwise": "iou"}, 13),
    ],
)
def test_with_triton_a_step_is_a_dozen_launches_and_no_sync(emulator, options, launches):
    head = untrained_head(2, 3, SQUARE)
    ours = ours_for(loss.v8DetectionLoss(stand_in_model(head)), **options)
    assert count(criterion_step(ours, head, scenes.random_labels(2, 5, 3), AS_DICT))[:2] == (launches, 0)


@from_8_4
@pytest.mark.parametrize(
    ("name", "most"), [("v8SegmentationLoss", 25), ("v8PoseLoss", 25), ("SegmentLoss26", 100), ("PoseLoss26", 100)]
)
def test_with_triton_masks_and_keypoints_add_few_launches_and_no_sync(emulator, name, most):
    head, is_yolo26 = untrained_head(2, 3, (64, 64), bins=1 if "26" in name else 16), "26" in name
    model = stand_in_model(head)
    flow = model.model[-1].flow_model = pytest.importorskip("ultralytics.nn.modules.block").RealNVP().cuda()
    ours = ours_for(loss.E2ELoss(model, getattr(loss, name)) if is_yolo26 else getattr(loss, name)(model))
    task = "pose" if "Pose" in name else "segment"
    launches, syncs, *_ = count(criterion_step(ours, head, scenes.random_labels(2, 2, 3), AS_DICT, task, keypoints=3))
    assert launches - (2 * count(flow_step(flow)).launches if name == "PoseLoss26" else 0) <= most and syncs == 0


def test_with_triton_neither_memory_nor_compiling_grows_with_the_objects(emulator):
    def step(head, labels):
        torch.autograd.grad(detection_loss(head, labels).sum(), head[:2])

    step(untrained_head(1, 1, (32, 64)), scenes.random_labels(1, 1, 1))
    head, compiled = untrained_head(4, 80, (640, 640)), len(emulator.kernels)
    gradients = sum(logits.nbytes for logits in head[:2])
    with emulator.not_executing():
        for objects in (0, 9, 500):
            labels = scenes.random_labels(4, objects, 80)
            assert count(lambda: step(head, labels)).allocated < 1.1 * gradients  # noqa: B023
    assert len(emulator.kernels) == compiled
