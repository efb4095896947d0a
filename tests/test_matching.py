import math
from functools import partial

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from bench import matching as benchmark
from bench.matching import detr_costs
from smoothciou_kernels import linear_assignment
from smoothciou_kernels.core.backends.interface import FailedError

from .helpers import TARGETS
from .routes import only_routes

both = only_routes("native", "triton-gpu")
LARGEST = torch.finfo(torch.float32).max
COSTS = {
    "random": torch.rand,
    "new DETR": partial(detr_costs, trained=False),
    "trained DETR": partial(detr_costs, trained=True),
    "tied": lambda *shape: torch.randint(3, shape).float(),
    "constant": torch.ones,
    "alike objects": lambda problems, objects, queries: torch.rand(problems, 1, queries).expand(-1, objects, -1),
    "negative": lambda *shape: -1000 * torch.rand(shape),
    "huge": lambda *shape: LARGEST * (2 * torch.rand(shape) - 1),
    "tiny": lambda *shape: 1e-30 * torch.rand(shape),
    "some huge": lambda *shape: torch.rand(shape).masked_fill(torch.rand(shape) < 0.3, LARGEST),
    "some forbidden": lambda *shape: torch.rand(shape).masked_fill(torch.rand(shape) < 0.2, math.inf),
}


def assert_cheapest(route, costs, counts=None):
    found = linear_assignment(costs.to(route.device), counts, backend=route.backend)
    assert (found.device.type, found.dtype, found.shape) == (route.device, torch.int64, costs.shape[:-1])
    counts = [costs.shape[1]] * len(costs) if counts is None else counts
    for table, count, queries in zip(costs.double(), counts, found.cpu(), strict=True):
        (objects,) = (queries >= 0).nonzero().T
        assert len(objects) == len(queries[objects].unique()) == min(count, costs.shape[2])
        assert (queries[count:] == -1).all()
        least = table[linear_sum_assignment(table[:count])].sum().item()
        assert table[objects, queries[objects]].sum().item() == pytest.approx(least, rel=1e-5, abs=0)


@pytest.mark.parametrize("name", COSTS)
@both
def test_the_total_is_scipys(route, name):
    assert_cheapest(route, COSTS[name](4, 30, 140), [30, 0, 1, 17])
    assert_cheapest(route, COSTS[name](3, 140, 12), [140, 12, 13])  # more objects than queries
    assert_cheapest(route, COSTS[name](1, 9, 1100))  # several warps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objects", "queries"), [("trained DETR", 1000, 4000), ("tied", 1000, 1000), ("random", 1000, 300)]
)
@only_routes("triton-gpu")
def test_large_problems(route, name, objects, queries):
    assert_cheapest(route, COSTS[name](1, objects, queries))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
@both
def test_dtypes(route, dtype):
    offset = 0 if dtype.itemsize == 2 else 2**40  # float32 would see only ties
    costs = (torch.randint(200, (2, 9, 20)) + offset).to(dtype)
    found = linear_assignment(costs.to(route.device), backend=route.backend).cpu()
    least = sum(table[linear_sum_assignment(table)].sum() for table in costs.double())
    assert costs.double().gather(2, found[..., None]).sum() == least


@both
def test_shapes_layouts_and_counts(route):
    costs, counts = torch.rand(2, 3, 8, 5, requires_grad=True).mT, torch.tensor([[5, 0, 2], [1, 4, 5]])
    padded = costs.masked_fill((torch.arange(5) >= counts[..., None])[..., None], math.nan)
    expected = linear_assignment(costs.flatten(0, 1), counts.flatten().tolist()).view(2, 3, 5)
    for given in (counts.tolist(), counts.int().to(route.device)):
        assert torch.equal(linear_assignment(padded.to(route.device), given, backend=route.backend).cpu(), expected)
    assert torch.equal(linear_assignment(costs[0, 0].to(route.device), 5).cpu(), expected[0, 0])
    for shape in ((0, 3, 4), (2, 0, 4), (2, 3, 0)):
        assert torch.equal(linear_assignment(torch.ones(shape, device=route.device)).cpu(), torch.full(shape[:2], -1))


