"""Compilers, tracers and tensor subclasses, which must meet the registered op."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from smoothciou_kernels import BoxLoss, SmoothCIoULoss, box_loss, box_loss_and_grad, kinds
from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core.backends import reference

from ..helpers import differentiate, pairs
from ..routes import BACKENDS, CPU, FUSED, GPU, only_routes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def batch(route, rows):
    pred, target = (route.tensor(part) for part in pairs(rows, seed=rows))
    return pred, target, route.tensor(torch.rand(rows)), route.tensor(torch.arange(rows) % 3, torch.bool)


@pytest.mark.parametrize("wrap", ["float", "tensor"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@only_routes(*FUSED)
def test_one_graph_serves_every_size_and_setting(route, wrap, reduction):
    if wrap == "float":
        pytest.importorskip("torch", "2.8")  # before, it compiles once more at the first new number

    def loss(pred, target, weight, mask, lambda_dist):
        return route.loss(pred, target, weight=weight, mask=mask, lambda_dist=lambda_dist, reduction=reduction)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for rows, lambda_dist in [(9, 5.0), (30, 4.5), (2, 2.25), (300, 0.5)]:
        pred, target, weight, mask = batch(route, rows)
        options = {
            "weight": weight,
            "mask": mask,
            "lambda_dist": lambda_dist if wrap == "float" else route.tensor(lambda_dist),
        }
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(*(differentiate(partial(f, **options), pred, target) for f in (compiled, loss)))
    assert "smoothciou.box_loss" in counter.graphs[-1].code


@pytest.mark.slow
@only_routes("native", *GPU)
def test_inductor_with_a_scheduled_module(route):
    pytest.importorskip("torch", "2.8")
    module = SmoothCIoULoss(box_format="xyxy", backend=route.backend)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for step, rows in enumerate([9, 30, 70, 11]):
        module.lambda_dist = 5.0 - step
        pred, target, weight, _ = batch(route, rows)
        options = {"weight": weight, "avg_factor": weight.sum()}
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(*(differentiate(partial(f, **options), pred, target) for f in (compiled, module)))


@only_routes(*BACKENDS)
@pytest.mark.slow
def test_compiled_broadcasting_learned_settings_and_torch_func(route):
    pred, target, weight, _ = batch(route, 6)

    def work(pred, lambda_dist):
        loss = route.loss(pred, target[:1].int(), lambda_dist=lambda_dist, weight=weight * lambda_dist, avg_factor=3)
        return loss, torch.func.grad(route.loss)(pred.detach(), target)

    def results(function):
        inputs = pred.clone().requires_grad_(), route.tensor(2.0, grad=True)
        loss, grad = function(*inputs)
        return loss, grad, *torch.autograd.grad(loss, inputs)

    assert_close(results(torch.compile(work, backend="aot_eager", fullgraph=True)), results(work))


@pytest.mark.parametrize("kind", ["wiou_v3", "own"])
@only_routes("native", *GPU)
@pytest.mark.slow
def test_a_compiled_box_loss_module_of_any_kind(route, kind):
    def own(pair, gain=0.5):
        return kinds.diou(pair) + gain * torch.log(pair.w / pair.target_w) ** 2

    eager, twin = (BoxLoss(own if kind == "own" else kind, box_format="xyxy").to(route.device) for _ in range(2))
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    for rows in (6, 6, 9):
        pred, target, weight, _ = batch(route, rows)
        assert_close(*(differentiate(partial(f, weight=weight), pred, target) for f in (compiled, eager)))


@only_routes(*BACKENDS)
@pytest.mark.slow
def test_compiled_loss_and_grad(route):
    pred, target, _, mask = batch(route, 6)
    both = partial(box_loss_and_grad, box_format="xyxy", mask=mask, backend=route.backend)
    assert_close(
        torch.compile(both, backend="aot_eager", fullgraph=True)(pred.requires_grad_(), target), both(pred, target)
    )


def test_a_compiled_graph_runs_where_auto_finds_only_the_reference(monkeypatch):
    monkeypatch.setitem(kernels._loaded, ("auto", CPU), reference.KERNEL)
    pred, target = pairs(6)
    loss = partial(box_loss, box_format="xyxy", mask=torch.arange(6) > 1)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(differentiate(compiled, pred, target), differentiate(loss, pred, target))


@pytest.mark.parametrize("masked", [False, True])
@only_routes("native", *GPU)
def test_compiled_autograd(route, masked):
    pred, target, _, mask = batch(route, 6)
    loss = partial(route.loss, mask=mask if masked else None)
    value = loss(pred.requires_grad_(), target)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        (2 * value).backward()
    assert_close(pred.grad.cpu(), 2 * differentiate(loss, pred, target)[1])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@only_routes("native", *GPU)
def test_opcheck(route, reduction):
    """It raises on what it finds."""
    pred, target, weight, mask = batch(route, 6)
    rest = (weight, mask, route.tensor([3.0, 0.1]), None, "smooth_ciou_max", "xyxy", reduction, route.backend)
    torch.library.opcheck(torch.ops.smoothciou.run.v2, (pred, target.half(), *rest, None, [True, True, False]))
    torch.library.opcheck(torch.ops.smoothciou.box_loss.v2, (pred.requires_grad_(), target.requires_grad_(), *rest))


TRACERS = {
    "jit": torch.jit.trace,
    "make_fx": lambda module, example: make_fx(module)(*example),
    "pre_dispatch": lambda module, example: make_fx(module, pre_dispatch=True)(*example),
    "export": lambda module, example: torch.export.export(module, example).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@only_routes(*FUSED)
def test_a_trace_computes_on_new_inputs(route, tracer):
    module = SmoothCIoULoss(box_format="xyxy", backend=route.backend)
    pred, target, *_ = batch(route, 6)
    traced = TRACERS[tracer](module, (pred.requires_grad_(), target))
    assert_close(*(differentiate(f, pred + 1, target.flip(0)) for f in (traced, module)))


@only_routes(*FUSED)
def test_a_subclass_sees_the_op(route):
    pred, target, *_ = batch(route, 6)
    both = route.loss(TwoTensor(pred, pred + 1), TwoTensor(target, target))
    assert_close((both.a, both.b), (route.loss(pred, target), route.loss(pred + 1, target)))


def test_tensors_without_data():
    boxes = torch.empty(2, 3, 4, device="meta", dtype=torch.float16)
    assert box_loss(boxes, boxes, box_format="xyxy", reduction="none").shape == (2, 3)
    with FakeTensorMode():
        boxes = torch.empty(2, 3, 4, dtype=torch.float16)
        loss, grad = box_loss_and_grad(boxes, boxes, box_format="xyxy")
    assert (loss.dtype, grad.dtype, grad.shape) == (torch.float32, torch.float16, boxes.shape)
