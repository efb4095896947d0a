import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from smoothciou_kernels.core import backends
from smoothciou_kernels.core.backends.interface import FailedError
from smoothciou_kernels.detection import focal_loss
from smoothciou_kernels.detection.focal import IGNORED, Focal, focal_sums, pytorch

from ..routes import BACKENDS, only_routes

# Each variant, and whether it has targets.
VARIANTS = {
    "focal": (Focal.balanced(0.25, 2), False),
    "unbalanced": (Focal.balanced(-1, 0.5), False),
    "varifocal": (Focal(1.5, 0.25, varifocal=True), True),
    "detached varifocal": (Focal(2, 0.75, varifocal=True, detached=True), True),
    "soft": (Focal(2, positive=3), True),
}


def with_one_hot(logits, labels, focal, targets):
    hot, p = labels[..., None] == torch.arange(logits.shape[2]), logits.sigmoid()
    negative = (p.detach() if focal.detached else p) ** focal.gamma * bce(logits, 0 * p.detach(), reduction="none")
    if targets is None:
        positive = (-logits).sigmoid() ** focal.gamma * bce(logits, torch.ones_like(p), reduction="none")
    else:
        targets = targets.double()[..., None].expand_as(p)
        positive = bce(logits, targets, targets if focal.varifocal else None, reduction="none")
    losses = torch.where(hot, focal.positive * positive, focal.negative * negative)
    return (losses.sum(2) * (labels != IGNORED)).sum(1)


def sample(rows=230, classes=5):
    logits, labels = 4 * torch.randn(2, classes, rows).mT - 2, torch.randint(IGNORED, classes, (2, rows))
    logits[0, :2], labels[0, :4] = torch.tensor([[90.0], [-90.0]]), 0
    return logits, labels, torch.rand(2, rows).index_fill(1, torch.tensor([2]), 0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in VARIANTS), ("focal", torch.bfloat16), ("soft", torch.float64)],
)
@only_routes(*BACKENDS)
def test_it_equals_the_one_hot_form(route, name, dtype, monkeypatch):
    monkeypatch.setattr(pytorch, "_CHUNK", 700)
    (focal, has_targets), (logits, labels, targets) = VARIANTS[name], sample()
    logits, targets, upstream = logits.to(dtype), targets if has_targets else None, torch.tensor([0.5, -3.0])
    ours, exact = logits.to(route.device).requires_grad_(), logits.detach().double().requires_grad_()
    placed = None if targets is None else targets.to(route.device)
    found = focal_sums(ours, labels.to(route.device), focal, route.backend, placed).cpu()
    expected = with_one_hot(exact, labels, focal, targets)
    torch.testing.assert_close(found.double(), expected, rtol=1e-8 if dtype == torch.float64 else 2e-6, atol=0)
    (true_grad,) = torch.autograd.grad(expected, exact, upstream)
    for (grad,) in [torch.autograd.grad(found, ours, upstream, retain_graph=True) for _ in range(2)]:
        torch.testing.assert_close(grad.cpu(), true_grad.to(dtype))


def test_a_confident_model_keeps_its_small_loss():
    labels = torch.randint(3, (1, 500))
    logits = 16 * torch.nn.functional.one_hot(labels, 3).float() - 8
    focal = Focal.balanced(0.25, 2)
    expected = with_one_hot(logits.double(), labels, focal, None).float()
    torch.testing.assert_close(focal_sums(logits, labels, focal, "auto"), expected, rtol=1e-5, atol=0)


def test_a_second_derivative_is_refused():
    logits, labels, _ = sample()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(
            focal_sums(logits.requires_grad_(), labels, Focal(2), "auto").sum(), logits, create_graph=True
        )


