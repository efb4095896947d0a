"""The criterion's own promises, and its Triton kernels against its PyTorch form. Ultralytics is not needed."""

import math

import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Assigner, Head, Labels, Terms, assign, detection_loss

from ..routes import only_routes
from .helpers import (
    SCENES,
    SQUARE,
    UPSTREAM,
    assert_close_to_largest,
    assert_same_results,
    both_forms,
    in_pixels,
    triton_form,
    with_gradients,
)

LABELS = SCENES["duplicate and nested"]["labels"]


def head_on(route, **options):
    return scenes.untrained_head(**{"images": 2, "classes": 3, "image_size": SQUARE, "device": route.device} | options)


def results(head, labels, backend, assigner=None, terms=None):
    return with_gradients(detection_loss(head, labels, assigner or Assigner(), terms or Terms(), backend=backend), head)


@pytest.mark.parametrize(
    ("bins", "assigner", "terms"),
    [
        (16, Assigner(), Terms()),
        (1, Assigner(7, one_to_one=True), Terms(lambda_dist=2.0, eps_shape=0.4, diagonal="enclosing")),
        (5, Assigner(13, 1.0, 2.5, small_sides=None), Terms(lambda_dist=torch.tensor(4.0), gains=(7.5, 0.5, 1.5))),
        (1, Assigner(1, small_sides=(8, 16)), Terms(class_weights=torch.tensor([0.5, 1.0, 3.0]), class_loss="focal")),
    ],
)
@triton_form
def test_triton_agrees_with_the_pytorch_form(route, bins, assigner, terms):
    head, labels = head_on(route, bins=bins, image_size=(72, 100)), scenes.random_labels(2, 5, 3)
    found, expected = (assign(head, labels, assigner, backend=backend) for backend in ("triton", "reference"))
    assert (expected.label >= 0).any() and torch.equal(found.label, expected.label)
    assert_same_results(*(results(head, labels, backend, assigner, terms) for backend in ("triton", "reference")))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@both_forms
def test_half_heads_are_computed_in_float32_and_rounded_after_scaling(route, dtype):
    head = head_on(route, dtype=dtype)
    wide = Head(*(logits.detach().float().requires_grad_() for logits in head[:2]), *head[2:])
    terms, upstream = Terms(gains=(1e-6, 1e-6, 1e-6)), 2.0**20 * UPSTREAM.to(route.device)
    with torch.autocast(route.device, dtype):
        losses = detection_loss(head, LABELS, terms=terms, backend=route.backend)
    expected = detection_loss(wide, LABELS, terms=terms, backend=route.backend)
    torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)
    for grad, true_grad in zip(
        torch.autograd.grad(losses, head[:2], upstream), torch.autograd.grad(expected, wide[:2], upstream), strict=True
    ):
        assert grad.dtype == dtype
        torch.testing.assert_close(grad.float(), true_grad, rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=2.0**-24)


@both_forms
def test_ties_go_to_the_earlier_anchor_and_the_earlier_label(route):
    # Every anchor predicts the object exactly, with the same score.
    x, y = (torch.arange(16) % 4 + 0.5), (torch.arange(16) // 4 + 0.5)
    head = Head(
        route.tensor(torch.stack((x, y, 4 - x, 4 - y))[None]), route.tensor(torch.zeros(1, 2, 16)), (32, 32), (8,)
    )
    labels = in_pixels((32, 32), (0, 1, 0, 0, 32, 32), (0, 0, 0, 0, 32, 32))
    assert assign(head, labels, Assigner(3), backend=route.backend).label.tolist() == [[0] * 3 + [-1] * 13]
    assert assign(head, labels, Assigner(3, one_to_one=True), backend=route.backend).label.tolist() == [[0] + [-1] * 15]


@both_forms
def test_padding_and_order_change_nothing(route):
    head, labels = head_on(route), scenes.random_labels(2, 4, 3)
    padding = Labels(torch.tensor([-1.0, 0]), torch.tensor([99.0, 0]), torch.tensor([[math.nan] * 4, [0.0] * 4]))
    order = torch.randperm(10)
    padded = Labels(*(torch.cat(parts)[order] for parts in zip(labels, padding, strict=True)))
    assert_same_results(results(head, padded, route.backend), results(head, labels, route.backend))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("category", 3),
        ("category", -1),
        ("category", 1e12),
        ("category", math.nan),
        ("image", 2),
        ("image", math.nan),
        ("box", math.nan),
    ],
)
@both_forms
def test_a_bad_label_makes_everything_nan(route, field, value):
    labels = Labels(*(part.clone() for part in LABELS))
    getattr(labels, field)[1] = value
    *losses, _, class_grad = results(head_on(route), labels, route.backend)
    assert all(loss.isnan() for loss in losses) and class_grad.isnan().all()


@pytest.mark.parametrize("which", [0, 1])
@both_forms
def test_a_nan_in_the_head_is_not_swallowed(route, which):
    head = head_on(route)
    head[which].data[0, 1, 4 * 12 + 4] = math.nan
    assert detection_loss(head, LABELS, backend=route.backend).sum().isnan()


