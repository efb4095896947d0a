"""Oriented boxes. On the rig every Triton variant is a compile, so the tests share a few."""

import csv
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from bench import eager
from bench.counting import count
from smoothciou_kernels import BoxLoss, box_loss, box_loss_and_grad, box_overlap, kinds

from ..helpers import FORMULAS, assert_matches, assert_within, differentiate, oracle, pairs
from ..routes import FUSED, GPU, INSTRUCTION_SETS, only_routes

RADIANS, DEGREES, DOUBLE, QUARTER = "cxcywh_rad", "cxcywhr", torch.float64, math.pi / 2
BY_ROW = {"box_format": RADIANS, "reduction": "none"}
EVERY_KIND = [*FORMULAS.values(), {"kind": "0.6*focal_inner_focaler_siou+0.4*kld", "ratio": 1.2}]
# Between them, every formula that differs for oriented boxes, and every field of the pair.
ON_TRITON = [{"kind": "iou"}, {"kind": "0.2*inner_ciou+0.2*probiou+0.2*gwd+0.2*kld+0.2*kfiou"}]


def kinds_for(route):
    return ON_TRITON if route.name == "triton-gpu" and route.is_emulated else EVERY_KIND


def turned_pairs(rows, least_turn=0.05):
    """From close to apart. Nearly parallel edges make a float32 gradient sensitive to rounding, so there are none."""
    pred, target = pairs(rows, "cxcywh")
    angle, turn = 12 * torch.rand(rows, 1) - 6, least_turn + (QUARTER - 2 * least_turn) * torch.rand(rows, 1) ** 3
    turn = turn * torch.randn(rows, 1).sign()
    return torch.cat((pred, angle + turn), 1), torch.cat((target, angle), 1)


def gradient_scale(pred, target):
    """What makes each number's gradient a pure number: the shortest side, and for the angle that over the longest."""
    sides = torch.cat((pred[:, 2:4], target[:, 2:4]), 1).double().clamp(min=1e-4)
    shortest = sides.amin(1, keepdim=True)
    return torch.cat((shortest.expand(-1, 4), shortest / sides.amax(1, keepdim=True)), 1)


def results(route, pred, target, dtype=torch.float32, **options):
    loss = partial(route.loss, **BY_ROW | options)
    return differentiate(loss, route.tensor(pred, dtype), route.tensor(target, dtype))


def shapely_iou(first, second):
    shapely = pytest.importorskip("shapely")

    def polygons(boxes):
        x, y, w, h, angle = boxes.double().T[..., None]
        x, y = x - second[:, :1].double(), y - second[:, 1:2].double()
        along, across = w * torch.tensor([0.5, 0.5, -0.5, -0.5]), h * torch.tensor([-0.5, 0.5, 0.5, -0.5])
        cos, sin = angle.cos(), angle.sin()
        corners = torch.stack((x + cos * along - sin * across, y + sin * along + cos * across), 2)
        return shapely.polygons(corners.numpy())

    # Without a grid, shapely itself fails on some edges that nearly coincide.
    shared = torch.from_numpy(shapely.area(shapely.intersection(polygons(first), polygons(second), grid_size=1e-10)))
    return shared / (first[:, 2:4].double().prod(1) + second[:, 2:4].double().prod(1) - shared)


def hard_pairs(rows=40):
    def noise(scale=1.0):
        return scale * (2 * torch.rand(rows) - 1)

    def against(target, along=0.0, across=0.0, w=1.0, h=1.0, turn=0.0):
        """Shifts and sides are in the target's sides."""
        x, y, W, H, angle = target.T
        along, across, cos, sin = along * W, across * H, angle.cos(), angle.sin()
        centre = x + cos * along - sin * across, y + sin * along + cos * across
        return torch.stack((*centre, w * W, h * H, angle + turn), 1), target

    usual = torch.stack((noise(1000), noise(1000), 60 + noise(55), 30 + noise(25), noise(math.pi)), 1)
    slender, spun = usual.clone(), usual.clone()
    slender[:, 2], slender[:, 3], spun[:, 4] = 1000, 1, noise(1e5)
    cases = []
    for target in (usual, slender, spun):
        aspect = target[:, 2] / target[:, 3]
        cases += [
            against(target),
            against(target, w=1 / aspect, h=aspect, turn=QUARTER),
            against(target, noise(0.6), noise(0.6), 1 + noise(0.5), 1 + noise(0.5)),
            against(target, noise(), 1.0),
            against(target, noise(0.2), noise(0.2), 0.3, 0.3, noise(0.1) / aspect),
            against(target, noise(0.5), noise(0.5), turn=noise() * 10 ** (noise(3) - 4)),
            against(target, noise(0.5), noise(0.5), turn=noise(4)),
        ]
    first, second = (torch.cat(parts) for parts in zip(*cases, strict=True))
    return torch.cat((first, second)), torch.cat((second, first))


