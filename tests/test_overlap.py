from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

from bench.counting import count
from smoothciou_kernels import box_loss, box_overlap, kinds

from .helpers import pairs
from .routes import GPU, only_routes

overlap = partial(box_overlap, box_format="xyxy")
TORCHVISION = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}


@pytest.mark.parametrize("kind", TORCHVISION)
def test_it_equals_torchvision(route, kind):
    first, second = pairs(23)
    first[0], first[1] = torch.tensor([0, 0, 1000, 900]), torch.tensor([5, 5, 5.01, 5.04])  # far smaller than a target
    second = torch.cat((second[:15], first[:2]))
    found = overlap(route.tensor(first), route.tensor(second), kind=kind, backend=route.backend)
    assert_close(found.cpu().double(), TORCHVISION[kind](first.double(), second.double()), rtol=0, atol=2e-6)


@pytest.mark.parametrize("kind", ["iou", "ciou"])
def test_a_box_without_area_has_iou_0(route, kind):
    empty = torch.tensor([[0.0, 0, 0, 0], [-1, -1, -1, -1], [2, 2, 2, 9], [8, 8, 1, 1], [4, 4, 4, 4]])
    boxes = route.tensor(torch.cat((empty, torch.tensor([[0.0, 0, 10, 10]]))))
    found = overlap(boxes, boxes, kind=kind, backend=route.backend).cpu().flatten()
    assert found[-1] == 1 and found[:-1].max() == 0 and found.min() >= (0 if kind == "iou" else -2)


@only_routes("reference", "native")
def test_batches_dtypes_settings_and_composed_kinds(route):
    first, second = (boxes.view(2, -1, 4).requires_grad_() for boxes in pairs(600))
    options = {"box_format": "xyxy", "kind": "0.6*inner_siou+0.4*nwd", "constant": 30.0, "backend": route.backend}
    for boxes in (second[:, :7], second[0, ::50].half(), second[:1, :0], second[:, :3].double()):
        found = box_overlap(first, boxes, **options)
        assert not found.requires_grad
        assert_close(found, 1 - box_loss(first[:, :, None], boxes.unsqueeze(-3), reduction="none", **options))
    assert box_overlap(first * torch.nan, second, **options).isnan().all()


@pytest.mark.parametrize("kind", ["wiou", "wiou_v3", "piou_v2", "focal_eiou", "ciou+nwd", lambda pair: 1 - pair.iou])
def test_a_kind_without_a_score_is_refused(kind):
    with pytest.raises(ValueError, match=r"no score.*smooth_ciou, iou, giou"):
        overlap(*pairs(3), kind=kind)


def test_a_function_may_declare_its_score():
    own = kinds.ranks(lambda pair: kinds.diou(pair))
    assert_close(overlap(*pairs(5), kind=own), overlap(*pairs(5), kind="diou"))


def test_bad_shapes_are_named_and_a_compiler_sees_it():
    with pytest.raises(ValueError, match=r"boxes2.*\(4,\)"):
        overlap(torch.ones(2, 4), torch.ones(4))
    with pytest.raises(ValueError, match="reduction must be"):
        box_loss(*pairs(3), box_format="xyxy", reduction="overlap")
    assert_close(torch.compile(overlap, fullgraph=True, backend="eager")(*pairs(5)), overlap(*pairs(5)))


@only_routes(*GPU)
def test_it_is_one_launch(route):
    assert count(partial(overlap, *map(route.tensor, pairs(9)), backend=route.backend))[:2] == (1, 0)