@pytest.mark.gpu
def test_a_wrong_kernel_is_not_used(monkeypatch, untried):
    from smoothciou_kernels.detection.focal import triton

    monkeypatch.setattr(triton, "gradient", lambda logits, *_: torch.zeros_like(logits))
    logits, labels = (values.cuda() for values in sample()[:2])
    with pytest.raises(FailedError, match="gradient"):
        focal_sums(logits, labels, Focal(2), "triton")
    with pytest.warns(RuntimeWarning, match="focal loss in plain PyTorch"):
        focal_sums(logits.requires_grad_(), labels, Focal(2), "auto").sum().backward()
    assert logits.grad.any()


@pytest.mark.gpu
def test_under_graph_capture_the_comparison_waits_for_a_later_call(monkeypatch):
    logits, labels = (values.cuda() for values in sample()[:2])
    expected, graph = focal_sums(logits, labels, Focal(2), "triton"), torch.cuda.CUDAGraph()
    monkeypatch.setattr(backends.choose("triton", logits.device), "failures", failures := {})
    with torch.cuda.graph(graph):
        captured = focal_sums(logits, labels, Focal(2), "triton")
    graph.replay()
    assert torch.equal(captured, expected) and not failures
    focal_sums(logits, labels, Focal(2), "triton")
    assert list(failures.values()) == [None]


@pytest.mark.parametrize(
    ("shape", "alpha", "gamma"), [((3, 40, 5), 0.25, 2), ((9, 1), -1, 0), ((4,), 1, 1.5), ((0, 3), 0.25, 2)]
)
@only_routes("native", "triton-gpu")
def test_the_public_loss_is_torchvisions(route, shape, alpha, gamma):
    theirs = pytest.importorskip("torchvision.ops").sigmoid_focal_loss
    exact, classes = (3 * torch.randn(shape)).double().requires_grad_(), torch.randint(-1, shape[-1], shape[:-1])
    expected = theirs(exact, (classes[..., None] == torch.arange(shape[-1])).double(), alpha, gamma, "sum")
    logits = route.tensor(exact, grad=True)
    found = focal_loss(logits, classes.int().to(route.device), alpha, gamma, backend=route.backend)
    torch.testing.assert_close(found.cpu(), expected.float())
    torch.testing.assert_close(
        torch.autograd.grad(found, logits)[0].cpu(), torch.autograd.grad(expected, exact)[0].float()
    )


def test_the_public_loss_names_mistakes():
    logits, classes = torch.zeros(2, 3), torch.tensor([0, 2])
    for arguments, cause in [
        ((logits, classes + 1), "from 0 to 2.* not 3"),
        ((logits, classes - 100), "not -100"),
        ((logits, classes.float()), "integers"),
        ((logits, torch.eye(2, 3).long()), "shape"),
        ((logits, classes, 2), "alpha"),
        ((logits, classes, 0.25, -1), "gamma"),
    ]:
        with pytest.raises(ValueError, match=cause):
            focal_loss(*arguments)
    with pytest.raises(TypeError, match="must be tensors, not list and Tensor"):
        focal_loss([logits], classes)
    for backend in ("tritn", ["auto"]):
        with pytest.raises(ValueError, match="backend must be one of"):
            focal_loss(logits, classes, backend=backend)


@pytest.mark.gpu
def test_on_a_gpu_a_class_out_of_range_gives_nan():
    logits = torch.zeros(2, 3, device="cuda", requires_grad=True)
    total = focal_loss(logits, torch.tensor([0, 3]).cuda())
    assert total.isnan() and torch.autograd.grad(total, logits)[0].isnan().all()


@pytest.mark.gpu
def test_targets_in_half_precision_need_no_variant_of_their_own():
    from smoothciou_kernels.detection.focal.triton import focal_kernel

    logits, labels, targets = (values.cuda() for values in sample())
    expected = focal_sums(logits, labels, Focal(2), "triton", targets.half().float())
    variants = len(focal_kernel.variants)
    assert torch.equal(focal_sums(logits, labels, Focal(2), "triton", targets.half()), expected)
    assert len(focal_kernel.variants) == variants
