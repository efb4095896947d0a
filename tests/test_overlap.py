from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

from bench.counting import count
from smoothciou_kernels import box_loss, box_loss_and_grad, box_overlap, kinds, soft_nms
from smoothciou_kernels.core.options import UPRIGHT_FORMATS

from .helpers import pairs
from .routes import BACKENDS, GPU, INSTRUCTION_SETS, only_routes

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


@pytest.mark.parametrize("offset", [0, 2**24, 10**9])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@only_routes(*BACKENDS)
def test_integers_are_exact_far_from_the_origin(route, dtype, offset):
    first, second = (route.tensor([box], dtype) + offset for box in ([0, 0, 10, 10], [3, 3, 13, 13]))
    options, iou = {"box_format": "xyxy", "kind": "iou", "backend": route.backend}, route.tensor(49 / 151)
    assert_close(box_overlap(first, second, **options), iou.view(1, 1))
    near = box_loss_and_grad((first - offset).float(), (second - offset).float(), **options)
    assert_close(box_loss_and_grad(first, second, **options), near)
    scores = soft_nms(torch.cat((first, second)), route.tensor([1, 0.5]), method="linear")[1]
    assert_close(scores[1], 0.5 * (1 - iou))


@pytest.mark.parametrize("kind", TORCHVISION)
@pytest.mark.parametrize("box_format", UPRIGHT_FORMATS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
@only_routes(*INSTRUCTION_SETS)
def test_every_shape_of_matrix_on_a_cpu(route, kind, box_format, dtype, tolerance):
    pool = torch.cat(pairs(1000, box_format)).to(dtype)
    pool[5], pool[1003], pool[7, 2], pool[1100] = 0, 0, -3, pool[2]
    options = {"box_format": box_format, "kind": kind}
    for batch, rows, columns in (
        (1, 1, 1),
        (1, 300, 1),
        (1, 1, 300),
        (1, 270, 63),
        (3, 261, 5),
        (2, 3, 270),
        (4, 9, 1),
    ):
        first = pool[: batch * rows].view(batch, rows, 4)
        second = pool[1000 : 1000 + batch * columns].T.contiguous().T.unflatten(0, (batch, columns))
        expected = box_overlap(first.double(), second.double(), backend="reference", **options)
        for _ in range(2):  # the second call has a plan
            found = box_overlap(first, second, backend=route.backend, **options)
            assert_close(found, expected.to(dtype), rtol=0, atol=tolerance)


@only_routes("native")
def test_threads_share_a_matrix_and_a_plan_still_checks_shapes(route):
    first, second = pairs(401)
    alone = overlap(first, second)
    torch.set_num_threads(3)
    shared = overlap(first, second)
    torch.set_num_threads(1)
    assert torch.equal(alone, shared)
    for wrong in (second[:, :1], second[:, :3]):
        with pytest.raises(ValueError, match="must have shape"):
            overlap(first, wrong)


@only_routes("native")
def test_oriented_pairs_in_float64_near_and_far(route):
    boxes = torch.rand(60, 5, dtype=torch.float64) * torch.tensor([90, 90, 40, 9, 7])
    boxes[0, 4], boxes[1, 0], boxes[2, 2] = torch.nan, torch.inf, 0
    found, expected = (
        box_overlap(boxes, boxes, box_format="cxcywh_rad", backend=name) for name in ("native", "reference")
    )
    assert 0.02 < (found > 1e-9).double().mean() < 0.5
    assert_close(found, expected, rtol=0, atol=1e-12, equal_nan=True)
