"""Each way in which a plan can launch, as a function that gives the rows' losses and both gradients of their sum."""

import pytest
import torch
from torch.testing import assert_close

from smoothciou_kernels import box_loss_and_grad

from ..helpers import FORMULAS, differentiate
from ..routes import ROUTES, as_parameters


def _one_gradient(loss_of, pred, target, which):
    boxes = [pred.detach(), target.detach()]
    loss = loss_of(*(part.requires_grad_(at == which) for at, part in enumerate(boxes)))
    # An upstream gradient of 1 could hide that it was left out.
    return loss.detach().cpu(), torch.autograd.grad(loss, boxes[which], torch.full_like(loss, 2))[0].cpu() / 2


def both(route, pred, target, **options):
    return differentiate(lambda p, t: route.loss(p, t, reduction="none", **options), pred, target)


def each_alone(route, pred, target, **options):
    def loss_of(p, t):
        return route.loss(p, t, reduction="none", **options)

    (rows, grad), (_, target_grad) = (_one_gradient(loss_of, pred, target, which) for which in (0, 1))
    return rows, grad, target_grad


def _reduced(route, pred, target, options, total_and_grad):
    """A reduced call shows only the sum and pred's gradient. The rest comes from another call."""
    rows, _, target_grad = both(route, pred, target, **options)
    total, grad = total_and_grad
    assert_close(total.cpu().double(), rows.double().sum(), rtol=1e-5, atol=5e-6 * len(rows), equal_nan=True)
    return rows, grad.cpu(), target_grad


def summed(route, pred, target, extras=None, **options):
    """The default call: reduced, with the gradient of pred alone."""
    extras = extras or {"reduction": "sum"}
    found = _one_gradient(lambda p, t: route.loss(p, t, **extras, **options), pred, target, 0)
    return _reduced(route, pred, target, options, found)


def weighted(route, pred, target, **options):
    extras = {"weight": route.tensor([4] * len(pred)), "avg_factor": route.tensor(4)}
    return summed(route, pred, target, extras, **options)


def masked(route, pred, target, **options):
    """With junk between the rows."""
    mask = route.tensor([1, 0] * len(pred), torch.bool)
    spread = [torch.stack((boxes, boxes * torch.nan), 1).flatten(0, 1) for boxes in (pred, target)]
    total, grad = _one_gradient(lambda p, t: route.loss(p, t, mask=mask, reduction="sum", **options), *spread, 0)
    assert not grad[1::2].any()
    return _reduced(route, pred, target, options, (total, grad[::2]))


def with_grad(route, pred, target, box_format="xyxy", **options):
    options["box_format"] = box_format
    found = box_loss_and_grad(pred, target, reduction="sum", backend=route.backend, **options)
    return _reduced(route, pred, target, options, found)


def strided(route, pred, target, **options):
    return both(route, pred.T.contiguous().T, target.T.contiguous().T, **options)


WAYS = (both, each_alone, summed, weighted, masked, with_grad, strided)


def planned(way, route, pred, target, **options):
    """The first call settles its arguments, and the second finds its plan."""
    first, second = (way(route, pred, target, **options) for _ in range(2))
    assert_close(second, first, rtol=0, atol=0, equal_nan=True)
    return second


def _is_new_work(route, way, formula):
    """The CPU has loops for each formula and way. In Triton they are independent, and each pair is a compile."""
    if route == "reference":
        return way is both
    return "triton" not in route or way is both or formula == "smooth_ciou_max"


def every_way_and_formula(test):
    cases = [
        pytest.param(*route.values, way, formula, marks=route.marks, id=f"{route.values[0]}-{way.__name__}-{name}")
        for route in as_parameters(ROUTES)
        for way in WAYS
        for name, formula in FORMULAS.items()
        if _is_new_work(route.values[0], way, name)
    ]
    return pytest.mark.parametrize(("route", "way", "formula"), cases, indirect=["route"])(test)


every_way = pytest.mark.parametrize("way", WAYS)