@pytest.mark.parametrize("shape", [(3, 4, 200), (3, 200, 4)])
@both
def test_a_fault_is_named(route, shape):
    def solve(value, at, counts=None):
        costs = torch.rand(shape)
        costs[at] = value
        return linear_assignment(costs.to(route.device), counts, backend=route.backend)

    for value in (math.nan, -math.inf):
        with pytest.raises(ValueError, match="problem 1 has a cost that is NaN"):
            solve(value, (1, -1, -1))
    with pytest.raises(ValueError, match="problem 2 has no solution"):
        solve(math.inf, (2, slice(1, None), slice(1, None)))
    for counts, cause in (
        ([1, -1, 1], "count of -1"),
        ([1, 1, 201], "count of 201"),
        ([1], "shape"),
        ([1.0] * 3, "integers"),
    ):
        with pytest.raises(ValueError, match=cause):
            solve(0, 0, counts)


def test_one_launch_one_sync_and_no_new_variant(emulator):
    from smoothciou_kernels.core.backends.triton.matching import assignment_kernel

    from .rigs import cuda

    linear_assignment(torch.rand(1, 2, 100).cuda())
    variants = len(assignment_kernel.variants)
    for objects in (1, 16, 129, 700):
        costs = torch.rand(2, objects, 10).cuda()
        before = emulator.launches, cuda.syncs()
        linear_assignment(costs, [objects, 1])
        assert (emulator.launches, cuda.syncs()) == (before[0] + 1, before[1] + 1)
    assert len(assignment_kernel.variants) == variants


@pytest.mark.parametrize("order", ["reverse", "random"])
@only_routes("triton-gpu")
def test_the_order_of_warps_changes_nothing(route, emulator, order):
    emulator.settings.order = order
    for name in ("alike objects", "tied"):
        assert_cheapest(route, COSTS[name](2, 12, 1100))


@pytest.mark.gpu
def test_a_wrong_kernel_is_not_used(monkeypatch, untried):
    from smoothciou_kernels.core.backends.triton import matching

    right = matching.solve_padded
    monkeypatch.setattr(matching, "solve_padded", lambda costs, counts: right(-costs, counts))
    costs = torch.rand(2, 4, 9)
    with pytest.raises(FailedError, match="scipy"):
        linear_assignment(costs.cuda(), backend="triton")
    with pytest.warns(RuntimeWarning, match="linear assignment"):
        assert torch.equal(linear_assignment(costs.cuda()).cpu(), linear_assignment(costs))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_solver_and_the_costs_do_not_spill(emulator, target):
    from bench import machine_code
    from smoothciou_kernels.detection.queries.families import Family
    from smoothciou_kernels.detection.queries.matcher import Costs, match
    from smoothciou_kernels.detection.queries.objects import Objects

    from .rigs import cuda

    def work():
        objects = Objects(torch.zeros(1).long().cuda(), torch.rand(1, 4).cuda(), [1], 4)
        for queries in (300, 900):
            boxes = torch.rand(1, 1, queries, 4).cuda()
            linear_assignment(boxes[0].mT)
            match(boxes, boxes, objects, Costs(2, 5, 2, (0.25, 2)), Family(), "triton")

    work()  # so that they have been verified
    assert [machine_code.spilled_bytes(kernel) for kernel in cuda.compile_for(target, work)] == [0] * 6


def test_the_benchmark_times_it_beside_scipy(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "PROBLEMS", 2)
    benchmark.main(["--objects", "3", "--seconds", "0.01", "--device", "cpu"])
    assert capsys.readouterr().out.count("ours") == 2


def test_a_compiled_function_may_call_it():
    compiled = torch.compile(lambda costs: linear_assignment(2 * costs) + 1, backend="eager")
    assert compiled(torch.tensor([[1.0, 2, 9], [1, 5, 9]])).tolist() == [2, 1]
