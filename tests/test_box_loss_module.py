import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

from smoothciou_kernels import BoxLoss, box_loss

from .helpers import differentiate, oracle, pairs
from .routes import FUSED, only_routes


def test_mmdetections_calls_through_its_registry():
    registry = pytest.importorskip("mmengine.registry").Registry("losses")
    registry.register_module(module=BoxLoss)
    module = registry.build(
        {"type": "BoxLoss", "kind": "Inner_CIoU", "box_format": "xyxy", "loss_weight": 2.0, "ratio": 0.8}
    )
    (pred, target), weight = pairs(9), torch.rand(9, 4)
    rows = 2 * box_loss(pred, target, box_format="xyxy", kind="inner_ciou", ratio=0.8, reduction="none")
    assert_close(module(pred, target), rows.mean())
    assert_close(module(pred, target, weight, 3.0), rows @ weight.mean(1) / 3)
    assert_close(module(pred, target, weight[:, 0], avg_factor=torch.tensor(3)), rows @ weight[:, 0] / 3)
    assert_close(module(pred, target, avg_factor=3.0, reduction_override="none"), rows)
    assert_close(module(pred, target, reduction_override="sum"), rows.sum())
    nothing = differentiate(lambda p, t: module(p, t, torch.zeros(9, 4)), pred, target)
    assert not any(part.any() for part in nothing)
    module.ratio = 0.7
    assert_close(module(pred, target), 2 * box_loss(pred, target, box_format="xyxy", kind="inner_ciou"))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: BoxLoss("ciou"), TypeError, "box_format"),
        (lambda: BoxLoss("ciou", box_format="xyxy", lambda_dist=3), ValueError, "no setting lambda_dist"),
        (lambda: BoxLoss("mpdiou", box_format="xyxy"), ValueError, "needs the setting image_diagonal"),
        (lambda: BoxLoss(box_format="xyxy", loss_weight=-1), ValueError, "loss_weight must be"),
        (lambda: BoxLoss(box_format="xyxy")(*pairs(2), reduction_override="max"), ValueError, "reduction_override"),
        (lambda: BoxLoss(box_format="xyxy")(*pairs(2), None, 2, "sum"), ValueError, "avg_factor needs"),
        (lambda: setattr(BoxLoss("ciou", box_format="xyxy"), "kind", "nwd"), ValueError, "make a new one"),
        (lambda: setattr(BoxLoss("ciou", box_format="xyxy"), "lambda_dist", 2.0), ValueError, "no setting lambda_dist"),
    ],
)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@only_routes(*FUSED)
def test_the_running_mean_moves_before_each_training_step_and_at_no_other_time(route):
    module = BoxLoss("wiou_v3", box_format="xyxy", backend=route.backend).to(route.device)
    pred, target = (route.tensor(boxes) for boxes in pairs(20))
    weight, mask = route.tensor([0] * 5 + [2] * 15), route.tensor([1] * 15 + [0] * 5, torch.bool)
    k = oracle(pred[5:15], target[5:15], kind="iou")[0].item()
    means = [0.99 + 0.01 * k, 0.99 * (0.99 + 0.01 * k) + 0.01 * k]
    losses = [module(pred.requires_grad_(), target, weight, mask=mask) for _ in means]  # as for two levels of a head
    for loss, mean in zip(losses, means, strict=True):
        expected = oracle(pred, target, kind="wiou_v3", running_mean=mean, weight=weight, mask=mask)
        assert_close((loss, *torch.autograd.grad(loss, pred)), expected[:2], check_dtype=False, check_device=False)

    module(pred[:0], target[:0])
    module(pred, target, mask=mask & False)
    module(pred * math.nan, target)
    with torch.no_grad():
        module(pred, target)
    module.eval()(pred, target)
    restored = BoxLoss("wiou_v3", box_format="xyxy")
    restored.load_state_dict(module.half().state_dict())
    for twin in (restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.running_mean.item() == pytest.approx(means[1], rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("inner_ciou+inner_siou", "ratio_3"),
        ("0.5*ciou+0.5*inner_siou", "ratio_2"),
        ("inner_ciou", "ratio_1"),
        (lambda pair, gain=1.0: gain * (1 - pair.iou), "gain_1"),
    ],
)
def test_a_numbered_setting_that_the_kind_lacks_is_refused(kind, name):
    with pytest.raises(ValueError, match=f"no setting {name}"):
        setattr(BoxLoss(kind, box_format="xyxy"), name, 0.3)


def gained(pair, gain=1.0):
    return gain * (1 - pair.iou)


def test_a_name_that_two_functions_share_sets_both():
    module = BoxLoss(f"({__name__}:gained)+({__name__}:gained)", box_format="xyxy")
    module.gain = 3.0
    assert module.gain_1 == module.gain_2 == 3
