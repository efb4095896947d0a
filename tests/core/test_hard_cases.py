"""Inputs that have broken other box losses and fused kernels."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bench.measure import memory
from smoothciou_kernels import box_loss_and_grad
from smoothciou_kernels.core.options import UPRIGHT_FORMATS

from ..helpers import assert_within, differentiate, pairs
from ..routes import GPU, only_routes
from .ways import every_way, every_way_and_formula, planned

A_PRED, A_TARGET = [0, 0, 4, 2], [1, 1, 3, 5]
B_PRED, B_TARGET = [0, 0, 1, 1], [3, 2, 4, 3]
IDENTICAL = [[10, 20, 110, 70], [0, 0, 1e-4, 1e-4], [0.1, 0.7, 3.3, 9.1], [2, 2, 2, 2]]
A_CIOU = 0.982183
G = torch.tensor([-0.009912, -0.048720, 0.009912, -0.188311])


def close(found, expected, tolerance=2e-6):
    assert_within(found, torch.as_tensor(expected), tolerance)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("iou", [0.857143, 1]), ("giou", [1.157143, 1.833333]), ("diou", [0.954704, 1.52]), ("ciou", [A_CIOU, 1.52])],
)
def test_known_values(route, kind, values):
    pred, target = route.tensor([A_PRED, B_PRED]), route.tensor([A_TARGET, B_TARGET])
    close(route.loss(pred, target, kind=kind, reduction="none"), values)


@every_way
def test_areas_do_not_overflow_half(route, way):
    pred, target = route.tensor([[[0, 0, 512, 512]], [[0, 0, 512, 256]]], torch.float16)
    close(planned(way, route, pred, target, kind="ciou")[0], [0.534498])


@every_way_and_formula
def test_collapsed_and_concentric_boxes_stay_finite(route, way, formula):
    boxes = route.tensor([[2, 2, 2, 2], [0, 0, 4, 4], [1, 0, 3, 4], [2, 0, 2, 4], [0, 0, 4, 4], [0, 0, 4, 4]])
    assert all(part.isfinite().all() for part in planned(way, route, boxes, boxes.flip(0), **formula))


@every_way_and_formula
def test_identical_boxes_give_exactly_zero(route, way, formula):
    for boxes in (IDENTICAL, IDENTICAL[:3]):  # with and without a degenerate one
        assert not any(part.any() for part in planned(way, route, *route.tensor([boxes, boxes]), **formula))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_identical_boxes_give_exactly_zero_in_each_dtype(route, dtype):
    boxes = route.tensor(IDENTICAL, dtype)
    assert not any(part.any() for part in differentiate(partial(route.loss, kind="ciou"), boxes, boxes))


@every_way_and_formula
def test_swapped_corners_are_pushed_back_out(route, way, formula):
    loss, grad, _ = planned(way, route, *route.tensor([[[4, 0, 0, 4]], [[0, 0, 4, 4]]]), **formula)
    assert loss.isfinite()
    assert grad[0, 2] - grad[0, 0] < 0


@every_way
def test_touching_edges_get_no_overlap_gradient(route, way):
    pred, target = route.tensor([[0.1, 0, 0.7, 1], [2.3, 0, 3, 1]]), route.tensor([[0.7, 0, 2.3, 1]] * 2)
    assert not planned(way, route, pred, target, kind="iou")[1].any()


@pytest.mark.parametrize("how", ["mask", "weight"])
@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e38])
def test_a_dropped_row_may_hold_anything(route, how, junk):
    kept = route.tensor([1, 0], torch.bool if how == "mask" else torch.float32)
    pred, target = route.tensor([A_PRED, [junk, -junk, 0, junk]]), route.tensor([A_TARGET, [0, junk, 1, 1]])
    loss, grad, target_grad = differentiate(
        partial(route.loss, kind="ciou", reduction="sum", **{how: kept}), pred, target
    )
    close(loss, A_CIOU)
    close(grad[0], G)
    assert not grad[1].any() and not target_grad[1].any()
    route.loss(pred.requires_grad_(), target, kind="ciou", reduction="sum", **{how: kept}).backward()
    close(pred.grad, torch.stack((G, 0 * G)))


def test_a_masked_row_ignores_its_weight_and_upstream_gradient(route):
    options = {"mask": route.tensor([1, 0], torch.bool), "weight": route.tensor([1, math.nan]), "reduction": "none"}
    pred, target = route.tensor([A_PRED, B_PRED]), route.tensor([A_TARGET, B_TARGET])
    found = differentiate(partial(route.loss, kind="ciou", **options), pred, target, torch.tensor([1, math.inf]))
    close(found[1][0], G)
    assert not any(part[1].any() for part in found)


def spoiled_rows(route):
    rows = torch.tensor([*A_PRED, *A_TARGET], dtype=torch.float32).repeat(26, 1)
    for row in range(24):
        rows[row, row % 8] = (math.nan, math.inf, -math.inf)[row // 8]
    rows[24] = math.inf
    return route.tensor(rows[:, :4]), route.tensor(rows[:, 4:])


@every_way_and_formula
def test_a_value_that_is_not_finite_spoils_its_own_row(route, way, formula):
    for part in planned(way, route, *spoiled_rows(route), **formula):
        assert part[:25].isnan().all() and part[25].isfinite().all()


@pytest.mark.parametrize("box_format", UPRIGHT_FORMATS[1:])
def test_it_does_so_in_the_other_formats(route, box_format):
    for part in differentiate(partial(route.loss, box_format=box_format, reduction="none"), *spoiled_rows(route)):
        assert part[:25].isnan().all() and part[25].isfinite().all()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_positives(route, rows, reduction):
    pred, mask = route.tensor(torch.rand(rows, 4), grad=True), route.tensor([0] * rows, torch.bool) if rows else None
    loss = route.loss(pred, route.tensor(torch.rand(rows, 4)), mask=mask, reduction=reduction)
    loss.sum().backward()
    assert loss.shape == ((rows,) if reduction == "none" else ())
    assert not loss.any()
    assert torch.equal(pred.grad, torch.zeros_like(pred))


def test_a_weight_is_never_an_outer_product(route):
    loss = partial(
        route.loss, route.tensor([A_PRED, B_PRED]), route.tensor([A_TARGET, B_TARGET]), kind="ciou", reduction="sum"
    )
    close(loss(weight=route.tensor([1, 0])), A_CIOU)
    close(loss(weight=route.tensor([[1], [0]])), A_CIOU)
    for shape in [(), (1,), (1, 2), (2, 2), (2, 4), (2, 1, 1)]:
        with pytest.raises(ValueError, match=r"weight must have .* \(2,\) or \(2, 1\)"):
            loss(weight=route.tensor(torch.ones(shape)))


def test_batch_dimensions_are_rows(route):
    pred, target = (route.tensor(boxes) for boxes in pairs(14))
    loss = partial(route.loss, reduction="none")
    batched = differentiate(loss, pred.view(2, 7, 4), target.view(2, 7, 4))
    assert batched[0].shape == (2, 7)
    for part, flat in zip(batched, differentiate(loss, pred, target), strict=True):
        close(part.flatten(0, 1), flat)


def test_integer_targets(route):
    close(
        route.loss(route.tensor([0, 0, 65536, 32768]), route.tensor([0, 0, 65536, 65536], torch.int32), kind="iou"), 0.5
    )


def test_the_upstream_gradient_is_read_by_row(route):
    pred, target = route.tensor([A_PRED] * 3, grad=True), route.tensor([A_TARGET] * 3)
    loss, upstream = route.loss(pred, target, kind="ciou", reduction="none"), torch.tensor([0.0, 2, -3])
    close(torch.autograd.grad(loss, pred, upstream.to(loss), retain_graph=True)[0], upstream[:, None] * G)
    close(torch.autograd.grad(loss.sum(), pred)[0], G.expand(3, 4))


def test_a_half_gradient_is_rounded_after_loss_scaling(route):
    rows = 2**12 if route.is_emulated else 2**20  # the emulator would take minutes
    pred, target = (route.tensor([box], torch.float16).repeat(rows, 1) * 64 for box in (A_PRED, A_TARGET))
    loss = route.loss(pred.requires_grad_(), target, kind="ciou", avg_factor=None if rows == 2**20 else 2**20)
    (loss * 65536).backward()
    assert torch.equal(pred.grad.cpu(), (G / 64 / 16).half().expand(rows, 4))


@pytest.mark.parametrize("factor", [1, 3])
def test_backward_twice_gives_the_same_gradient(route, factor):
    pred = route.tensor([A_PRED], grad=True)
    loss = factor * route.loss(pred, route.tensor([A_TARGET]), kind="ciou")
    for _ in range(3):
        (grad,) = torch.autograd.grad(loss, pred, retain_graph=True)
        close(grad[0], factor * G)
        grad.zero_()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_prediction_feeds_two_losses(route, reentrant):
    pred, target = route.tensor([A_PRED], grad=True), route.tensor([A_TARGET])

    def both(boxes):
        return route.loss(boxes, target, kind="ciou") + 2 * route.loss(boxes, target, kind="ciou", weight=target[:, 0])

    (both(pred) if reentrant is None else checkpoint(both, pred, use_reentrant=reentrant)).backward()
    assert pred.tolist() == [A_PRED] and target.tolist() == [A_TARGET]
    close(pred.grad[0], 3 * G)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_wanted(route, mode):
    pred, target = (route.tensor(boxes) for boxes in pairs(1000))
    expected = route.loss(pred.requires_grad_(), target)
    with mode():
        close(route.loss(pred, target), expected)
        close(box_loss_and_grad(pred, target, box_format="xyxy", backend=route.backend)[0], expected)
        if route.backend != "reference":
            assert memory(lambda: route.loss(pred, target), pred.device).allocated < 2000


@only_routes("native", *GPU)
def test_rows_beyond_32_bit_offsets(route):
    """The memory between the three rows is never touched."""
    stride = 2**30 + 8
    pred = torch.empty(2 * stride + 4, dtype=torch.float16, device=route.device).as_strided((3, 4), (stride, 1))
    pred.copy_(route.tensor([B_PRED, B_PRED, A_PRED]))
    found = differentiate(partial(route.loss, kind="ciou", reduction="none"), pred, route.tensor([A_TARGET] * 3))
    close(found[0][2], A_CIOU)
    close(found[1][2], G, 1e-4)


@pytest.mark.slow
@only_routes("native", *GPU)
def test_more_than_two_to_the_31_elements(route):
    if route.is_emulated:
        pytest.skip("needs a real GPU")
    rows = 2**29 + 3
    mask = torch.zeros(rows, dtype=torch.bool, device=route.device)
    mask[-1] = True
    pred, target = route.tensor(A_PRED, torch.float16).expand(rows, 4), route.tensor(A_TARGET).expand(rows, 4)
    loss, grad = box_loss_and_grad(pred, target, box_format="xyxy", kind="ciou", mask=mask, backend=route.backend)
    close(loss, A_CIOU)
    close(grad[-2:], torch.stack((0 * G, G)), 1e-4)
