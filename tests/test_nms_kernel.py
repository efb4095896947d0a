"""Soft-NMS on a GPU, beside the same call on a CPU."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from smoothciou_kernels import nms, soft_nms
from smoothciou_kernels.core.backends import choose

from .test_nms import crowd

pytest.importorskip("triton", minversion="3.3")
from smoothciou_kernels.core.backends.triton import soft_nms as _nms_kernel

pytestmark = pytest.mark.gpu
methods = pytest.mark.parametrize("method", nms.METHODS)


def assert_as_on_a_cpu(*tensors, device="cuda", **options):
    found, expected = soft_nms(*(part.to(device) for part in tensors), **options), soft_nms(*tensors, **options)
    torch.testing.assert_close([part.cpu() for part in found], list(expected))
    failures = choose("triton", torch.device("cuda", 0)).failures  # other tests plant faults in other kernels
    assert not any(failure for variant, failure in failures.items() if variant[0] == "Soft-NMS")
    return found[0].tolist()


class Launches(TorchDispatchMode):
    """Lists torch's ops that compute something."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, _, arguments=(), keywords=None):
        if not (op.is_view or any(word in str(op) for word in ("empty", "_local_scalar", "promote_types"))):
            self.ops.append(op)
        return op(*arguments, **keywords or {})


@methods
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_ties_padding_and_spoiled_rows_give_the_same_boxes(method, dtype):
    boxes, scores = crowd(4, 2200)
    scores, classes = scores.round(decimals=1), torch.randint(0, 3, scores.shape)
    scores[1, 5:], scores[2], scores[3, :2190] = 0, 0, 0
    scores[0, :4] = torch.tensor([2, 2, 2, math.nan])
    boxes[0, 0, 1], boxes[0, 1, 2], boxes[0, 2] = math.nan, math.inf, boxes[0, 2].flip(0)
    kept = assert_as_on_a_cpu(boxes.to(dtype), scores.to(dtype), classes, method=method, max_detections=12)
    assert kept[0][0] == 2 and kept[1][5:] == [-1] * 7 and kept[2] == [-1] * 12


@methods
@pytest.mark.parametrize("shift", [0, -0.9])
def test_candidates_that_wait_outside_get_their_turn(monkeypatch, method, shift):
    """Small blocks, and scores with ties, NaN and negative values, which a decay raises."""
    monkeypatch.setattr(_nms_kernel, "BLOCK", 32)
    monkeypatch.setattr(_nms_kernel, "WARPS", 1)
    boxes, scores = crowd(2, 150)
    scores, classes = scores.round(decimals=1) + shift, torch.randint(0, 2, scores.shape)
    scores[1, :40], boxes[1, 40:45, 1] = math.nan, math.inf
    kept = assert_as_on_a_cpu(boxes, scores, classes, method=method, score_threshold=shift + 0.05, max_detections=90)
    assert min(map(len, map(set, kept))) > 40


def test_poor_candidates_cost_nothing(emulator):
    from .rigs.cuda import meter

    boxes, scores = (part.cuda() for part in crowd(1, 20_000))
    soft_nms(boxes[:, :9], scores[:, :9])
    with meter() as launches:
        for count in (1100, 20_000):
            soft_nms(boxes[:, :count], scores[:, :count], max_detections=5)
    assert launches[1].instructions < 1.1 * launches[0].instructions


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_on_its_threshold_is_not_above_it(dtype):
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 3], [0, 0, 10, 10]], dtype=dtype)
    scores = torch.tensor([0.9, 0.8, 0.1], dtype=dtype)
    for threshold, kept in ((0.1, [0, 1, -1]), (-math.inf, [0, 1, 2]), (math.inf, [-1] * 3)):
        assert assert_as_on_a_cpu(boxes, scores, method="linear", iou_threshold=0.3, score_threshold=threshold) == kept


def test_any_layout_and_size_works_on_any_device_and_the_inputs_stay():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    boxes, scores = crowd(6, 9)
    rows = torch.cat((boxes, scores[..., None]), 2).view(2, 3, 9, 5).to(device).transpose(0, 1)
    found = soft_nms(rows[..., :4], rows[..., 4], rows[..., 0] > 30)
    rows = rows.cpu()
    torch.testing.assert_close(
        [part.cpu() for part in found], list(soft_nms(rows[..., :4], rows[..., 4], rows[..., 0] > 30))
    )
    given = scores.to(device)
    soft_nms(boxes.to(device), given)
    assert torch.equal(given.cpu(), scores)
    for shape in ((0, 9), (2, 0)):
        assert_as_on_a_cpu(*crowd(*shape), device=device)
    assert_as_on_a_cpu(boxes, scores, max_detections=0)
    with pytest.raises(RuntimeError, match="device"):
        soft_nms(boxes.to(device), scores)


def test_a_batch_is_three_launches_and_no_sync(monkeypatch):
    boxes, scores = (part.cuda() for part in crowd(2, 40))
    boxes, grids, launch = boxes.half(), [], _nms_kernel.soft_nms_kernel
    soft_nms(boxes, scores)
    monkeypatch.setattr(_nms_kernel, "soft_nms_kernel", lambda *given: grids.append(given[1]) or launch(*given))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Launches() as launches:
            soft_nms(boxes, scores)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launches.ops) == 2 and grids == [2]


def test_a_wrong_variant_alone_is_left_with_a_warning(untried, monkeypatch):
    run = _nms_kernel.run
    monkeypatch.setattr(_nms_kernel, "run", lambda *given: run(*given[:3], given[3]._replace(sigma=0.41), *given[4:]))
    boxes, scores = crowd(2, 9)
    with pytest.warns(RuntimeWarning, match="Soft-NMS in plain PyTorch.*failed its check"):
        found = soft_nms(boxes.cuda(), scores.cuda())
    torch.testing.assert_close([part.cpu() for part in found], list(soft_nms(boxes, scores)))
    soft_nms(boxes.cuda(), scores.cuda(), method="linear")  # which reads no sigma
    failures = choose("triton", torch.device("cuda", 0)).failures
    assert [variant[-1] for variant, failure in failures.items() if failure] == ["gaussian"] and len(failures) == 3


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_it_compiles_without_spills(emulator, target):
    from bench.machine_code import spilled_bytes

    from .rigs import cuda as rig

    boxes, scores = (part.cuda() for part in crowd(1, 1100))

    def work():
        for dtype, count in itertools.product((torch.float32, torch.float64), (3, 1100)):
            given = boxes[:, :count].to(dtype), scores[:, :count].to(dtype), scores[:, :count].long()
            _nms_kernel.run(*given, nms.Decay("gaussian", 0.5, 0.0), 0.0, 3)

    assert [spilled_bytes(kernel) for kernel in rig.compile_for(target, work)] == [0] * 4
