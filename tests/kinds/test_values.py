import csv
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from bench import eager
from smoothciou_kernels import SmoothCIoULoss, box_loss_and_grad
from smoothciou_kernels.core.options import REDUCTIONS, UPRIGHT_FORMATS

from ..core.ways import every_way_and_formula, planned
from ..helpers import (
    FORMULAS,
    VALUE_TOLERANCE,
    assert_matches,
    assert_within,
    differentiate,
    every_formula,
    oracle,
    pairs,
    shortest_side,
)
from ..routes import BACKENDS, GPU, INSTRUCTION_SETS, only_routes

HALF, BF16, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


@every_formula
@pytest.mark.parametrize("box_format", UPRIGHT_FORMATS)
def test_values_and_gradients_match_float64(route, formula, box_format):
    pred, target = pairs(501, box_format)
    upstream, options = 2 * torch.rand(501) - 1, {"box_format": box_format, "reduction": "none", **formula}
    found = differentiate(partial(route.loss, **options), route.tensor(pred), route.tensor(target), upstream)
    assert_matches(found, oracle(pred, target, upstream, **options), shortest_side(pred, target, box_format))


@every_formula
@only_routes("native", *GPU)
def test_float64_is_computed_in_float64(route, formula):
    pred, target = (route.tensor(boxes, DOUBLE) / 3 for boxes in pairs(200))
    found = differentiate(partial(route.loss, reduction="none", **formula), pred, target)
    assert_matches(found, oracle(pred, target, reduction="none", **formula), shortest_side(pred, target), 1e-13, 1e-12)


@pytest.mark.parametrize(
    ("pred_dtype", "target_dtype"),
    [(HALF, HALF), (BF16, BF16), (HALF, SINGLE), (SINGLE, BF16), (BF16, HALF), (DOUBLE, HALF), (BF16, DOUBLE)],
)
def test_mixed_dtypes(route, pred_dtype, target_dtype):
    pred, target = pairs(300, "cxcywh")
    pred, target = route.tensor(pred, pred_dtype), route.tensor(target, target_dtype)
    upstream, options = torch.rand(300), {"box_format": "cxcywh", "reduction": "none"}
    found = differentiate(partial(route.loss, **options), pred, target, upstream)
    loss_dtype = DOUBLE if DOUBLE in (pred_dtype, target_dtype) else SINGLE
    assert [part.dtype for part in found] == [loss_dtype, pred_dtype, target_dtype]
    assert_matches(found, oracle(pred, target, upstream, **options), shortest_side(pred, target, "cxcywh"))


