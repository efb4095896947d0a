"""Checkpoints and studies store these words, and a resume compares them. So they never change."""

import pytest
import torch
from torch import nn

from bench import scenes

from ..detection.stock import AS_DICT, from_8_4, loss, ours_for, stand_in_model

pytest.importorskip("ultralytics")
from ultralytics.utils import tal

from smoothciou_kernels.yolo.options import LossSettings

USUAL = {"backend": "auto", "scope": "auto", "class_loss": "bce"}
SMOOTH = {"kind": "smooth_ciou", "lambda_dist": 3.0, "eps_shape": 0.1, "diagonal": "max"}
HERE = "tests.yolo.test_stored_words"


@pytest.mark.parametrize(
    ("given", "stored", "name"),
    [
        ({}, SMOOTH, "smooth_ciou"),
        ({"lambda_dist": (5, 2)}, SMOOTH | {"lambda_dist": [5.0, 2.0]}, "smooth_ciou,lambda_dist=5to2"),
        ({"diagonal": "enclosing"}, SMOOTH | {"diagonal": "enclosing"}, "smooth_ciou,diagonal=enclosing"),
        (
            {"kind": "giou", "contrast_below": 0.1},
            {"kind": "giou", "contrast_below": 0.1, "otherwise": "ciou"},
            "giou,contrast_below=0.1",
        ),
        (
            {"kind": "giou", "contrast_below": 0.1, "otherwise": "nwd", "constant": 5, "class_loss": "focal"},
            {"kind": "giou", "contrast_below": 0.1, "otherwise": "nwd", "otherwise_constant": 5.0}
            | {"class_loss": "focal", "class_gamma": 1.5, "class_alpha": 0.25},
            "giou,contrast_below=0.1,otherwise=nwd,class_loss=focal,otherwise_constant=5",
        ),
        (
            {"kind": "ciou", "assign_with": "nwd", "assign_constant": 8, "assign_beta": 4, "scope": "criterion"},
            {"kind": "ciou", "assign_with": "nwd", "assign_constant": 8.0, "assign_beta": 4, "scope": "criterion"},
            "ciou,assign_with=nwd,assign_beta=4,assign_constant=8",
        ),
        (
            {"kind": "inner_ciou+inner_siou", "ratio": 0.9, "match_with": "giou"},
            {"kind": "inner_ciou+inner_siou", "ratio_1": 0.9, "ratio_2": 0.9, "match_with": "giou"},
            "inner_ciou+inner_siou,match_with=giou,ratio_1=0.9,ratio_2=0.9",
        ),
        ({"kind": "tests.yolo.helpers:tilted"}, {"kind": "tests.yolo.helpers:tilted", "gain": 0.5}, None),
    ],
)
def test_the_options_and_the_name_of_a_loss(given, stored, name):
    settings = LossSettings(**given)
    assert settings.options(named=True) == USUAL | stored == LossSettings(**USUAL | stored).options()
    if AS_DICT:  # compare needs Ultralytics 8.4
        from smoothciou_kernels.compare.study.arms import loss_name

        assert loss_name(settings) == (name or given["kind"])


class Own(loss.v8DetectionLoss):
    pass


def anchors(*arguments):
    return tal.make_anchors(*arguments)


def decode(self, points, distances, plain=loss.v8DetectionLoss.bbox_decode):
    return plain(self, points, distances)


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        (loss, "make_anchors", anchors, f"ultralytics.utils.loss.make_anchors is replaced by {HERE}.anchors"),
        (loss.v8DetectionLoss, "bbox_decode", decode, f"v8DetectionLoss.bbox_decode is replaced by {HERE}.decode"),
        ("", "__class__", Own, f"the criterion is {HERE}.Own"),
        ("", "bce", nn.MSELoss(), "bce is the user's"),
        ("", "bbox_loss", nn.Identity(), "bbox_loss is torch.nn.modules.linear.Identity, in place of our kind"),
        ("bbox_loss", "dfl_loss", None, "bbox_loss has the user's hooks or dfl_loss"),
        ("", "proj", torch.arange(16.0), "proj is the user's"),
        ("", "preprocess", anchors, "preprocess is the user's"),
        ("", "class_weights", torch.ones(2), "class_weights is not one constant for each class"),
        ("hyp", "box", torch.ones(()), "a gain in hyp is not a number"),
        ("assigner", "forward", anchors, "assigner is the user's"),
        ("assigner", "alpha", -1, "assigner has an unusual topk, alpha or beta"),
        ("assigner", "beta", 2.0, "assigner.beta is the user's"),
        ("assigner", "eps", 0.1, "assigner.eps is the user's"),
        pytest.param(
            "assigner", "topk2", 3, "assigner.topk2 is 3, which is neither 1 nor its topk of 10", marks=from_8_4
        ),
    ],
)
def test_the_description_of_an_edit(part, name, value, words, monkeypatch):
    stock = loss.v8DetectionLoss(stand_in_model(scenes.untrained_head(1, 3, (64, 64))))
    ours = ours_for(stock)
    owner = getattr(stock, part, stock) if isinstance(part, str) else part
    monkeypatch.setattr(owner, name, value, raising=False)
    assert ours.fused == (name == "beta")
    assert words in ours.state_dict()["edits"]


def test_the_description_of_a_replaced_class_loss():
    ours = ours_for(loss.v8DetectionLoss(stand_in_model(scenes.untrained_head(1, 3, (64, 64)))), class_loss="focal")
    ours.bce = nn.MSELoss()
    assert ours.state_dict()["edits"] == ["bce is the user's, in place of class_loss='focal'"]
