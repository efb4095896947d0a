"""A dense head of the user's own: its own assignment, and errors that name the argument."""

import math

import pytest
import torch

from bench import scenes
from bench.counting import count
from smoothciou_kernels.detection import (
    Assigner,
    Assignment,
    Flow,
    Keypoints,
    Labels,
    Masks,
    Terms,
    assign,
    detection_loss,
    keypoint_losses,
    mask_loss,
)

from ..routes import only_routes
from .helpers import SQUARE, assert_same_results, with_gradients
from .test_keypoints import normal_density
from .test_masks import two_forms

LABELS = scenes.random_labels(2, 4, 3)


def head_on(device="cpu", **options):
    return scenes.untrained_head(2, 3, SQUARE, device=device, **options)


def task_losses(head, assignment, backend="auto"):
    (segment, truth), (pose, points) = (
        scenes.with_masks(head, LABELS),
        scenes.with_keypoints(head, LABELS, 3, spreads=True),
    )
    keypoints = Keypoints(pose["kpts"], points["keypoints"], torch.ones(3))
    flow = Flow(pose["kpts_sigma"], torch.ones(3), normal_density)
    return (
        mask_loss(head, LABELS, assignment, Masks(*segment.values(), truth["masks"]), backend=backend),
        *keypoint_losses(head, LABELS, assignment, keypoints, flow, backend=backend),
    )


@two_forms
@pytest.mark.parametrize(
    "dtypes", [(torch.int64, torch.float64), (torch.int8, torch.half), (torch.float32, torch.bool)]
)
def test_an_assignment_may_have_any_dtype_and_any_weight_on_the_background(route, dtypes):
    head = head_on(route.device)
    label, weight = assign(head, LABELS)
    weight = weight.to(dtypes[1])
    plain = Assignment(label, weight.float())
    own = Assignment(label.to(dtypes[0]).T.contiguous().T, weight.masked_fill(label < 0, 1))
    found, expected = (
        (*with_gradients(detection_loss(head, LABELS, a), head), *task_losses(head, a)) for a in (own, plain)
    )
    assert_same_results(found, expected)


@two_forms
def test_the_assigners_result_gives_the_assigners_losses(route):
    head = head_on(route.device)
    own = Assignment(*assign(head, LABELS))
    assert_same_results(*(with_gradients(detection_loss(head, LABELS, given), head) for given in (own, Assigner())))


@two_forms
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, 8, "one of the 8 rows"),
        (0, -2, "must be -1"),
        (0, 2**32, "8 rows"),
        (0, 4.5, "8 rows"),
        (0, 0, "another image"),
    ]
    + [(1, weight, "from 0 to 1") for weight in (-0.1, 2, math.nan)],
)
def test_a_wrong_assignment_is_named_with_its_anchor(route, part, value, message):
    head = head_on(route.device)
    parts = torch.full((2, 189), -1, dtype=torch.float64), torch.zeros(2, 189)
    parts[0][1, 5], parts[part][1, 5] = 4, value
    wrong = Assignment(*(values.to(route.device) for values in parts))
    for call in (lambda: detection_loss(head, LABELS, wrong), lambda: task_losses(head, wrong)):
        with pytest.raises(ValueError, match=f"anchor 5 of image 1: .*{message}"):
            call()


def test_an_assigned_object_needs_a_class_and_a_weight_needs_no_gradient():
    assignment = assign(head_on(), LABELS)
    with pytest.raises(ValueError, match="class out of range"):
        detection_loss(head_on(), LABELS._replace(category=LABELS.category + 3), assignment)
    with pytest.raises(ValueError, match=r"no gradient for assignment\.weight"):
        detection_loss(head_on(), LABELS, assignment._replace(weight=assignment.weight.clone().requires_grad_()))


@only_routes("triton-gpu")
def test_in_a_cuda_graph_a_wrong_assignment_gives_nan(route):
    head, labels, graph = head_on("cuda"), Labels(*(part.cuda() for part in LABELS)), torch.cuda.CUDAGraph()
    own = Assignment(*assign(head, labels))
    expected = detection_loss(head, labels, own)
    with torch.cuda.graph(graph):
        found = detection_loss(head, labels, own)
    graph.replay()
    assert torch.equal(found, expected)
    own.label[0, 0] = 10**6
    graph.replay()
    assert found.isnan().all()


