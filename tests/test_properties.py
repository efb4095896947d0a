from functools import partial

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bench.boxes import as_format
from smoothciou_kernels.core.options import BOX_FORMATS

from .helpers import FORMULAS, VALUE_TOLERANCE, assert_matches, assert_within, differentiate, shortest_side

quick = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
seeds, formulas = st.integers(0, 2**31), st.sampled_from(FORMULAS)


def exact_pairs(seed):
    """cxcywh on a grid, so that shifting, scaling by a power of two and converting round nothing."""
    return torch.randint(1, 200, (2, 100, 4), generator=torch.Generator().manual_seed(seed)) / 4


@quick
@given(seeds, formulas, st.integers(-20, 20), st.integers(-(10**6), 10**6))
def test_scale_and_shift_change_nothing(route, seed, formula, exponent, shift):
    pred, target = (route.tensor(as_format(boxes, "xyxy")) for boxes in exact_pairs(seed))
    loss, scale = partial(route.loss, reduction="none", **formula), 2.0**exponent
    value, *grads = differentiate(loss, (pred + shift) * scale, (target + shift) * scale)
    assert_matches((value, *(g * scale for g in grads)), differentiate(loss, pred, target), shortest_side(pred, target))


@quick
@given(seeds, formulas)
def test_formats_agree(route, seed, formula):
    boxes = route.tensor(exact_pairs(seed))
    first, *others = (route.loss(*as_format(boxes, name), name, reduction="none", **formula) for name in BOX_FORMATS)
    for other in others:
        assert_within(other, first, VALUE_TOLERANCE)


@quick
@given(seeds, formulas, st.sampled_from(BOX_FORMATS))
def test_finite_inputs_give_finite_results(route, seed, formula, box_format):
    sizes = torch.tensor([0, 1e-38, 1e-20, 1e-12, 1e-8, 1e-4, 1, 3, 1e4, 1e9])
    choice = torch.randint(2 * len(sizes), (2, 500, 4), generator=torch.Generator().manual_seed(seed))
    pred, target = route.tensor(torch.cat((sizes, -sizes))[choice])
    found = differentiate(partial(route.loss, box_format=box_format, reduction="none", **formula), pred, target)
    assert all(part.isfinite().all() for part in found)
    assert found[0].min() >= -VALUE_TOLERANCE
