"""What holds for every kind, on seeded rows."""

from functools import partial

import pytest
import torch

from bench.boxes import as_format
from smoothciou_kernels import kinds
from smoothciou_kernels.core.options import UPRIGHT_FORMATS

from ..helpers import VALUE_TOLERANCE, assert_matches, assert_within, differentiate, every_formula, shortest_side

SIZES = torch.tensor([0, 1e-38, 1e-20, 1e-12, 1e-8, 1e-4, 1, 3, 1e4, 1e9])


def exact_pairs():
    """cxcywh on a grid, so that shifting, scaling by a power of two and converting round nothing."""
    return torch.randint(1, 200, (2, 100, 4)) / 4


@every_formula
def test_scale_and_shift_change_nothing(route, formula):
    """A kind with a unit has it in one setting, which is scaled too."""
    pred, target = (route.tensor(as_format(boxes, "xyxy")) for boxes in exact_pairs())
    loss, settings = partial(route.loss, reduction="none", **formula), kinds.resolve(formula["kind"]).defaults | formula
    units = [name for name in ("image_diagonal", "constant") if name in settings]
    assert bool(units) == (formula["kind"] in ("mpdiou", "nwd"))
    expected = differentiate(loss, pred, target)
    for scale, shift in ((2.0**-20, 0), (2.0**-7, -(10**6)), (1, 999_983), (2.0**20, 12_345)):
        scaled = partial(loss, **{name: settings[name] * scale for name in units})
        value, *grads = differentiate(scaled, (pred + shift) * scale, (target + shift) * scale)
        assert_matches((value, *(grad * scale for grad in grads)), expected, shortest_side(pred, target))


@every_formula
def test_formats_agree(route, formula):
    boxes = route.tensor(exact_pairs())
    first, *others = (
        route.loss(*as_format(boxes, name), name, reduction="none", **formula) for name in UPRIGHT_FORMATS
    )
    for other in others:
        assert_within(other, first, VALUE_TOLERANCE)


@every_formula
@pytest.mark.parametrize("box_format", UPRIGHT_FORMATS)
def test_finite_inputs_give_finite_results(route, formula, box_format):
    """Half of the rows are ordinary boxes of an extreme size or place, which the CPU computes in loops of their own."""
    rows = 1500 if route.is_emulated else 15_000
    wild = torch.cat((SIZES, -SIZES))[torch.randint(2 * len(SIZES), (2, rows, 4))]
    sides = SIZES[4:][torch.randint(6, (rows, 1))] * 10 ** -(3 * torch.rand(2, rows, 2))
    ordinary = as_format(torch.cat((wild[..., :2] / 2, sides / 2), 2), box_format)
    pred, target = route.tensor(torch.cat((wild, ordinary), 1))
    loss = partial(route.loss, box_format=box_format, reduction="none", **formula)
    found = differentiate(loss, pred, target)
    if route.name != "reference" and not route.is_emulated:
        found += torch.autograd.grad(loss(pred.requires_grad_(), target).sum(), pred)
    assert all(part.isfinite().all() for part in found)
    assert found[0].min() >= -VALUE_TOLERANCE
