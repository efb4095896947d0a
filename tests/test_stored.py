"""What users stored with each release still opens."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from smoothciou_kernels import BoxLoss, kinds

from .helpers import assert_matches, differentiate, oracle, pairs, shortest_side

SETTINGS = {"lambda_dist": 2.0, "eps_shape": 0.3, "diagonal": "enclosing"}


def test_pickled_modules_of_the_first_release():
    """That release wrote the file: one module with numbers, and one with a buffer and a parameter."""
    plain, learned = torch.load(Path(__file__).with_name("data") / "modules-0.1.0.pt", weights_only=False)
    pred, target = pairs(6)
    for module in (plain, learned):
        expected = oracle(pred, target, reduction="sum", **SETTINGS)
        assert_matches(differentiate(module, pred, target), expected, shortest_side(pred, target))
    assert list(learned.state_dict()) == ["eps_shape", "lambda_dist"]


def test_pickled_modules_and_the_op_of_the_second_release():
    inner, wise = torch.load(Path(__file__).with_name("data") / "modules-0.2.0.pt", weights_only=False)
    pred, target = pairs(6)

    def as_recorded(pred, target):
        rest = None, None, torch.tensor([0.8], dtype=torch.float64), None, "inner_ciou", "xyxy", "sum", "auto"
        return torch.ops.smoothciou.box_loss.v2(pred, target, *rest)[0]

    for loss, options in (
        (inner, {"kind": "inner_ciou", "ratio": 0.8}),
        (as_recorded, {"kind": "inner_ciou", "ratio": 0.8}),
        (wise, {"kind": "wiou_v3", "running_mean": 0.25}),
    ):
        expected = oracle(pred, target, reduction="sum", **options)
        assert_matches(differentiate(loss, pred, target), expected, shortest_side(pred, target))


def gained(pair, gain=1.0):
    return gain * (1 - pair.iou)


THIRD = [  # what release 0.3.0 pickled, as arguments of BoxLoss
    {"kind": "0.7*inner_ciou+0.3*wise_inner_siou", "box_format": "xyxy", "ratio_2": 0.9, "running_mean": 0.25},
    {"kind": "inner_smooth_ciou", "box_format": "cxcywh_rad", "diagonal": "enclosing"},
    {"kind": "probiou", "box_format": "cxcywhr"},
    {"kind": kinds.with_inner("siou"), "box_format": "xywh", "ratio": 0.8},
    {"kind": kinds.with_focal(gained), "box_format": "cxcywh", "gain": 2.0},
]


def test_pickled_modules_of_the_third_release():
    """That release wrote the file, with the boxes and each module's result on them."""
    boxes, stored = torch.load(Path(__file__).with_name("data") / "modules-0.3.0.pt", weights_only=False)
    for (module, result), options in zip(stored, THIRD, strict=True):
        given = boxes if module.box_format.startswith(("cxcywh_rad", "cxcywhr")) else boxes[..., :4]
        for each in (module, pickle.loads(pickle.dumps(module)), BoxLoss(**options).eval()):
            assert_close(each(*given), result)


class AsRecordedByTheThird(torch.nn.Module):
    def forward(self, pred, target):
        settings = torch.tensor([0.8, 2.0, 0.3], dtype=torch.float64)
        rest = None, None, settings, None, "0.5*inner_smooth_ciou+0.5*probiou|enclosing", "cxcywh_rad", "sum", "auto"
        return torch.ops.smoothciou.box_loss.v2(pred, target, *rest)[0]


def test_an_exported_graph_with_a_composed_kind_and_oriented_boxes():
    file, boxes = io.BytesIO(), tuple(torch.rand(2, 6, 5) + 1)
    torch.export.save(torch.export.export(AsRecordedByTheThird(), boxes), file)
    file.seek(0)
    options = {"kind": "0.5*inner_smooth_ciou+0.5*probiou", "box_format": "cxcywh_rad", "ratio": 0.8, **SETTINGS}
    expected = oracle(*boxes, reduction="sum", **options)
    assert_close(differentiate(torch.export.load(file).module(), *boxes), expected, check_dtype=False)


class AsRecorded(torch.nn.Module):
    """The ops as the first release recorded them. A real file would hold paths, and suit one torch alone."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, pred, target):
        one = torch.ones((), dtype=torch.float64)
        settings = (one * 2.0, one * 0.3) if self.kind == "smooth_ciou" else (None, None)
        call = (pred, target, None, None, *settings, None, self.kind, "xyxy", "enclosing", "sum", "auto")
        grad = torch.ops.smoothciou.run.default(pred.detach(), target.detach(), *call[2:], None, [True, True, False])[2]
        return torch.ops.smoothciou.box_loss.default(*call)[0], grad


@pytest.mark.parametrize("kind", ["smooth_ciou", "giou"])
def test_an_exported_graph(kind):
    file, (pred, target) = io.BytesIO(), pairs(6)
    exported = torch.export.export(AsRecorded(kind), pairs(6, seed=1))
    assert "smoothciou.box_loss.default" in exported.graph_module.code
    torch.export.save(exported, file)
    file.seek(0)
    graph = torch.export.load(file).module()
    expected = oracle(pred, target, kind=kind, reduction="sum", **SETTINGS if kind == "smooth_ciou" else {})
    assert_matches(differentiate(lambda p, t: graph(p, t)[0], pred, target), expected, shortest_side(pred, target))
    assert_close(graph(pred, target)[1], expected[1].float())
