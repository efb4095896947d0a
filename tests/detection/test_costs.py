"""What a step of the criterion costs a GPU, in launches, syncs and memory."""

import pytest
import torch

from bench import scenes
from bench.counting import count
from bench.criterion import criterion_step
from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends.interface import UnusableError
from smoothciou_kernels.detection import detection_loss

from .helpers import SQUARE
from .stock import AS_DICT, from_8_4, loss, ours_for, stand_in_model

SLOPES = torch.tensor([3.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("work", "launches", "syncs"),
    [
        (lambda x: x.view(3, 1) * 2, 1, 0),
        (lambda x: x.sum().item(), 1, 1),
        (lambda x: x[x > 1], 2, 1),
        (lambda x: x[[1, 0]], 1, 1),
        (lambda x: x.new_tensor([1.0, 2.0]), 0, 1),
        (lambda x: torch.tensor(1.0, device=x.device), 0, 1),
        (lambda x: (torch.tensor([1.0, 2.0]) * 2).to(x.device), 0, 1),
        (lambda x: torch.tensor([1.0, 2.0]).to(x.device, non_blocking=True) * 2, 1, 0),
        (lambda x: x[torch.tensor([1, 0])], 1, 1),
        (lambda x: x.cpu().square().tolist(), 0, 1),
        (lambda x: torch.repeat_interleave(x.long()), 2, 2),
        (lambda x: torch.repeat_interleave(x.long(), output_size=6), 2, 0),
    ],
)
def test_the_counter_sees_each_way_of_waiting(work, launches, syncs):
    assert count(lambda: work(SLOPES))[:2] == (launches, syncs)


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
def test_without_triton_the_default_loss_costs_no_more_than_stock(backend, name, task, options):
    head = scenes.untrained_head(4, 3, SQUARE, bins=1 if options else 16)
    stock, other = (getattr(loss, name)(stand_in_model(head), **options) for _ in range(2))
    ours = ours_for(other, "smooth_ciou", backend)
    for objects in (6, 0):
        labels = scenes.random_labels(4, objects, 3)
        found, limit = (count(criterion_step(c, head, labels, AS_DICT, task, keypoints=3)) for c in (ours, stock))
        assert found.launches <= limit.launches and found.syncs <= limit.syncs


def test_the_log_says_how_to_get_the_fast_criterion(emulator, untried, monkeypatch):
    def missing(_):
        raise UnusableError(f"Triton cannot be imported; {backends.TRITON_CURE}")

    monkeypatch.setattr(backends, "_load_triton", missing)
    monkeypatch.setattr(backends.native, "load", missing)
    with pytest.warns(RuntimeWarning, match="slow PyTorch reference"):
        criterion = ours_for(loss.v8DetectionLoss(stand_in_model(scenes.untrained_head(1, 3, SQUARE))))
    assert criterion.fused and "The fast criterion needs Triton" in criterion.description
    assert "triton-windows" in criterion.description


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
    head = scenes.untrained_head(2, 3, SQUARE)
    ours = ours_for(loss.v8DetectionLoss(stand_in_model(head)), **options)
    assert count(criterion_step(ours, head, scenes.random_labels(2, 5, 3), AS_DICT), emulator)[:2] == (launches, 0)


def test_with_triton_neither_memory_nor_compiling_grows_with_the_objects(emulator):
    def step(head, labels):
        torch.autograd.grad(detection_loss(head, labels).sum(), head[:2])

    step(scenes.untrained_head(1, 1, (32, 64)), scenes.random_labels(1, 1, 1))
    head, compiled = scenes.untrained_head(4, 80, (640, 640)), len(emulator.kernels)
    gradients = sum(logits.nbytes for logits in head[:2])
    with emulator.not_executing():
        for objects in (0, 9, 500):
            labels = scenes.random_labels(4, objects, 80)
            assert count(lambda: step(head, labels), emulator).allocated < 1.1 * gradients  # noqa: B023
    assert len(emulator.kernels) == compiled
