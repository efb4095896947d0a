"""Exact one-to-one matching of objects to queries, for a batch of problems."""

import importlib
import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._checks import check_choice
from .core import backends
from .core.backends import gpu, verify
from .core.backends.interface import FailedError, at_least_float32
from .core.backends.layout import readable
from .core.options import BACKENDS


def linear_assignment(costs: Tensor, counts: Sequence[int] | Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """Gives each object its own query, so that the total cost is the least. On a GPU this is one Triton launch.

    Args:
        costs: (..., objects, queries). Infinity forbids a pair. NaN and minus infinity are errors.
        counts: (...,), how many objects of each problem are real. The costs of the others are never read.
        backend: as in `box_loss`. Without Triton, scipy solves the problems on the CPU.

    Returns:
        (..., objects) in int64: each object's query. It is -1 for padding, and for an object that is left over.

    >>> linear_assignment(torch.tensor([[1.0, 2, 9], [1, 5, 9]])).tolist()
    [1, 0]
    """
    if torch.compiler.is_dynamo_compiling():  # as a decorator, it would add seconds to the package's import
        return torch.compiler.disable(linear_assignment)(costs, counts, backend=backend)
    check_choice("backend", backend, BACKENDS)
    if not isinstance(costs, Tensor) or costs.dim() < 2 or costs.is_complex():
        raise ValueError("costs must be a real tensor of shape (..., objects, queries)")
    *batch, objects, queries = costs.shape
    table = costs.detach() if costs.is_floating_point() else costs.double()
    table = table.reshape(math.prod(batch), objects, queries)
    counts = torch.full(batch, objects, device="cpu") if counts is None else torch.as_tensor(counts)
    if counts.shape != tuple(batch) or (counts.numel() and (counts.is_floating_point() or counts.dtype == torch.bool)):
        raise ValueError(f"counts must be integers of shape {tuple(batch)}, not {counts.dtype} {tuple(counts.shape)}")
    counts = counts.flatten().long()
    if table.numel() and (solver := gpu_solver(table, queries, backend, is_packed=False)):
        found, faults = solver.solve_padded(readable(table), readable(counts.to(costs.device, non_blocking=True)))
        if not faults.cpu().any():
            return found.view(*batch, objects)
    return _padded_on_host(table, counts).to(costs.device).view(*batch, objects)  # which also names a fault


def _padded_on_host(costs: Tensor, counts: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    table = at_least_float32(costs.cpu()).numpy(force=True)
    found, objects = np.full(costs.shape[:2], -1, np.int64), costs.shape[1]
    for problem, count in enumerate(counts.tolist()):
        if not 0 <= count <= objects:
            raise ValueError(f"problem {problem} has a count of {count}, but costs has room for 0 to {objects} objects")
        try:
            rows, columns = linear_sum_assignment(table[problem, :count])
        except ValueError:
            is_sound = (table[problem, :count] > -np.inf).all()
            cause = "no solution of finite cost" if is_sound else "a cost that is NaN or minus infinity"
            raise ValueError(f"problem {problem} has {cause}") from None
        found[problem, rows] = columns
    return torch.from_numpy(found)


def packed_on_host(costs: Tensor, counts: Sequence[int], groups: int) -> Tensor:
    """As the kernel's `solve_packed`, with the result on the CPU. Each of the `groups` of queries is matched alone."""
    from scipy.optimize import linear_sum_assignment

    table, (_, layers, queries) = costs.numpy(force=True), costs.shape
    found, size = np.full((layers, len(counts), queries), -1, np.int64), queries // groups
    table = table[..., : groups * size].reshape(len(table), layers * groups, size)
    for image, (first, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        own, numbers = found[:, image, : groups * size].reshape(layers, groups, size), np.arange(first, end)
        for place, problem in enumerate(table[first:end].swapaxes(0, 1)):
            if end - first < size:
                own[divmod(place, groups)][linear_sum_assignment(problem)[1]] = numbers
            else:  # the queries are the rows, as in DETR, so that ties fall the same way
                own[divmod(place, groups)] = numbers[linear_sum_assignment(problem.T)[1]]
    return torch.from_numpy(found)


def gpu_solver(costs: Tensor, queries: int, backend: str, *, is_packed: bool) -> Any:
    """The kernel's module, once the variant for these costs has been verified. None leaves the work to scipy."""
    if gpu.index_of(costs.device) is None and backend != "triton":
        return None
    if (kernel := backends.choose(backend, costs.device)).name != "triton":
        return None
    solver = importlib.import_module(".triton.matching", backends.__name__)
    variant = "linear assignment", costs.dtype, is_packed, solver.shape_of_a_block(queries)
    compare = partial(_compare, solver, kernel.device, costs.dtype, queries, is_packed)
    return solver if verify.verified(kernel, variant, compare, backend) else None


def _compare(solver: Any, device: torch.device, dtype: torch.dtype, queries: int, is_packed: bool) -> None:
    """The objects want the same few queries, so paths are long. Only total costs are compared, since there are ties."""
    counts, placed = [0, 7, 3], torch.tensor([[0, 7, 3], [0, 0, 7]], device=device)
    for seed, size in enumerate((queries, queries if queries > 512 else 5)):
        noise = torch.randint(-9, 9, (3, 8, size), generator=torch.Generator().manual_seed(seed))
        costs = (noise[:, 1:] + 9 * noise[:, :1]).to(dtype)
        if is_packed:
            costs = torch.cat((costs[1], costs[2, :3]))[:, None]
            results = solver.solve_packed(costs.to(device), *placed, 7, 1), packed_on_host(costs, counts, 1)
            costs = costs.permute(1, 2, 0).expand(3, -1, -1)
        else:
            results = solver.solve_padded(costs.to(device), placed[0])[0], _padded_on_host(costs, placed[0])
        found, expected = (result.cpu().view(3, -1, 1) for result in results)
        totals = [((costs.gather(2, at.clamp(min=0)).double() + 1000) * (at >= 0)).sum(1) for at in (found, expected)]
        if not torch.equal(*totals):
            raise FailedError("its matches cost more or less than scipy's")