@pytest.mark.parametrize("rows", [1, 17, 2000, 8193])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_reductions_with_the_gradient_of_pred_alone(route, rows, reduction):
    pred, target = pairs(rows)
    leaf = route.tensor(pred, grad=True)
    loss = route.loss(leaf, route.tensor(target), reduction=reduction)
    (loss * 0.7).backward()
    summed = rows if reduction == "sum" else 1
    value, grad, _ = oracle(pred, target, torch.tensor(0.7), reduction=reduction)
    assert_matches(
        (loss, leaf.grad), (value, grad), shortest_side(pred, target) * rows / summed, VALUE_TOLERANCE * summed
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_loss_and_grad_is_outside_autograd(route, reduction):
    pred, target = pairs(150)
    options = {"box_format": "xyxy", "reduction": reduction, "backend": route.backend}
    found = box_loss_and_grad(route.tensor(pred, grad=True), route.tensor(target), **options)
    assert not any(part.requires_grad for part in found)
    expected = oracle(pred, target, reduction=reduction)[:2]
    assert_matches(found, expected, shortest_side(pred, target), VALUE_TOLERANCE * (150 if reduction == "sum" else 1))


@pytest.mark.parametrize(("dtype", "tolerances"), [(SINGLE, ()), (DOUBLE, (1e-6, 1e-6))])
def test_the_original_eager_loss_gives_the_same_numbers(route, dtype, tolerances):
    golden = torch.from_numpy(np.loadtxt(Path(__file__).parents[1] / "data" / "golden.csv", delimiter=",", skiprows=1))
    pred, target, value, grad = golden.split([4, 4, 1, 4], 1)
    module = SmoothCIoULoss(reduction="none", backend=route.backend)
    found = differentiate(module, route.tensor(pred, dtype), route.tensor(target, dtype))
    assert_matches(found[:2], (value[:, 0], grad), shortest_side(pred, target, "cxcywh"), *tolerances)


def golden_kinds():
    """The authors' own results, by kind and settings."""
    groups = {}
    with (Path(__file__).parents[1] / "data" / "golden-kinds.csv").open(newline="") as file:
        for kind, setting, *numbers in list(csv.reader(file))[1:]:
            groups.setdefault((kind, setting), []).append(list(map(float, numbers)))
    return [pytest.param(*key, rows, id=" ".join(key)) for key, rows in groups.items()]


@pytest.mark.parametrize(("kind", "setting", "rows"), golden_kinds())
@pytest.mark.parametrize(("dtype", "tolerances"), [(SINGLE, ()), (DOUBLE, (1e-8, 1e-8))])
def test_the_authors_code_gives_the_same_numbers(route, kind, setting, rows, dtype, tolerances):
    pred, target, value, grad = torch.tensor(rows, dtype=DOUBLE).split([4, 4, 1, 4], 1)
    name, _, number = setting.partition("=")
    loss = partial(route.loss, kind=kind, reduction="none", **({name: float(number)} if name else {}))
    found = differentiate(loss, route.tensor(pred, dtype), route.tensor(target, dtype))
    assert_matches(found[:2], (value[:, 0], grad), shortest_side(pred, target), *tolerances)


@every_formula
def test_the_reference_is_the_plain_formula(formula, monkeypatch):
    """bench/eager.py shares no code with the package. The noise moves the pairs off any tie."""
    monkeypatch.setattr(eager, "EPS", 0.0)
    pred, target = (boxes.double() + 1e-4 * torch.rand(500, 4) for boxes in pairs(500))
    found = differentiate(
        lambda p, t: eager.row_losses(p.unbind(1), t.unbind(1), box_format="xyxy", **formula), pred, target
    )
    assert_matches(found, oracle(pred, target, reduction="none", **formula), shortest_side(pred, target), 1e-9, 1e-8)


@pytest.mark.parametrize("name", [name for name in FORMULAS if not name.endswith("ciou") and "wiou" not in name])
@only_routes(*BACKENDS)
def test_gradcheck(route, name):
    """CIoU and Wise-IoU hold a factor constant, so it does not apply to them."""
    formula = FORMULAS[name]
    pred, target = (route.tensor(boxes[[0, 3, 4]], DOUBLE, grad=True) for boxes in pairs(5))
    loss = partial(route.loss, reduction="none", **formula)
    assert torch.autograd.gradcheck(loss, (pred, target), fast_mode=route.is_emulated)


@every_formula
@pytest.mark.parametrize("box_format", UPRIGHT_FORMATS)
def test_ties_and_degenerate_boxes_match_the_reference(route, formula, box_format):
    """On a small grid nearly every pair has a tie, a touching edge, or a collapsed or inverted side."""
    pred, target = torch.randint(-1, 4, (2, 500, 4)).float()
    options = {"box_format": box_format, "reduction": "none", **formula}
    is_affordable = "triton" not in route.name or box_format == "xyxy" or formula["kind"] == "smooth_ciou"  # a compile
    if is_affordable and route.name != "reference":  # which in float64 is the oracle itself
        found = differentiate(partial(route.loss, **options), route.tensor(pred, DOUBLE), route.tensor(target, DOUBLE))
        for part, expected in zip(found, oracle(pred, target, **options), strict=True):
            torch.testing.assert_close(part, expected, rtol=1e-9, atol=1e-9)
    # In float32, for the pairs whose target has a size: a widened side is then a ten-thousandth of it.
    sides = target[:, 2:] - target[:, :2] if box_format == "xyxy" else target[:, 2:]
    pred, target = pred[sides.amin(1) > 0], target[sides.amin(1) > 0]
    found = differentiate(partial(route.loss, **options), route.tensor(pred), route.tensor(target))
    assert_matches(found, oracle(pred, target, **options), shortest_side(pred, target, box_format).clamp(min=1e-4))


@every_way_and_formula
def test_each_way_matches_float64_on_ordinary_and_degenerate_rows(route, way, formula):
    grid_pred, grid_target = torch.randint(-1, 4, (70, 4)).float(), torch.tensor([0.0, 1, 2, 3]).expand(70, 4)
    pred, target = (torch.cat(parts) for parts in zip(pairs(70), (grid_pred, grid_target), strict=True))
    found = planned(way, route, route.tensor(pred), route.tensor(target), **formula)
    assert_matches(
        found, oracle(pred, target, reduction="none", **formula), shortest_side(pred, target).clamp(min=1e-4)
    )


def test_a_result_repeats_bit_for_bit(route):
    pred, target = (route.tensor(boxes) for boxes in pairs(9000))
    first, second = (box_loss_and_grad(pred, target, box_format="xyxy", backend=route.backend) for _ in range(2))
    assert all(map(torch.equal, first, second))


@only_routes(*INSTRUCTION_SETS)
def test_threads_do_not_change_the_bits(route):
    pred, target = pairs(150_001)
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(box_loss_and_grad(pred, target, box_format="xyxy", backend="native"))
    assert all(map(torch.equal, *results))
    assert_within(results[0][0], route.loss(pred.double(), target), VALUE_TOLERANCE)


@pytest.mark.parametrize("dtype", [HALF, BF16])
@only_routes(*INSTRUCTION_SETS, "native-gpu")
def test_every_half_value_is_read_and_every_gradient_rounded_as_torch_does(route, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(route.device)
    pred, target = (route.tensor(box).expand(len(values), 4) for box in ([0, 0, 4, 2], [1, 1, 3, 5]))
    read, widened = (route.loss(pred, target, weight=w, reduction="none") for w in (values, values.float()))
    torch.testing.assert_close(read, widened, rtol=0, atol=0, equal_nan=True)
    loss = partial(route.loss, reduction="none", weight=values)
    upstream = 40 * torch.rand(len(values))
    narrow, wide = (differentiate(loss, boxes, target, upstream)[1] for boxes in (pred.to(dtype), pred))
    torch.testing.assert_close(narrow, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_optimiser_pulls_predictions_onto_their_targets(route):
    target = pairs(30, "cxcywh")[1].to(route.device)
    size = target[:, 2:].repeat(1, 2)
    offset = route.tensor(0.2 * torch.randn(30, 4), grad=True)
    optimiser = torch.optim.Adam([offset], lr=0.05, betas=(0.5, 0.9))
    for _ in range(40):
        optimiser.zero_grad()
        route.loss(target + offset * size, target, "cxcywh").backward()
        optimiser.step()
        optimiser.param_groups[0]["lr"] *= 0.92
    assert offset.abs().mean() < 0.005
