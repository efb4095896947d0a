"""Streams, graphs, syncs and a second device. The rest of the suite runs there too, through the `route` fixture."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from smoothciou_kernels import box_loss_and_grad
from smoothciou_kernels.core import backends as kernels

from ..helpers import VALUE_TOLERANCE, assert_matches, differentiate, oracle, pairs, shortest_side
from ..routes import CUDA, GPU, only_routes

pytestmark = only_routes(*GPU)
SIZES = [2000, 50_000]


def test_auto_takes_triton(route):
    assert kernels.choose("auto", CUDA).name == "triton"


@pytest.mark.parametrize("rows", SIZES)
def test_a_side_stream(route, rows):
    pred, target = (route.tensor(part) for part in pairs(rows))
    expected, late, stream = differentiate(route.loss, pred, target), torch.zeros_like(pred), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would read zeros
        found = differentiate(route.loss, late.copy_(pred), target)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("extras", [False, True])
def test_graph_replay_on_new_inputs(route, rows, extras):
    pred, target = (route.tensor(part) for part in pairs(rows))
    options = {"mask": pred[:, 0] > 300, "lambda_dist": route.tensor(3.0)} if extras else {}

    def step():
        leaf = pred.detach().requires_grad_()
        loss = route.loss(leaf, target, **options)
        return loss.detach(), torch.autograd.grad(loss * 2, leaf)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for seed in (1, 2):
        for static, new in zip((pred, target), pairs(rows, seed=seed), strict=True):
            static.copy_(new)
        if extras:
            options["mask"].copy_(pred[:, 1] > 200)
            options["lambda_dist"].fill_(seed)
        graph.replay()
        assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize("rows", SIZES)
def test_no_host_sync(route, rows):
    pred, target = (route.tensor(part) for part in pairs(rows))
    extras = {"mask": pred[:, 0] > 300, "weight": pred[:, 1].abs(), "lambda_dist": route.tensor(3.0)}
    pred.requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for options in ({}, extras, extras | {"avg_factor": extras["mask"].sum()}):
            route.loss(pred, target, **options).backward()
            box_loss_and_grad(pred, target, box_format="xyxy", backend=route.backend, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pred.grad.isfinite().all()


def test_the_first_call_may_come_under_capture_or_with_syncs_forbidden(route, untried):
    pred, target = (route.tensor(part) for part in pairs(100))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = route.loss(pred, target)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        proven = route.loss(pred, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(captured, proven) and kernels.choose(route.backend, pred.device).is_verified


def test_more_rows_than_one_round_of_blocks(route, monkeypatch):
    repeats = 1100
    if route.is_emulated:  # fewer blocks and fewer rows, or it would take half a minute
        kernel, repeats = kernels.choose(route.backend, CUDA), 5
        monkeypatch.setattr(kernel, "tuning", kernel.tuning._replace(max_blocks=4))
    pred, target = (route.tensor(part) for part in pairs(4096))
    many = pred.repeat(repeats, 1), target.repeat(repeats, 1)
    found = box_loss_and_grad(*many, box_format="xyxy", backend=route.backend)
    tail = found[1][-4096:] * repeats
    assert_matches((found[0], tail), oracle(pred, target)[:2], shortest_side(pred, target) * 4096, VALUE_TOLERANCE)


def test_a_setting_on_the_cpu(route):
    pred, target = (route.tensor(part) for part in pairs(50))
    found = differentiate(partial(route.loss, lambda_dist=torch.tensor(2.0)), pred, target)
    assert_close(found, differentiate(partial(route.loss, lambda_dist=2.0), pred, target))


@pytest.mark.slow
@pytest.mark.real_gpu
def test_reduce_overhead(route):
    torch.compiler.reset()
    compiled = torch.compile(route.loss, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        pred, target = (route.tensor(part) for part in pairs(100, seed=seed))
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(differentiate(compiled, pred, target), differentiate(route.loss, pred, target))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current(route):
    pred, target = pairs(100)
    with torch.cuda.device(0):
        found = differentiate(route.loss, pred.to("cuda:1"), target.to("cuda:1"))
        assert torch.cuda.current_device() == 0
    assert_matches(found, oracle(pred, target), shortest_side(pred, target))