@two_forms
def test_a_flow_gets_its_bound_from_the_assigner(route):
    head, large = head_on(route.device), LABELS._replace(box=torch.tensor([[0.5, 0.5, 0.9, 0.9]]).repeat(8, 1))
    few = Labels(*(part[[0, 4]] for part in large))
    assignment, (outputs, truth) = assign(head, few, Assigner(13)), scenes.with_keypoints(head, few, 3, spreads=True)
    keypoints = Keypoints(outputs["kpts"], truth["keypoints"], torch.ones(3, device=route.device))
    flow = Flow(outputs["kpts_sigma"], keypoints.sigmas, normal_density)
    found = keypoint_losses(head, few, assignment, keypoints, flow)
    expected = keypoint_losses(head, few, Assignment(*assignment), keypoints, flow._replace(positives_per_object=20))
    assert (assignment.label >= 0).sum() == 26 and found[2] > 0
    assert_same_results(found, expected)
    if route.is_emulated:
        on_gpu = Labels(*(part.cuda() for part in few))
        assert count(lambda: keypoint_losses(head, on_gpu, assignment, keypoints, flow)).syncs == 0


@two_forms
@pytest.mark.parametrize("box", [[64, 64, 40, 30], [0, 0, 40, 30], [3, 3, 4, 4]], ids=str)
def test_a_label_in_pixels_is_refused_or_on_a_gpu_gives_nan(route, box):
    labels = Labels(torch.tensor([0]), torch.tensor([1]), torch.tensor([box]))
    with pytest.raises(ValueError, match="fractions of the image, not in pixels"):
        detection_loss(head_on(route.device), labels)
    assert detection_loss(head_on(route.device), labels._replace(image=torch.tensor([-1]))).isfinite().all()
    if route.device == "cuda":
        for backend in ("triton", "reference"):
            assert detection_loss(head_on("cuda"), Labels(*(p.cuda() for p in labels)), backend=backend).isnan().all()


def test_a_head_with_angles_defaults_to_probiou():
    head, labels = head_on(), scenes.turned(LABELS)
    head = head._replace(angles=scenes.random_angles(head))
    rule = {"contrast": torch.ones(2), "contrast_below": 0.5}
    default, probiou, ciou = (
        detection_loss(head, labels, Assigner(kind=kind), Terms(otherwise=kind, **rule))
        for kind in (None, "probiou", "ciou")
    )
    assert torch.equal(default, probiou) and not torch.equal(default[1], ciou[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda h: detection_loss(h._replace(box_logits=[h.box_logits]), LABELS),
            "box_logits must be of type Tensor.*torch.cat",
        ),
        (
            lambda h: detection_loss(h._replace(image_size=128), LABELS),
            r"image_size must be \(height, width\).* not 128",
        ),
        (lambda h: detection_loss(h._replace(strides=8), LABELS), "strides a tuple"),
        (lambda h: detection_loss(LABELS, h), "head must be of type Head, not Labels"),
        (lambda h: detection_loss(h, [{"boxes": LABELS.box}]), "labels must be of type Labels, not list"),
        (lambda h: detection_loss(h, LABELS._replace(category=[1] * 8)), "labels.category must be of type Tensor"),
        (lambda h: detection_loss(h, LABELS, Terms()), "assigner must be of type Assigner, not Terms"),
        (lambda h: detection_loss(h, LABELS, Assigner(), "ciou"), "terms must be of type Terms, not str"),
        (lambda h: detection_loss(h, LABELS, terms=Terms(gains=7.5)), "gains must hold 3"),
        (lambda h: detection_loss(h, LABELS, Assigner(overlap="ciou")), "overlap must be Masks"),
        (lambda h: mask_loss(h, LABELS, Masks(*h[:3]), assign(h, LABELS)), "masks must be of type Masks"),
        (lambda h: detection_loss(h, LABELS, Assignment(*(p > 0 for p in assign(h, LABELS)))), "not booleans"),
    ],
)
def test_an_error_names_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(head_on())
