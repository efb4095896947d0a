"""What a callback does to the criterion has the effect that it has on Ultralytics' own, or is refused."""

import copy
import functools
import json

import pytest
import torch
from torch import nn

from bench import scenes

from .helpers import SCENES, SQUARE, assert_same_results, with_gradients
from .stock import AS_DICT, TWO_BRANCHES, from_8_4, loss, ours_for, stand_in_model

pytest.importorskip("ultralytics")
from ultralytics.utils import LOGGER, tal

from smoothciou_kernels.yolo.errors import UnsupportedError

HEAD = scenes.untrained_head(2, 3, SQUARE)
HEAD.class_logits.data += 3  # where float32 BCE is accurate
BATCH = scenes.as_batch(SCENES["duplicate and nested"]["labels"]) | {"img": torch.zeros(2, 3, *SQUARE)}
WEIGHTS = torch.tensor([0.5, 1.0, 3.0])
one_and_two_branches = pytest.mark.parametrize("two", [False, True])


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(LOGGER, "warning", seen.append)
    return seen


def stock_criterion(two=False):
    return (TWO_BRANCHES if two else loss.v8DetectionLoss)(stand_in_model(HEAD))


def branches(criterion):
    return [criterion.one2many, criterion.one2one] if hasattr(criterion, "one2many") else [criterion]


def results(criterion):
    outputs = scenes.as_outputs(HEAD, AS_DICT)
    outputs = {"one2many": outputs, "one2one": outputs} if hasattr(criterion, "one2many") else outputs
    return with_gradients(criterion(outputs, BATCH)[0], HEAD)


def differ(first, second):
    return not torch.allclose(torch.stack(first[:3]), torch.stack(second[:3]), rtol=1e-4)


class Doubled(nn.Module):
    def __init__(self, box_loss):
        super().__init__()
        self.box_loss = box_loss

    def forward(self, *arguments):
        return [2 * term for term in self.box_loss(*arguments)]


class HalvedDfl(loss.DFLoss):
    def __call__(self, *arguments):
        return super().__call__(*arguments) / 2


def with_box_gain(hyp):
    hyp = copy.copy(hyp)
    hyp.box = 1.0
    return hyp


def set_top_k(branch):
    branch.assigner.topk = branch.assigner.topk2 = 13


def wrap(branch, name, wrapper):
    method = getattr(branch, name)
    setattr(branch, name, lambda *arguments: wrapper(method(*arguments)))


# Each with whether the criterion stays fused.
EDITS = {
    "bce": (lambda b: setattr(b, "bce", nn.BCEWithLogitsLoss(pos_weight=WEIGHTS, reduction="none")), False),
    "bce.pos_weight": (lambda b: setattr(b.bce, "pos_weight", WEIGHTS), False),
    "a hook on bce": (lambda b: b.bce.register_forward_hook(lambda _, __, output: 2 * output), False),
    "bbox_loss": (lambda b: setattr(b, "bbox_loss", Doubled(loss.BboxLoss(16))), False),
    "bbox_loss wrapped": (lambda b: setattr(b, "bbox_loss", Doubled(b.bbox_loss)), False),
    "bbox_loss.dfl_loss": (lambda b: setattr(b.bbox_loss, "dfl_loss", HalvedDfl(16)), False),
    "hyp": (lambda b: setattr(b, "hyp", with_box_gain(b.hyp)), True),
    "hyp.cls": (lambda b: setattr(b.hyp, "cls", 3.0), True),
    "assigner.topk": (lambda b: setattr(b.assigner, "topk", 13), not AS_DICT),
    "assigner.topk and topk2": (set_top_k, True),
    "assigner.beta": (lambda b: setattr(b.assigner, "beta", 2.0), True),
    "assigner": (lambda b: setattr(b, "assigner", tal.TaskAlignedAssigner(4, 3)), True),
    "proj": (lambda b: setattr(b, "proj", b.proj * 1.1), False),
    "bbox_decode": (lambda b: wrap(b, "bbox_decode", lambda boxes: boxes + 0.3), False),
}
if AS_DICT:
    EDITS["class_weights"] = (lambda b: setattr(b, "class_weights", WEIGHTS.view(1, 1, 3)), True)
    EDITS["class_weights for each image"] = (lambda b: setattr(b, "class_weights", WEIGHTS[1:].view(2, 1, 1)), False)
    EDITS["loss"] = (lambda b: wrap(b, "loss", lambda result: (2 * result[0], result[1])), False)


@pytest.mark.parametrize("name", EDITS)
@one_and_two_branches
def test_an_edit_during_training_acts_as_on_stock(name, two, warnings):
    (edit, stays_fused), stock, ours = EDITS[name], stock_criterion(two), ours_for(stock_criterion(two))
    before = results(ours)
    for branch in (*branches(stock), *branches(ours)):
        edit(branch)
    assert_same_results(results(ours), results(stock))
    assert differ(results(ours), before) and ours.live.calls > 2
    assert ours.fused == stays_fused == (not warnings)
    assert bool(ours.state_dict()["edits"]) == (name != "hyp.cls")  # which is among the run's own arguments
    assert len(warnings) <= len(branches(ours))


@pytest.mark.parametrize("name", [name for name in EDITS if name not in ("bbox_loss", "bbox_loss wrapped")])
def test_an_edit_from_before_ours_was_installed_acts_too(name):
    stock, other = stock_criterion(), stock_criterion()
    for criterion in (stock, other):
        EDITS[name][0](criterion)
    assert_same_results(results(ours_for(other)), results(stock))