def test_the_iou_is_shapelys_on_hard_pairs(route):
    pred, target = hard_pairs(10 if route.is_emulated else 100)
    assert_within(1 - results(route, pred, target, kind="iou")[0], shapely_iou(pred, target), 2e-6)


def golden():
    with (Path(__file__).parents[1] / "data" / "golden-oriented.csv").open(newline="") as file:
        rows = [[float(number or "nan") for number in row[1:]] for row in list(csv.reader(file))[1:]]
    return torch.tensor(rows, dtype=DOUBLE).split([5, 5, 1, 5, 1], 1)


def test_the_iou_and_its_gradient_are_the_golden_ones(route):
    """Those are shapely's IoU and its central differences, which are left out at a kink."""
    pred, target, iou, gradient, _ = golden()
    loss, grad, _ = results(route, pred, target, kind="iou")
    assert_within(1 - loss, iou[:, 0], 2e-6)
    assert_within(-grad, gradient.where(gradient.isfinite(), -grad), 1e-5 / gradient_scale(pred, target))


@only_routes("reference", "native")
def test_probiou_is_ultralytics(route):
    """Its epsilons keep Ultralytics' value 4.5e-4 below 1 for identical boxes."""
    pred, target, _, _, expected = golden()
    found = results(route, pred, target, kind="probiou")[0]
    assert_within(found**2, (1 - expected[:, 0]) ** 2, 1e-6)


@pytest.mark.parametrize("kind", ["probiou", "gwd", "kld", "kfiou"])
def test_the_gaussian_kinds_are_their_textbook_forms(kind, monkeypatch):
    monkeypatch.setattr(eager, "EPS", 0.0)
    pred, target = (boxes.double() for boxes in turned_pairs(300))
    found = differentiate(lambda p, t: eager.row_losses(p.unbind(1), t.unbind(1), kind, RADIANS), pred, target)
    assert_matches(found, oracle(pred, target, kind=kind, **BY_ROW), gradient_scale(pred, target), 1e-9, 1e-8)


def test_inner_and_nwd_have_true_oriented_forms():
    pred, target = (boxes.double() for boxes in turned_pairs(200))
    loss, scale = partial(box_loss, backend="reference", **BY_ROW), torch.tensor([1, 1, 0.75, 0.75, 1])
    assert_within(1 - loss(pred, target, kind="inner_iou", ratio=0.75), shapely_iou(pred * scale, target * scale), 1e-9)
    distance = torch.expm1(1 / (1 - loss(pred, target, kind="gwd")) - 1) * (pred * target)[:, 2:4].prod(1) ** 0.25
    assert_within(loss(pred, target, kind="nwd", constant=9.0), 1 - torch.exp(-distance / 9), 1e-9)


@pytest.mark.parametrize("kind", ["smooth_ciou", "giou", "inner_piou", "nwd"])
def test_the_references_first_and_second_derivatives(kind):
    boxes = [part[[0, 2, 3, 4]].double().requires_grad_() for part in turned_pairs(5)]
    loss = partial(box_loss, kind=kind, backend="reference", **BY_ROW)
    assert torch.autograd.gradcheck(loss, boxes) and torch.autograd.gradgradcheck(loss, boxes, fast_mode=True)


def test_every_kind_matches_float64_on_ordinary_and_degenerate_rows(route):
    pred, target = turned_pairs(70 if route.is_emulated else 301)
    pred[::7, 2], pred[::11, 3] = 0, -3
    for options in kinds_for(route):
        expected = oracle(pred, target, **BY_ROW, **options)
        assert_matches(results(route, pred, target, **options), expected, gradient_scale(pred, target), 5e-6, 3e-5)


