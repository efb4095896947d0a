"""The loss under autograd's rarer requests, mixed precision, and as a module."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from bench.measure import memory
from smoothciou_kernels import SmoothCIoULoss, box_loss, box_loss_and_grad

from ..helpers import pairs
from ..routes import FUSED, GPU, only_routes

pytestmark = only_routes(*FUSED)
reference = partial(box_loss, box_format="xyxy", backend="reference")


@pytest.fixture
def boxes(route):
    return tuple(route.tensor(part) for part in pairs(5))


def second_derivative(loss, pred, target):
    pred = pred.clone().requires_grad_()
    (grad,) = torch.autograd.grad(loss(pred, target).sum() ** 2, pred, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), pred)[0]


def forward_mode(loss, pred, target):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(pred.clone().requires_grad_(), target.flip(0) / 100)
        return forward_ad.unpack_dual(loss(dual, target)).tangent


def target_from_pred(loss, pred, _):
    pred = pred.clone().requires_grad_()
    return torch.autograd.grad(loss(pred, pred * 1.01).sum(), pred, create_graph=True)[0]


def vmap_over_backward(loss, pred, target):
    pred = pred.clone().requires_grad_()
    value = loss(pred, target)
    upstreams = torch.stack((torch.ones_like(value), -2 * torch.ones_like(value)))
    return torch.func.vmap(lambda upstream: torch.autograd.grad(value, pred, upstream)[0])(upstreams)


REQUESTS = {
    "create_graph": second_derivative,
    "forward_mode": forward_mode,
    "target_from_pred": target_from_pred,
    "vmap_over_backward": vmap_over_backward,
    "grad": lambda loss, p, t: torch.func.grad(lambda x: loss(x, t).sum())(p),
    "vmap": lambda loss, p, t: torch.func.vmap(torch.func.grad(loss))(p, t),
    "hessian": lambda loss, p, t: torch.func.hessian(loss)(p, t),
    "jacobian": lambda loss, p, t: torch.autograd.functional.jacobian(lambda x: loss(x, t), p, vectorize=True),
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", REQUESTS)
def test_rare_requests_get_the_reference_answer(route, boxes, name, reduction):
    found, expected = (REQUESTS[name](partial(loss, reduction=reduction), *boxes) for loss in (route.loss, reference))
    assert expected.any()
    assert_close(found, expected)


def test_weights_and_settings_can_be_learned(route, boxes):
    pred, target = (part.double() for part in boxes)
    mask = route.tensor([1, 1, 0, 1, 1], torch.bool)
    learned = [route.tensor(x, torch.float64, grad=True) for x in ([1, 0, 2, 0.5, 1], 3.0, 0.1, 4.0)]

    def loss(pred, weight, lambda_dist, eps_shape, avg_factor):
        options = {"weight": weight, "lambda_dist": lambda_dist, "eps_shape": eps_shape, "avg_factor": avg_factor}
        return route.loss(pred, target, mask=mask, **options)

    assert torch.autograd.gradcheck(loss, (pred.requires_grad_(), *learned), fast_mode=route.is_emulated)
    assert torch.autograd.gradgradcheck(loss, (pred, *learned), fast_mode=True)


def test_a_setting_changed_before_backward_never_changes_the_gradient(route, boxes):
    pred, lambda_dist = boxes[0].requires_grad_(), route.tensor(3.0)
    loss = route.loss(pred, boxes[1], lambda_dist=lambda_dist, reduction="none").sum()
    lambda_dist.fill_(1)
    if route.name == "native":  # it was read in forward
        assert_close(torch.autograd.grad(loss, pred), torch.autograd.grad(reference(*boxes, reduction="sum"), pred))
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_can_be_scaled_in_place(route, boxes, reduction):
    pred, target = boxes[0].requires_grad_(), boxes[1]
    loss = route.loss(pred, target, reduction=reduction)
    loss *= 4
    expected = 4 * reference(pred, target, reduction=reduction)
    assert_close(*(torch.autograd.grad(value.sum(), pred) for value in (loss, expected)))


def test_an_input_changed_before_backward_is_an_error(route, boxes):
    pred, target = boxes[0].requires_grad_(), boxes[1]
    loss = route.loss(pred, target, reduction="none")
    target += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_grad_scaler(route, dtype):
    def train(loss_of):
        torch.manual_seed(0)
        layer, features = torch.nn.Linear(8, 4).to(route.device), route.tensor(torch.randn(64, 8))
        target = route.tensor(torch.rand(64, 4) + 3)
        scaler, optimiser = (
            torch.amp.GradScaler(route.device, init_scale=2.0**26),
            torch.optim.SGD(layer.parameters(), 0.1),
        )
        start = layer.weight.detach().clone()
        for _ in range(12):
            with torch.autocast(route.device, dtype):
                loss = loss_of(layer(features) + 4, target, box_format="cxcywh")
            assert loss.dtype == torch.float32
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        return layer.weight.detach() - start, scaler.get_scale()

    (moved, scale), (expected, expected_scale) = train(route.loss), train(reference)
    assert scale == expected_scale and (scale < 2.0**26) == (dtype == torch.float16)
    assert expected.abs().max() > 1e-3
    assert_close(moved, expected, rtol=0, atol=torch.finfo(dtype).eps * expected.abs().max().item())


@pytest.mark.parametrize("wrap", [float, torch.tensor, lambda x: torch.nn.Parameter(torch.tensor(x))])
def test_the_module_survives_copying_and_follows_its_settings(route, boxes, wrap):
    module = SmoothCIoULoss(wrap(2.0), 0.3, "sum", box_format="xyxy", backend=route.backend).to(route.device)
    module(*boxes)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(*boxes), reference(*boxes, lambda_dist=2.0, eps_shape=0.3, reduction="sum"))
        twin.lambda_dist = wrap(5.0)
        assert_close(twin(*boxes), reference(*boxes, lambda_dist=5.0, eps_shape=0.3, reduction="sum"))
    assert len(list(module.parameters())) == isinstance(wrap(2.0), torch.nn.Parameter)


@pytest.mark.parametrize("masked", [False, True])
def test_nothing_of_size_n_is_allocated_but_gradients(route, masked):
    pred, target = (route.tensor(part) for part in pairs(10_000))
    options = {"mask": target[:, 0] > 100, "weight": target[:, 1]} if masked else {}
    pred.requires_grad_()
    route.loss(pred, target)  # the backend's proof allocates too
    spare = 5000 + (pred.nbytes if route.name in GPU and masked else 0)  # CUDA's count_nonzero widens the mask
    used = memory(lambda: (2 * route.loss(pred, target, **options)).backward(), pred.device)
    assert pred.nbytes <= used.allocated < pred.nbytes + 5000
    both = partial(box_loss_and_grad, pred, target, box_format="xyxy", backend=route.backend, **options)
    assert memory(both, pred.device).allocated < pred.nbytes + spare