def test_a_term_that_the_user_and_a_setting_both_claim_is_refused():
    stock = stock_criterion()
    EDITS["bce"][0](stock)
    with pytest.raises(UnsupportedError, match="bce has been modified, and class_loss='focal'"):
        ours_for(stock, class_loss="focal")
    EDITS["bbox_loss"][0](stock)
    with pytest.raises(UnsupportedError, match=r"box loss is .*Doubled.*kind=my_function"):
        ours_for(stock)


def test_undoing_an_edit_brings_the_fusion_back():
    ours = ours_for(stock_criterion())
    plain, ours.bce = ours.bce, nn.MSELoss(reduction="none")
    assert not ours.fused
    ours.bce = plain
    assert ours.fused


def test_code_that_is_replaced_during_training_is_used_or_refused(monkeypatch, warnings):
    stock, ours, iou = stock_criterion(), ours_for(stock_criterion()), tal.bbox_iou
    before = results(ours)
    monkeypatch.setattr(tal, "bbox_iou", lambda *boxes, **_: iou(*boxes, xywh=False))
    assert_same_results(results(ours), results(stock))
    assert differ(results(ours), before) and "tal.bbox_iou is replaced by tests." in warnings[0]
    monkeypatch.setattr(loss, "bbox_iou", tal.bbox_iou)
    with pytest.raises(UnsupportedError, match=r"loss\.bbox_iou is replaced by tests\."):
        results(ours)


@pytest.mark.parametrize("wrap", [torch.no_grad(), functools.partialmethod])
def test_an_edit_that_acts_late_is_seen_inside_any_wrapper(wrap, monkeypatch, warnings):
    stock, ours, forward = stock_criterion(), ours_for(stock_criterion()), tal.TaskAlignedAssigner.forward
    share = [1.0]

    def edited(self, *arguments):
        labels, boxes, scores, *rest = forward(self, *arguments)
        return labels, boxes, scores * share[0], *rest

    monkeypatch.setattr(tal.TaskAlignedAssigner, "forward", wrap(edited))
    before, share[0] = results(ours), 0.5
    assert_same_results(results(ours), results(stock))
    assert differ(results(ours), before) and "TaskAlignedAssigner.forward is replaced" in warnings[0]


def test_a_users_own_criterion_class_keeps_its_code(warnings):
    class Shifted(loss.v8DetectionLoss):
        def bbox_decode(self, *arguments):
            return super().bbox_decode(*arguments) + 0.3

    assert_same_results(results(ours_for(Shifted(stand_in_model(HEAD)))), results(Shifted(stand_in_model(HEAD))))
    assert "the criterion is tests." in warnings[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"lambda_dist": 1.0},
        {"eps_shape": 5.0},
        {"diagonal": "enclosing"},
        {"kind": "inner_ciou", "ratio": 1.2},
        {"class_loss": "focal", "class_gamma": 3.0},
        {"contrast_below": 0.0, "otherwise": "nwd", "constant": 5.0},
    ],
)
@one_and_two_branches
def test_an_assigned_setting_is_used_and_survives_a_resume(changes, two):
    ours, resumed = (ours_for(stock_criterion(two), "smooth_ciou", lambda_dist=(5, 2)) for _ in range(2))
    ours.set_epoch(0, 10)
    before = results(ours)
    for name, value in changes.items():
        setattr(ours, name, value)
        assert getattr(ours, name) == value
    asked = changes if "kind" in changes else {"kind": "smooth_ciou", "lambda_dist": 5} | changes
    resumed.load_state_dict(json.loads(json.dumps(ours.state_dict())))
    for criterion in (ours, resumed):
        criterion.set_epoch(0, 10)
        assert_same_results(results(criterion), results(ours_for(stock_criterion(two), **asked)))
    assert ours.fused and differ(results(ours), before)


def test_a_setting_that_would_not_be_used_is_refused(warnings):
    ours = ours_for(stock_criterion(two=True))
    for name, value, message in (
        ("lambda_dist", 2.0, "ciou has no setting lambda_dist"),
        ("class_gamma", 2.0, "need class_loss"),
        ("running_mean", 0.5, "running_mean"),
    ):
        with pytest.raises(ValueError, match=message):
            setattr(ours, name, value)
    for owner in (ours.one2one, ours.one2one.bbox_loss):
        with pytest.raises(AttributeError, match="on the criterion itself"):
            owner.lambda_dist = 2.0
    with pytest.raises(AttributeError, match=r"use criterion\.one2many\.assigner"):
        ours.assigner.topk = 13
    ours.lamda_dist = 2.0
    assert len(warnings) == 1 and "lamda_dist" in warnings[0]


@pytest.mark.parametrize("name", ["bce", "bbox_loss", "hyp", pytest.param("class_weights", marks=from_8_4)])
def test_assigning_on_a_two_branch_criterion_reaches_both(name):
    stock, ours = stock_criterion(two=True), ours_for(stock_criterion(two=True))
    for owner in (*branches(stock), ours):
        EDITS[name][0](owner)
    assert_same_results(results(ours), results(stock))


def test_a_branch_that_is_replaced_gets_our_loss():
    ours, expected = ours_for(stock_criterion(two=True), "giou"), stock_criterion(two=True)
    ours.one2many, expected.one2many = (loss.v8DetectionLoss(stand_in_model(HEAD), 3) for _ in range(2))
    assert_same_results(results(ours), results(ours_for(expected, "giou")))