@only_routes("native", *GPU)
def test_float64_degrees_and_strided_boxes(route):
    pred, target = (boxes.double() / 3 for boxes in turned_pairs(40))
    unit = torch.tensor([1, 1, 1, 1, -180 / math.pi], dtype=DOUBLE)
    boxes = ((part * unit).T.contiguous().T.to(route.device) for part in (pred, target))
    value, *grads = differentiate(partial(route.loss, box_format=DEGREES, reduction="none"), *boxes)
    found, expected = (value, *(grad * unit for grad in grads)), oracle(pred, target, **BY_ROW)
    assert_matches(found, expected, gradient_scale(pred, target), 1e-12, 1e-11)


def test_without_a_turn_it_is_the_upright_loss(route):
    """On a small grid most pairs have a tie or a touching edge, and some predictions are collapsed or inverted."""
    pred, target = torch.randint(-1, 5, (200, 5)).float(), torch.randint(1, 5, (200, 5)).float()
    pred[:, 4] = target[:, 4] = 0
    for options in kinds_for(route):
        value, *grads = results(route, pred, target, **options)
        expected = oracle(pred[:, :4], target[:, :4], box_format="cxcywh", reduction="none", **options)
        assert_matches((value, *(grad[:, :4] for grad in grads)), expected, gradient_scale(pred, target)[:, :4])


def lopsided(pair):
    return kinds.diou(pair) + (pair.dx / pair.target_w + pair.skew / pair.area + pair.sin * pair.own_h / pair.h) ** 2


@only_routes("reference", "native")
def test_a_loss_is_the_same_however_a_box_is_written(route):
    pred, target = (boxes.double() for boxes in turned_pairs(100))

    def rewritten(boxes):
        turns = torch.randint(-9, 9, (len(boxes), 1)).double()
        sides = torch.where(turns % 2 == 1, boxes[:, [3, 2]], boxes[:, 2:4])
        return torch.cat((boxes[:, :2], sides, boxes[:, 4:] + turns * QUARTER), 1)

    for options in EVERY_KIND + [{"kind": lopsided}] * (route.name == "reference"):
        loss = partial(route.loss, **BY_ROW, **options)
        assert_close(loss(rewritten(pred), rewritten(target)), loss(pred, target), rtol=1e-10, atol=1e-10)


