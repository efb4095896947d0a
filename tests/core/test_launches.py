"""What reaches the CUDA driver, through Triton's real cache and launcher."""

from functools import partial

import pytest
import torch

from bench.counting import count
from smoothciou_kernels import BoxLoss, box_loss

from ..helpers import assert_matches, differentiate, every_formula, oracle, pairs, shortest_side
from ..routes import GPU, only_routes

pytest.importorskip("triton", minversion="3.3")
from smoothciou_kernels.core.backends.triton.kernel import box_loss_kernel

rand = partial(torch.rand, device="cuda")
loss = partial(box_loss, box_format="xyxy", backend="triton")


@pytest.mark.parametrize(("rows", "forward"), [(0, 1), (2000, 1), (134_400, 2)])
@pytest.mark.parametrize("backend", ["triton", "native"])
def test_launches_and_syncs(emulator, backend, rows, forward):
    pred, target = rand(rows, 4, requires_grad=True), rand(rows, 4)
    extras = {"mask": rand(rows) >= 0, "weight": rand(rows), "lambda_dist": 3 + rand(())}
    loss(*rand(2, 9, 4), backend=backend)  # the backend verifies itself
    with emulator.not_executing():
        for options in ({}, extras):
            call = partial(loss, pred, target, backend=backend, **options)
            assert count(call)[:2] == (forward, 0)
            backward = partial(torch.autograd.grad, call(), pred, rand(()), retain_graph=True)
            assert count(backward)[:2] == (1, 0)


@pytest.mark.parametrize(("numbers", "dtype"), [(4, torch.float64), (5, torch.float32)])
@pytest.mark.parametrize("backend", ["triton", "native"])
def test_heavy_rows_are_not_left_to_one_block(emulator, backend, numbers, dtype):
    call = partial(box_loss, box_format="cxcywh" if numbers == 4 else "cxcywh_rad", backend=backend)
    pred, target = rand(2, 513, numbers, dtype=dtype)
    for _ in range(2):  # which prepares the replay
        call(pred[:9].requires_grad_(), target[:9]).backward()
    for rows, launches in ((512, 1), (513, 2)):
        assert count(partial(call, pred[:rows].requires_grad_(), target[:rows])).launches == launches


def test_the_running_mean_needs_no_sync(emulator):
    module, (pred, target) = BoxLoss("wiou_v3", box_format="xyxy").cuda(), rand(2, 9, 4)
    assert count(partial(module, pred, target, mask=pred[:, 0] > 0.5)).syncs == 0


def test_no_compile_for_a_new_size_stride_or_setting(emulator):
    def run(rows):
        pred = rand(rows, 4, requires_grad=True)
        loss(pred, rand(rows, 4), lambda_dist=rows / 7).backward()
        weight = rand(rows * 17)[rows % 3 :: 1 + rows % 16][:rows]
        loss(pred, rand(rows, 4), weight=weight, avg_factor=rows, reduction="mean").backward()

    run(9000)
    before = len(emulator.kernels), len(box_loss_kernel.variants)
    with emulator.not_executing():
        for rows in [*range(1, 301), 1024, 100_000]:
            run(rows)
    assert (len(emulator.kernels), len(box_loss_kernel.variants)) == before


@only_routes(*GPU)
def test_every_launch_goes_to_the_current_stream(route, emulator):
    """The rig refuses a launch on any other."""
    boxes = rand(2, 9, 4)
    expected = route.loss(*boxes)
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert route.loss(*boxes) == expected


def test_a_profilers_hook_sees_every_launch(emulator, monkeypatch):
    import triton

    hooks = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel
    boxes, seen = rand(2, 9, 4), []
    expected = [loss(*boxes) for _ in range(2)]
    monkeypatch.setattr(hooks, "launch_enter_hook", seen.append)
    assert [loss(*boxes) for _ in range(2)] == expected and len(seen) == 2


@pytest.mark.parametrize("order", ["reverse", "random"])
@only_routes(*GPU)
def test_the_order_of_blocks_and_warps_changes_no_bit(route, emulator, order):
    pred, target = pairs(8300, device="cuda")
    expected = route.loss(pred, target, mask=pred[:, 0] > 300)
    emulator.settings.order = order
    assert route.loss(pred, target, mask=pred[:, 0] > 300) == expected


@every_formula
@only_routes(*GPU)
def test_the_worst_errors_that_a_gpu_may_make_stay_within_the_tolerances(route, emulator, formula):
    """Those that the PTX ISA allows its approximate instructions, with every multiply and add fused that may be."""
    pred, target = pairs(500, device="cuda")
    expected, emulator.settings.fuse = oracle(pred, target, reduction="none", **formula), True
    for emulator.settings.approximation in ("high", "low", "mixed"):
        found = differentiate(partial(route.loss, reduction="none", **formula), pred, target)
        assert_matches(found, expected, shortest_side(pred, target))