@both_forms
def test_views_give_the_same_results(route):
    head = head_on(route)
    expected = results(head, LABELS, route.backend)
    joined = Head(*torch.cat(head[:2], 1).split((64, 3), 1), *head[2:])
    permuted = Head(*(logits.mT.contiguous().mT for logits in head[:2]), *head[2:])
    for view in (joined, permuted):
        assert_same_results(results(view, LABELS, route.backend), expected)


@triton_form
def test_the_head_is_read_in_place_and_little_is_saved(route):
    head = head_on(route)
    joined = Head(*torch.cat(head[:2], 1).split((64, 3), 1), *head[2:])
    losses = detection_loss(joined, LABELS, backend=route.backend)
    box_logits, _, *rest = losses.grad_fn.saved_tensors
    assert box_logits.data_ptr() == joined.box_logits.data_ptr()
    saved = sum(part.nbytes for part in rest if part is not None)
    assert saved == 8 * 2 * box_logits.shape[2] + 24 * len(LABELS.box) + 4


@both_forms
def test_faint_background_keeps_its_loss(route):
    head = head_on(route)
    head.class_logits.data -= 14
    expected = torch.nn.functional.softplus(head.class_logits.double()).sum()
    assert_close_to_largest(detection_loss(head, in_pixels(SQUARE), backend=route.backend)[1], expected)


@triton_form
def test_the_order_in_which_threads_run_changes_nothing(route, request):
    head, labels, orders = head_on(route), scenes.random_labels(2, 20, 3), []
    for order in ("forward", "reverse", "random"):
        if route.is_emulated:
            request.getfixturevalue("emulator").settings.order = order
        orders.append(results(head, labels, route.backend))
    assert all(torch.equal(found, first) for other in orders for found, first in zip(other, orders[0], strict=True))


@both_forms
def test_a_second_derivative_is_refused(route):
    head = head_on(route)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(
            detection_loss(head, LABELS, backend=route.backend).sum(), head.box_logits, create_graph=True
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda a: a.update(head=a["head"]._replace(image_size=(96, 64))),
            r"box_logits must have shape \(images, 4 \* bins, 126\)",
        ),
        (lambda a: a.update(head=a["head"]._replace(class_logits=a["head"].class_logits[:1])), "the same images"),
        (lambda a: a.update(head=a["head"]._replace(strides=(8, 0))), "positive integers"),
        (lambda a: a.update(labels=LABELS._replace(image=LABELS.image[:2])), "labels must have shapes"),
        (lambda a: a.update(assigner=Assigner(0)), "top_k"),
        (lambda a: a.update(assigner=Assigner(level_range=(12, 2))), "level_range must be"),
        (lambda a: a.update(terms=Terms("fiou")), "kind must be one of"),
        (lambda a: a.update(terms=Terms(class_weights=torch.ones(2))), "class_weights must hold 3"),
        (
            lambda a: a.update(terms=Terms(lambda_dist=torch.ones((), requires_grad=True))),
            "no gradient for lambda_dist",
        ),
        (lambda a: a.update(terms=Terms("ciou", lambda_dist=5)), "ciou has no setting lambda_dist"),
        (lambda a: a.update(terms=Terms(lambda_dist=torch.tensor(-1.0))), "lambda_dist must be finite and at least 0"),
        (lambda a: a.update(terms=Terms("wiou_v3")), "needs the setting running_mean"),
        (lambda a: a.update(terms=Terms("wiou_v3", running_mean=1, update_mean=True)), "plain float32 tensor"),
        (lambda a: a.update(terms=Terms(update_mean=True)), "a kind that has a running_mean"),
        (lambda a: a.update(terms=Terms(otherwise="giou")), "need contrast_below"),
        (lambda a: a.update(terms=Terms(contrast_below=0.15, contrast=torch.ones(3))), "a tensor of 2 values"),
        (lambda a: a.update(terms=Terms(class_loss="hinge")), "class_loss must be one of"),
        (lambda a: a.update(terms=Terms(class_gamma=2)), "need class_loss"),
        (lambda a: a.update(terms=Terms(class_loss="focal", class_alpha=2)), "class_alpha must be"),
        (lambda a: a.update(terms=Terms(gains=(torch.ones((), requires_grad=True), 1, 1))), "no gradient for gains"),
        (lambda a: a.update(backend="cuda"), "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"head": scenes.untrained_head(2, 3, SQUARE), "labels": LABELS}
    with pytest.raises(ValueError, match=message):
        change(arguments)
        detection_loss(**arguments)


@only_routes("triton-gpu")
def test_graph_replay_with_new_labels_and_no_sync(route):
    head = head_on(route, images=4, classes=80, image_size=(320, 320))
    static = Labels(*(part.cuda() for part in scenes.random_labels(4, 30, 80)))
    upstream = UPSTREAM.cuda()

    def step():
        leaves = Head(*(logits.detach().requires_grad_() for logits in head[:2]), *head[2:])
        losses = detection_loss(leaves, static, backend="triton")
        return losses.detach(), *torch.autograd.grad(losses, leaves[:2], upstream)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a sync would end the capture with an error
        replayed = step()
    for objects in (7, 0, 30):
        static.image.fill_(-1)
        for part, new in zip(static, scenes.random_labels(4, objects, 80, seed=objects), strict=True):
            part[: len(new)] = new
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