@only_routes("triton-gpu")
def test_a_users_kind_is_fused(route):
    pred, target = turned_pairs(30)
    options = {"kind": lopsided, "weight": route.tensor([1] * 30), "mask": route.tensor([1] * 30, torch.bool)}
    found, expected = results(route, pred, target, **options), oracle(pred, target, **BY_ROW, **options)
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_identical_boxes_give_zero_and_a_bad_number_spoils_its_own_row(route):
    pred, target = turned_pairs(24)
    pred[20:], target[21, 2:4], pred[21, 2:4] = target[20:], 0, 0
    for row in range(20):
        (pred, target)[row // 5 % 2][row, row % 5] = (math.nan, math.inf)[row // 10]
    for options in kinds_for(route):
        for part in results(route, pred, target, **options):
            assert part[:20].isnan().all() and not part[20:].any()


def test_finite_inputs_give_finite_results(route):
    sizes = torch.tensor([0, 1e-38, 1e-20, 1e-12, 1e-8, 1e-4, 1, 3, 1e4, 1e9])
    pred, target = torch.cat((sizes, sizes, -sizes))[torch.randint(30, (2, 200 if route.is_emulated else 5000, 5))]
    for options in kinds_for(route):
        found = results(route, pred, target, **options)
        assert all(part.isfinite().all() for part in found) and found[0].min() >= -5e-6, options


# Pairs on which users of other libraries reported a wrong IoU, with the angle in radians.
DEGREE = -math.pi / 180
REPORTED = {
    "mmcv 2335": ([0, 0, 5, 10, math.pi / 6], [0, 0, 10, 5, math.pi / 3]),
    "mmcv 2621": ([0, 0, 180.6422271729, 136.3633728027, 0.9559648633],) * 2,
    "mmcv 2952": ([135.07, 406.72, 7.9445e-7, 1971.1, 1.7708], [151.008, 436.2173, 302.0159, 313.7347, 3.1184]),
    "detectron2 1207": ([160, 153, 230, 23, -37 * DEGREE], [190, 127, 80, 21, -46 * DEGREE]),
    "detectron2 2154": (
        [296.6620178222656, 458.73883056640625, 23.515729904174805, 47.677001953125, 0.08795166015625 * DEGREE],
        [296.66201, 458.73882, 23.51573, 47.67702, 0.087951 * DEGREE],
    ),
    "detectron2 2167": (
        [2563.74462890625, 1436.79016113281, 2174.70336914062, 214.095001220703, 115.118347167968 * DEGREE],
        [2563.74462890625, 1436.79028320312, 2174.70288085937, 214.094955444335, 115.118354797363 * DEGREE],
    ),
    "detectron2 4961": (
        [1010.5, 860.00012207, 12.20655537, 48.82622528, 55.00798035 * DEGREE],
        [1022, 870.49993896, 10.81665134, 43.26660919, 56.30992889 * DEGREE],
    ),
}


def test_box_overlap_on_pairs_that_broke_other_libraries(route):
    first, second = (torch.tensor(boxes) for boxes in zip(*REPORTED.values(), strict=True))
    second = torch.cat((second, torch.zeros(1, 5)))  # padding
    found = box_overlap(route.tensor(first), route.tensor(second), box_format=RADIANS, backend=route.backend).cpu()
    expected = shapely_iou(first.repeat_interleave(len(second), 0), second.repeat(len(first), 1)).view(found.shape)
    assert_within(found, expected, 2e-6)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@only_routes("reference", *INSTRUCTION_SETS, "native-gpu")
def test_thin_and_tiny_boxes_in_half_precision(route, dtype):
    """A covariance's determinant rounds to 0 or below there: ultralytics 10108 and 24920, mmrotate 326 and 888."""
    pred = torch.tensor([[300, 200, 900, 0.25, 0.7], [8, 8, 0.01, 0.02, 0.3], [500, 500, 400, 300, 1]]).to(dtype)
    target = torch.tensor([[302, 200, 880, 0.5, 0.8], [8, 8, 2, 0, 1.5], [500, 510, 300, 400, -0.4]]).to(dtype)
    for kind in ("probiou", "gwd", "kld", "ciou"):
        found, expected = results(route, pred, target, dtype, kind=kind), oracle(pred, target, kind=kind, **BY_ROW)
        assert_matches(found, expected, gradient_scale(pred, target), 5e-6, 3e-5)


@only_routes(*FUSED)
def test_a_training_call_with_a_mask_a_weight_and_half_precision(route):
    pred, target = (route.tensor(boxes).view(2, -1, 5) for boxes in turned_pairs(40))
    weight, mask = route.tensor(torch.rand(2, 20)), route.tensor(torch.rand(2, 20) > 0.3, torch.bool)
    pred = pred.masked_fill(~mask[..., None], math.nan).half().requires_grad_()
    module = BoxLoss("smooth_ciou", box_format=RADIANS, loss_weight=8.0, backend=route.backend)
    for given in ({"weight": weight, "mask": mask},) * 3 + ({"weight": weight * mask},) * (not route.is_emulated):
        value = module(pred, target, **given)
        expected = oracle(pred, target, torch.tensor(8.0), box_format=RADIANS, **given)
        found = value / 8, *torch.autograd.grad(value, pred)
        assert_matches(found, expected[:2], 1.0, 5e-6, 1e-4)
    if route.device == "cuda":
        loss = partial(route.loss, pred, target, RADIANS, weight=weight, mask=mask)
        assert count(lambda: torch.autograd.grad(loss(), pred, value))[:2] == (2, 0)


@pytest.mark.parametrize("kind", ["inner_ciou", lopsided])
@pytest.mark.slow
def test_torch_compile(kind):
    loss, boxes = partial(box_loss, kind=kind, **BY_ROW), turned_pairs(9)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager" if isinstance(kind, str) else "eager")
    assert_close(differentiate(compiled, *boxes), differentiate(loss, *boxes))


def test_a_wrong_format_is_named():
    pred, target = turned_pairs(3)
    for _ in range(2):  # before and after there is a plan
        with pytest.raises(ValueError, match=r"\(\.\.\., 5\).*cxcywhr"):
            box_loss_and_grad(pred[:, :4], target[:, :4], box_format=DEGREES)
        box_loss_and_grad(pred, target, box_format=DEGREES)
    with pytest.raises(ValueError, match=r"\(\.\.\., 4\)"):
        box_loss(pred, target, box_format="cxcywh")
    with pytest.raises(ValueError, match=r"Ultralytics.*torchvision.*'cxcywh_rad'.*'cxcywhr'"):
        box_loss(pred, target, box_format="xywhr")
