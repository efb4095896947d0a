"""A user's own function as a kind."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from smoothciou_kernels import box_loss, kinds
from smoothciou_kernels.codegen import tracer
from smoothciou_kernels.core.backends.interface import UnusableError

from ..helpers import assert_matches, differentiate, oracle, pairs, shortest_side
from ..routes import only_routes

loss = partial(box_loss, box_format="xyxy", reduction="none")
gpu_pairs = partial(pairs, device="cuda")
GAIN = {"value": 0.5}


def my_iou(pair, gain=0.5):
    return kinds.diou(pair) + gain * torch.log(pair.w / pair.target_w) ** 2


def assert_right(function, device="cuda", **options):
    pred, target = pairs(50)
    found = differentiate(partial(function, **options), pred.to(device), target.to(device))
    assert_close(found, oracle(pred, target, reduction="none", **options), rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.fixture(autouse=True)
def _no_warning_unless_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@only_routes("reference", "triton-gpu")
def test_it_gives_what_its_formula_says(route):
    pred, target = pairs(200)

    def written_out(p, t):
        ratio = (p[:, 2] - p[:, 0]) / (t[:, 2] - t[:, 0])
        return loss(p, t, kind="diou", backend="reference") - 0.3 * ratio.log() ** 2

    own = partial(route.loss, kind=f"{__name__}:my_iou", gain=-0.3, reduction="none")
    found = differentiate(own, route.tensor(pred), route.tensor(target))
    assert_matches(found, differentiate(written_out, pred.double(), target.double()), shortest_side(pred, target))


def test_on_a_cpu_the_reference_runs_it():
    assert_right(loss, "cpu", kind=my_iou)
    with pytest.raises(UnusableError, match="my_iou needs Triton"):
        loss(*pairs(1), kind=my_iou, backend="native")


def test_it_is_one_launch_each_way_and_a_new_setting_compiles_nothing(emulator):
    assert_right(loss, kind=my_iou)
    compiled, launches = len(emulator.kernels), emulator.launches
    assert_right(loss, kind=my_iou, gain=2.0)
    assert (len(emulator.kernels), emulator.launches) == (compiled, launches + 2)


@only_routes("reference", "triton-gpu")
def test_it_need_not_be_0_on_identical_boxes_nor_finite_on_dropped_rows(route):
    pred, target = route.tensor(
        [[[0, 0, 2, 2], [0, 0, 1, 1], [0, 0, 0, 0]], [[0, 0, 2, 2], [5, 5, 6, 6], [0, 0, 0, 0]]]
    )
    own = partial(
        route.loss, kind=lambda pair: pair.w - pair.iou.log(), weight=route.tensor([1, 0, 0]), reduction="sum"
    )
    value, grad, _ = differentiate(own, pred, target)
    assert_close((value, grad), (torch.tensor(2.0), torch.tensor([[-1.0, 0, 1, 0], [0] * 4, [0] * 4])))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (lambda pair: torch.sin(pair.iou), "`sin`"),
        (lambda pair: pair.iou.erf(), "`erf`"),
        (lambda pair: pair.iou / pair.iou.mean(), "`mean`"),
        (lambda pair, gain=2.0: pair.iou * math.log(gain), "a Python number made from"),
        (lambda pair, gain=2.0: pair.iou if gain > 1 else pair.dx, "`if` on"),
        (lambda pair: torch.stack((pair.iou, pair.iou**2), -1)[..., 1], "`stack`"),
        (lambda pair: pair.iou * torch.ones((), requires_grad=True), "a tensor that is not one of its settings"),
        (lambda pair: torch.div(pair.w, 4, rounding_mode="floor") * pair.iou / 99, "`div` with these arguments"),
    ],
)
@only_routes("triton-gpu")
def test_anything_else_is_right_with_one_warning_that_names_it(route, kind, name):
    with pytest.warns(RuntimeWarning, match=f"plain PyTorch.*uses {name}") as caught:
        assert_right(loss, kind=kind)
        assert_right(loss, kind=kind)
    assert len(caught) == 1
    with pytest.raises(UnusableError, match=name):
        loss(*gpu_pairs(1), kind=kind, backend="triton")


@pytest.mark.gpu
def test_a_parameter_in_its_closure_is_learned():
    gain = torch.nn.Parameter(torch.tensor(2.0, device="cuda"))
    with pytest.warns(RuntimeWarning, match="a tensor that is not one of its settings"):
        loss(*gpu_pairs(5), kind=lambda pair: gain * kinds.iou(pair)).sum().backward()
    assert_close(gain.grad, loss(*gpu_pairs(5), kind="iou").sum())


@pytest.mark.gpu
def test_a_kernel_that_differs_from_autograd_is_not_used():
    def two_faced(pair):
        return pair.iou if isinstance(pair.iou, torch.Tensor) else pair.iou.detach()

    with pytest.warns(RuntimeWarning, match="two_faced in Triton.*failed its check.*a gradient is"):
        assert_right(loss, kind=two_faced)


@pytest.mark.gpu
def test_a_changed_function_never_runs_a_stale_kernel(monkeypatch):
    scale = 1.0

    def changing(pair):
        return scale * pair.iou + GAIN["value"]

    assert_right(loss, kind=changing)
    scale = 3.0
    assert_right(loss, kind=changing)
    monkeypatch.setitem(GAIN, "value", 2.0)
    assert_right(loss, kind=changing)
    changing.__code__ = (lambda pair: scale * pair.iou**2).__code__  # as an editor's reload does
    assert_right(loss, kind=changing)


@pytest.mark.gpu
def test_one_that_changes_at_every_step_stops_being_compiled(monkeypatch):
    monkeypatch.setattr("smoothciou_kernels.core.backends.triton.MOST_VERSIONS", 1)
    with pytest.warns(RuntimeWarning, match="make what changes one of its settings"):
        for step in (5.0, 6.0, 7.0):
            assert_right(loss, kind=lambda pair: step * pair.iou + 0.5)  # noqa: B023


@pytest.mark.gpu
def test_where_the_abort_on_blackwell_cannot_be_prevented_nothing_is_compiled(monkeypatch):
    monkeypatch.setattr("smoothciou_kernels.core.compat._llvm_with_slp_switch", lambda: None)
    monkeypatch.setattr("smoothciou_kernels.core.compat._triton_targets_blackwell", lambda: True)
    monkeypatch.setattr("triton.__version__", "3.8.0")
    with pytest.warns(RuntimeWarning, match="could abort"):
        assert_right(loss, kind=lambda pair: pair.iou**5)


@only_routes("triton-gpu")
def test_a_second_derivative(route):
    pred, target = (route.tensor(boxes[[0, 3]], torch.float64, grad=True) for boxes in pairs(5))
    assert torch.autograd.gradgradcheck(
        partial(route.loss, kind=my_iou, reduction="none"), (pred, target), fast_mode=True
    )


@pytest.mark.gpu
def test_a_change_in_place_shows_through_every_name_for_it():
    def accumulating(pair, gain=0.0):
        total, twin = pair.iou * 2.0, pair.iou * 2.0
        alias = total
        alias += gain * pair.dx / pair.hull_w
        return total + twin

    for gain in (0.0, 1.0):
        assert_right(loss, kind=accumulating, gain=gain)


@pytest.mark.parametrize("gain", [0.0, math.nan])
@pytest.mark.gpu
def test_a_setting_that_hides_a_term_at_first_does_not_hide_it_from_the_check(untried, gain):
    def two_faced(pair, gain):
        return pair.iou + (gain if isinstance(gain, torch.Tensor) else 2 * gain) * pair.w

    with pytest.warns(RuntimeWarning, match="failed its check"):
        loss(*gpu_pairs(5), kind=two_faced, gain=torch.tensor(gain, device="cuda"))


@pytest.mark.gpu
def test_its_first_call_may_come_under_checkpointing():
    tracer._share_at_bound.cache_clear()
    own = partial(loss, kind=lambda pair: 1 - pair.iou.clamp(min=1e-6))
    found = differentiate(partial(checkpoint, own, use_reentrant=False), *gpu_pairs(5))
    assert_close(found, differentiate(own, *gpu_pairs(5)))


def test_a_default_device_does_not_unfuse_it(emulator):
    boxes = gpu_pairs(5)
    loss(*boxes, kind=my_iou)
    with torch.device("meta"):
        before = emulator.launches
        found = loss(*boxes, kind=my_iou)
    assert emulator.launches == before + 1 and torch.equal(found, loss(*boxes, kind=my_iou))
