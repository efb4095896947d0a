"""The box term of the criterion: every kind, users' own, the running mean and the choice by contrast."""

import math

import pytest
import torch

from bench import scenes
from smoothciou_kernels import box_loss, kinds
from smoothciou_kernels.detection import Labels, Terms, assign, detection_loss, image_contrast

from ..routes import only_routes
from .helpers import assert_close_to_largest, both_forms, in_pixels, triton_form

SIZE, STRIDES = (64, 96), (8, 16, 32)
LABELS = in_pixels(SIZE, (0, 0, 5, 3, 40, 31), (0, 1, 38, 9, 77, 45), (1, 1, 11, 7, 70, 44), (1, 0, 2, 20, 19, 41))
BY_CONTRAST = {"contrast": torch.tensor([0.1, 0.15]), "contrast_below": 0.15}
NAMES = list(kinds.KINDS)
PAIRS = list(zip(NAMES[::2], (NAMES + NAMES)[1::2], strict=False))  # two at a time halves the compiling


def head_on(route):
    return scenes.untrained_head(2, 2, SIZE, STRIDES, device=route.device)


def positives(head):
    """Each one's image, box, target and weight, in pixels and float64, worked out apart from the criterion."""
    label, weight = assign(head, LABELS, backend="reference")
    image, anchor = (label >= 0).nonzero(as_tuple=True)
    cells = [(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(SIZE[0] // s) for x in range(SIZE[1] // s)]
    point, stride = torch.tensor(cells, dtype=torch.float64, device=label.device)[anchor].split(2, 1)
    bins = head.box_logits[image, :, anchor].double().unflatten(1, (4, 16)).softmax(2)
    before, after = (bins @ torch.arange(16).to(bins)).chunk(2, 1)
    centre, size = (LABELS.box.double() * torch.tensor(SIZE[::-1] * 2)).to(point)[label[image, anchor]].chunk(2, 1)
    target = torch.cat((centre - size / 2, centre + size / 2), 1)
    return image, torch.cat((point - before, point + after), 1) * stride, target, weight[image, anchor].double()


def rows_of(kind, pred, target, **settings):
    return box_loss(pred, target, box_format="xyxy", kind=kind, reduction="none", backend="reference", **settings)


def assert_box_term_is(route, head, terms, *kind_and_settings_by_image):
    found = detection_loss(head, LABELS, terms=terms, backend=route.backend)[0]
    image, pred, target, weight = positives(head)
    rows = [rows_of(kind, pred, target, **settings()) for kind, settings in kind_and_settings_by_image]
    expected = (torch.where(image == 0, rows[0], rows[-1]) * weight).sum() / weight.sum().clamp(min=1)
    assert_close_to_largest(found, expected)
    assert_close_to_largest(*(torch.autograd.grad(3 * value, head.box_logits)[0] for value in (found, expected)))


def unusual_settings(kind):
    defaults = kinds.resolve(kind).defaults
    return {name: 0.8 * value + 0.1 for name, value in defaults.items() if isinstance(value, float)} | (
        {"running_mean": 0.6} if "running_mean" in defaults else {}
    )


def in_full(kind):
    filled = {"image_diagonal": math.hypot(*SIZE)} if "image_diagonal" in kinds.resolve(kind).defaults else {}
    return kind, lambda: unusual_settings(kind) | filled


@pytest.mark.parametrize(("kind", "otherwise"), PAIRS)
@both_forms
def test_each_image_gets_its_kind_in_pixels_under_one_divisor(route, kind, otherwise):
    other = {"otherwise": otherwise, "otherwise_settings": unusual_settings(otherwise)}
    terms = Terms(kind, **unusual_settings(kind), **other, **BY_CONTRAST)
    assert_box_term_is(route, head_on(route), terms, in_full(kind), in_full(otherwise))


@only_routes("reference", "triton-gpu")
def test_a_users_kind_is_never_stale(route):
    def own(pair, image_diagonal, gain=0.5):
        return kinds.diou(pair) + gain * (pair.w - pair.target_w).abs() ** power / image_diagonal

    for power in (1.5, 2):  # noqa: B007
        settings = {"gain": 0.3, "image_diagonal": math.hypot(*SIZE)}
        assert_box_term_is(route, head_on(route), Terms(own, gain=0.3), (own, settings.copy))


@triton_form
def test_a_kind_that_no_kernel_can_run_still_gives_its_result(route):
    def own(pair):
        return kinds.iou(pair) + torch.erf(pair.dx / pair.hull_w) ** 2

    with pytest.raises(RuntimeError, match="erf"):
        detection_loss(head_on(route), LABELS, terms=Terms(own), backend="triton")
    with pytest.warns(RuntimeWarning, match="erf") as caught:
        for _ in range(2):
            assert_box_term_is(route._replace(backend="auto"), head_on(route), Terms(own), (own, dict))
    assert len(caught) == 1


@pytest.mark.parametrize("only_second_image", [False, True])
@both_forms
def test_the_running_mean_moves_first_and_by_the_rows_of_its_kind(route, only_second_image):
    head, mean = head_on(route), route.tensor(0.5)
    image, pred, target, _ = positives(head)
    k = rows_of(kinds.iou, pred, target)[image >= only_second_image].mean().item()
    moved = ("wiou_v3", lambda: {"running_mean": 0.99 * 0.5 + 0.01 * k})
    if only_second_image:
        other = {"otherwise": "wiou_v3", "otherwise_settings": {"running_mean": mean}}
        assert_box_term_is(route, head, Terms("iou", update_mean=True, **other, **BY_CONTRAST), in_full("iou"), moved)
    else:
        assert_box_term_is(route, head, Terms("wiou_v3", running_mean=mean, update_mean=True), moved)
    assert mean.item() == pytest.approx(0.99 * 0.5 + 0.01 * k, rel=1e-6)


@both_forms
def test_an_empty_or_overflowed_batch_leaves_the_running_mean_alone(route):
    head, mean = head_on(route), route.tensor(0.5)
    terms = Terms("wiou_v3", running_mean=mean, update_mean=True)
    assert detection_loss(head, Labels(*(part[:0] for part in LABELS)), terms=terms, backend=route.backend)[0] == 0
    head.box_logits.data[0, 0, 13] = math.inf
    assert detection_loss(head, LABELS, terms=terms, backend=route.backend)[0].isnan()
    assert mean == 0.5


@both_forms
def test_a_later_batch_does_not_change_an_earlier_ones_gradient(route):
    head = head_on(route)

    def gradient(later_batches):
        terms = Terms("wiou_v3", running_mean=route.tensor(0.1), update_mean=True)
        first, *_ = (detection_loss(head, LABELS, terms=terms, backend=route.backend) for _ in range(1 + later_batches))
        return torch.autograd.grad(first[0], head.box_logits)[0]

    assert torch.equal(gradient(0), gradient(2))


@both_forms
def test_a_tensor_setting_out_of_range_raises_or_gives_nan(route):
    head, terms = head_on(route), Terms("nwd", constant=route.tensor(-1.0))
    if route.backend == "triton" or route.device != "cpu":  # reading it would wait for the device
        losses = detection_loss(head, LABELS, terms=terms, backend=route.backend)
        assert losses[0].isnan() and torch.autograd.grad(losses[0], head.box_logits)[0].isnan().any()
    else:
        with pytest.raises(ValueError, match="constant must be finite and above 0"):
            detection_loss(head, LABELS, terms=terms, backend=route.backend)


def test_contrast_is_of_the_grey_level():
    flat_red, halves = torch.zeros(2, 3, 4, 4)
    flat_red[0], halves[:, :2] = 1, 0.5
    assert image_contrast(torch.stack((flat_red, halves)).half()).tolist() == pytest.approx([0, 0.25], abs=1e-6)
