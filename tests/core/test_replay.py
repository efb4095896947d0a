"""The usual training call is replayed from its second step on. Any other call must leave that path."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from smoothciou_kernels import box_loss
from smoothciou_kernels.core.backends.verify import sample
from smoothciou_kernels.core.plan import plans
from smoothciou_kernels.detection import Head, Labels, detection_loss

from ..helpers import pairs

pytestmark = pytest.mark.gpu
loss = partial(box_loss, box_format="xyxy", backend="triton")
OPTIONS = {
    "mean": lambda rows: {},
    "sum": lambda rows: {"reduction": "sum", "lambda_dist": 1 + len(rows) / 100},
    "masked mean": lambda rows: {"mask": rows > 0.3, "weight": rows},
    "tensors": lambda rows: {"weight": rows, "avg_factor": rows.sum(), "lambda_dist": rows[0] + 1},
    "number": lambda rows: {"weight": rows[:, None], "avg_factor": len(rows) / 3},
}


def step(loss_of, pred, target, **options):
    pred = pred.detach().requires_grad_()
    value = loss_of(pred, target, **options)
    return value, torch.autograd.grad(7.5 * value, pred)[0]


def assert_right(loss_of, pred, target, **options):
    assert_close(step(loss_of, pred, target, **options), step(loss, pred, target, **options, backend="reference"))


def on_gpu(rows, seed=0):
    return [boxes.cuda() for boxes in pairs(rows, seed=seed)]


@pytest.mark.parametrize("name", OPTIONS)
def test_later_steps_are_replayed_with_their_own_values(name, monkeypatch):
    from smoothciou_kernels.core.backends.triton import TritonLaunch

    for number, rows in enumerate((9, 70, 1, 600, 8200)):
        assert_right(loss, *on_gpu(rows, number), **OPTIONS[name](torch.rand(rows).cuda()))
        monkeypatch.setattr(TritonLaunch, "run", None)


@pytest.mark.parametrize("name", OPTIONS)
def test_replayed_oriented_boxes_give_the_first_calls_bits(name, monkeypatch):
    from smoothciou_kernels.core.backends.triton import TritonLaunch

    steps, first_results = [], []
    for seed, rows in enumerate((1100, 30, 600)):
        pred, target, weight, _ = (part.cuda() for part in sample(rows, "cxcywh_rad", seed))
        steps.append(partial(step, loss, pred, target, box_format="cxcywh_rad", **OPTIONS[name](weight - 0.5)))
        plans.clear()
        first_results.append(steps[-1]())
    monkeypatch.setattr(TritonLaunch, "run", None)
    assert_close([replayed() for replayed in steps], first_results, rtol=0, atol=0)


def test_other_calls_with_the_same_plan_are_right():
    pred, target = on_gpu(12)
    weight = torch.rand(24).cuda()
    for _ in range(2):
        assert_right(loss, pred, target, weight=weight[:12])
        assert_right(loss, pred, target, weight=weight[::2])
        assert_right(loss, pred, target, weight=torch._neg_view(-weight[:12]))
        assert_right(loss, pred.T.contiguous().T, target, weight=weight[:12])
        assert_right(loss, pred.flatten().roll(1)[1:45].view(11, 4), target[:11], weight=weight[:11])
        assert_right(loss, pred.view(3, 4, 4), target.view(3, 4, 4), weight=weight[:12].view(3, 4))
        assert_right(loss, pred[:0], target[:0], weight=weight[:0])


def test_a_plan_that_began_with_widened_boxes_reads_half_precision_later():
    pred, target = (boxes.half() for boxes in on_gpu(5))
    assert_right(loss, pred[:1], target[0])
    for _ in range(3):
        assert_right(loss, pred, target)


def test_saved_tensors_that_moved_are_read_where_they_are_now():
    def recomputed(pred, target):
        value = checkpoint(lambda p: loss(p * 1, target + 0), pred, use_reentrant=False)
        recomputed.overwriting = [torch.zeros_like(pred) for _ in range(4)]
        return value

    for seed in range(3):
        assert_right(recomputed, *on_gpu(20, seed))


def test_a_change_before_backward_is_noticed():
    pred, target = on_gpu(5)
    divisor = torch.tensor(2.0).cuda()
    step(loss, pred, target, avg_factor=divisor)
    for changed in (target, divisor):
        value = loss(pred.requires_grad_(), target, avg_factor=divisor)
        changed += 1
        with pytest.raises(RuntimeError, match="inplace"):
            value.backward()


def test_a_launch_beyond_the_grid_is_refused():
    from smoothciou_kernels.core.backends.triton.kernel import finish_kernel

    with pytest.raises(ValueError, match="2,147,483,647"):
        finish_kernel.launch(0, 2**31, 4, (), (), (), ())


def test_the_criterion_takes_more_images_than_the_y_axis_of_a_grid(monkeypatch):
    """The emulator would need minutes for so many blocks, so this reads the grids instead."""
    from smoothciou_kernels.core.backends.triton.launcher import Launcher

    def step_with(images):
        logits = [torch.zeros(images, channels, 1, device="cuda", requires_grad=True) for channels in (4, 1)]
        labels = Labels(torch.tensor([images - 1]), torch.tensor([0]), torch.tensor([[0.5, 0.5, 0.9, 0.9]]))
        detection_loss(Head(*logits, (8, 8), (8,)), labels, backend="triton").sum().backward()

    step_with(2)
    grids = []
    monkeypatch.setattr(Launcher, "launch", lambda _, index, blocks, *rest: grids.append(blocks))
    step_with(70_000)
    assert sorted(grids) == [1, 1, *[70_000] * 5]
