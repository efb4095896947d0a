"""The keypoint losses on plain tensors. test_tasks.py compares them with Ultralytics'."""

import math

import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Assigner, Assignment, Flow, Keypoints, assign, keypoint_losses

from .helpers import assert_same_results, in_pixels, triton_form
from .test_masks import LABELS, POSITIVES, SIZE, assignment_of, two_forms


def normal_density(errors):
    return errors.square().sum(1) / -2


@two_forms
def test_the_losses_of_one_anchor_are_as_worked_out_by_hand(route):
    head, labels = scenes.untrained_head(1, 1, SIZE, device=route.device), in_pixels(SIZE, (0, 0, 0, 0, 32, 16))
    label = torch.full((1, 126), -1, dtype=torch.int32, device=route.device)
    label[0, 0] = 0  # with outputs of 0 its keypoints are at the image's corner
    truth = torch.tensor([[[8 / 96, 16 / 64, 2], [0.5, 0.5, 0]]])  # the first is (1, 2) cells away, the second hidden
    keypoints = Keypoints(route.tensor(torch.zeros(1, 6, 126)), truth, torch.tensor([0.25, 0.1]))
    flow = Flow(route.tensor(torch.zeros(1, 4, 126)), torch.tensor([3.0, 1.0]), normal_density)
    found = keypoint_losses(head, labels, Assignment(label, label), keypoints, flow, backend=route.backend)
    likelihood = 3 * (2 * (2 * math.log(0.5) + math.log(2)) + (2 + 4) + (2**2 + 4**2))
    assert found.tolist() == pytest.approx([1 - math.exp(-5 / (2 * 0.5**2 * 8)), math.log(2), likelihood], rel=1e-5)


def results(
    device,
    backend,
    count,
    columns,
    dtype=torch.float32,
    most=10,
    labels=LABELS,
    positives=POSITIVES,
    density=normal_density,
):
    torch.manual_seed(0)
    head = scenes.untrained_head(3, 1, SIZE, dtype=dtype, device=device)
    outputs, truth = scenes.with_keypoints(head, labels, count, columns, spreads=True)
    outputs["kpts_sigma"].data[:, 0] -= 9  # errors beyond their limit, and in half precision spreads under theirs
    keypoints = Keypoints(outputs["kpts"], truth["keypoints"], torch.linspace(0.5, 2, count))
    flow = Flow(outputs["kpts_sigma"], torch.linspace(1, 2, count), density, most)
    assignment = assignment_of(labels, positives, head)
    losses = keypoint_losses(head, labels, assignment, keypoints, flow, gains=(12, 2, 1e-3), backend=backend)
    return *losses, *torch.autograd.grad(losses, list(outputs.values()), torch.tensor([0.5, 2, 3]).to(losses))


@triton_form
@pytest.mark.parametrize(("count", "columns"), [(17, 3), (1, 2)])
def test_the_kernel_agrees_with_pytorch(route, count, columns):
    assert_same_results(results("cuda", "triton", count, columns), results("cpu", "reference", count, columns))


@triton_form
def test_the_kernel_agrees_with_pytorch_in_half_precision(route):
    found, expected = (results(*where, 3, 3, torch.float16) for where in (("cuda", "triton"), ("cpu", "reference")))
    assert_same_results(found[:3], expected[:3])
    torch.testing.assert_close(found[3:], expected[3:], check_device=False, rtol=2**-10, atol=2**-24)


def test_in_a_crowd_the_flow_gets_no_spare_rows(emulator, monkeypatch):
    rows = []

    def density(errors):
        rows.append(len(errors))
        return normal_density(errors)

    padded = results("cuda", "triton", 3, 3, density=density)
    monkeypatch.setattr("smoothciou_kernels.detection.dense.keypoints.kernels.MOST_PADDED_ROWS", 100)
    assert_same_results(results("cuda", "triton", 3, 3, density=density), padded)
    results("cpu", "reference", 3, 3, density=density)
    assert rows[0] == 7 * 10 * 3 and rows[1] == rows[2] < 100


@two_forms
def test_more_positives_than_promised_make_the_likelihood_nan(route):
    location, visibility, likelihood, *_ = results(route.device, route.backend, 3, 3, most=1)
    assert likelihood.isnan() and location > 0 < visibility


@two_forms
def test_without_objects_the_outputs_stay_in_the_graph(route):
    found = results(route.device, route.backend, 3, 3, labels=in_pixels(SIZE), positives=())
    assert not any(values.any() for values in found)


@two_forms
def test_a_keypoint_that_is_not_finite_makes_the_weights_nan(route):
    head = scenes.untrained_head(3, 1, SIZE, bins=1, device=route.device)
    outputs, truth = scenes.with_keypoints(head, LABELS, 3)
    keypoints = Keypoints(outputs["kpts"] * torch.nan, truth["keypoints"], torch.ones(3))
    assert assign(head, LABELS, Assigner(overlap=keypoints), backend=route.backend).weight.isnan().all()


@triton_form
def test_the_kernels_keep_an_object_to_the_same_levels_as_pytorch(route):
    labels, assigner = scenes.random_labels(2, 6, 1), Assigner(level_range=[2.0, 3.0])
    heads = (scenes.untrained_head(2, 1, (160, 160), bins=1, device=device) for device in ("cuda", "cpu"))
    found, expected = (assign(head, labels, assigner) for head in heads)
    assert_same_results(found, expected)
    assert not torch.equal(expected.label, assign(scenes.untrained_head(2, 1, (160, 160), bins=1), labels).label)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"sigmas": torch.ones(4)}, {}, "4 sigmas, .* 8 or 12 channels, not 9"),
        ({"truth": torch.ones(7, 9)}, {}, r"true keypoints must have shape \(7, 3, 2 or 3\)"),
        ({"sigmas": torch.ones(3, requires_grad=True)}, {}, "no gradient for sigmas"),
        ({}, {"gains": (1, 1, 1)}, "gains must hold 2"),
        ({}, {"flow": Flow(torch.ones(3, 6, 126), torch.ones(2), normal_density)}, "weights must hold 3"),
    ],
)
def test_bad_keypoints_are_named(change, options, message):
    head = scenes.untrained_head(3, 1, SIZE)
    keypoints = Keypoints(torch.zeros(3, 9, 126), torch.ones(7, 3, 3), torch.ones(3))._replace(**change)
    with pytest.raises(ValueError, match=message):
        keypoint_losses(head, LABELS, assignment_of(LABELS, POSITIVES, head), keypoints, **options)
