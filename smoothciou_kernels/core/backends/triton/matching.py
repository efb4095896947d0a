"""Linear assignment by shortest augmenting paths (Jonker and Volgenant), with one program for each problem.

The shorter side of a problem gives the rows, which are matched one by one. A row's potential is its matched cost less
that column's price, so only the columns carry state. It lies in memory, so no size needs another variant or spills.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launcher import kernel

INFINITY = tl.constexpr(float("inf"))
SHRINK = tl.constexpr(2.0**-12)  # exact, and leaves room for sums of the largest floats


@triton.jit
def relax(row: tl.tensor, layout: tl.tuple, state: tl.tuple, via: tl.tuple, IS_NEW: tl.constexpr) -> tl.tuple:
    """Shortens the paths by one row's costs, and returns the least open distance and its column.

    `via` is the row's column, and its distance less its potential. A NaN in a new row gives minus infinity.
    """
    lanes, columns, stride = layout
    prices, distances, origins = state
    origin, offset = via
    first, best, best_first = 0, tl.full(lanes.shape, INFINITY, offset.dtype), tl.zeros_like(lanes)
    tl.debug_barrier()
    while first < columns:
        column = tl.multiple_of(first, lanes.shape[0]) + lanes
        if stride == 1:  # the usual case, whose addresses are much cheaper
            cost = tl.load(row + first + lanes, lanes < columns - first, INFINITY)
        else:
            cost = tl.load(row + column * stride, column < columns, INFINITY)
        known = cost.to(best.dtype) * SHRINK - tl.load(prices + column)
        if IS_NEW:
            tl.store(origins + column, -1)
        else:
            through, known = known + offset, tl.load(distances + column)
            tl.store(origins + column, origin, through < known)
            known = tl.where(through < known, through, known)
        tl.store(distances + column, known)
        best_first = tl.where(known < best, first, best_first)
        best = tl.minimum(best, known, tl.PropagateNan.ALL) if IS_NEW else tl.where(known < best, known, best)
        first += lanes.shape[0]
    least = tl.min(tl.where(best == best, best, -INFINITY) if IS_NEW else best)
    tl.debug_barrier()
    return least, tl.min(tl.where(best == least, best_first + lanes, columns - 1))


@triton.jit
def free_equal(
    here: tl.tensor, least: tl.tensor, layout: tl.tuple, distances: tl.tensor, owners: tl.tensor
) -> tl.tensor:
    """A free column that is as near as `here` ends the search. Otherwise ties would lead it through every row."""
    lanes, columns, _ = layout
    first, free = 0, columns
    while (first < columns) & (free == columns):
        column = tl.multiple_of(first, lanes.shape[0]) + lanes
        free = tl.min(
            tl.where((tl.load(distances + column) == least) & (tl.load(owners + column) < 0), column, columns)
        )
        first += lanes.shape[0]
    return tl.where(free < columns, free, here)


@kernel(aligned=("numbers", "links"), registers=128)
def assignment_kernel(
    costs: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    numbers: tl.tensor,
    links: tl.tensor,
    found: tl.tensor,
    faults: tl.tensor,
    images: tl.int32,
    layers: tl.int32,
    groups: tl.int32,
    queries: tl.int32,
    most: tl.int32,
    chunks: tl.int32,
    CHUNK: tl.constexpr,
) -> None:
    """`origins` holds the column before each on its path. A closed one's distance is NaN, and kept in `finals`."""
    problem, size, lanes, width = tl.program_id(0).to(tl.int64), queries // groups, tl.arange(0, CHUNK), chunks * CHUNK
    place, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    image, layer, object_stride = place % images, place // images, layers.to(tl.int64) * queries
    given = tl.load(counts + image)
    count = tl.minimum(tl.maximum(given, 0), most).to(tl.int32)
    start = problem * most if starts is None else tl.load(starts + image)
    costs += start * object_stride + layer * queries + group * size
    swaps, rows, columns = count > size, tl.minimum(count, size), tl.maximum(count, size)
    row_stride, stride = tl.where(swaps, 1, object_stride), tl.where(swaps, object_stride, 1)
    prices, owners = numbers + 3 * problem * width, links + 2 * problem * width
    distances, finals, origins = prices + width, prices + 2 * width, owners + width
    layout, state = (lanes, columns, stride), (prices, distances, origins)

    first = 0
    while first < columns:
        tl.store(prices + tl.multiple_of(first, CHUNK) + lanes, 0.0)
        tl.store(owners + tl.multiple_of(first, CHUNK) + lanes, -1)
        first += CHUNK
    new, least = 0, tl.zeros((), prices.dtype.element_ty)
    while (new < rows) & (tl.abs(least) < INFINITY):
        least, here = relax(costs + new * row_stride, layout, state, (new, least), True)
        row = tl.load(owners + here, tl.abs(least) < INFINITY, -1)
        tl.debug_barrier()
        if row >= 0:
            while row >= 0:  # each step closes a column, so this ends
                tl.store(distances + here, float("nan"))
                tl.store(finals + here, least)
                cost, earlier = tl.load(costs + row * row_stride + here * stride).to(least.dtype), least
                offset = least - (cost * SHRINK - tl.load(prices + here))
                least, here = relax(costs + row * row_stride, layout, state, (here, offset), False)
                if least == earlier:
                    here = free_equal(here, least, layout, distances, owners)
                row = tl.load(owners + here, tl.abs(least) < INFINITY, -1)
                tl.debug_barrier()
            first = 0
            while first < columns:
                column = tl.multiple_of(first, CHUNK) + lanes
                distance = tl.load(distances + column)
                fall = tl.where(distance == distance, 0.0, tl.load(finals + column) - least)
                tl.store(prices + column, tl.load(prices + column) + fall)
                first += CHUNK
        while here >= 0:
            before = tl.load(origins + here)
            tl.store(owners + here, tl.load(owners + before, before >= 0, new))
            here = before
        new += 1

    tl.debug_barrier()
    first = 0
    while first < columns:
        column = tl.multiple_of(first, CHUNK) + lanes
        owner = tl.load(owners + column)
        its_object, query = tl.where(swaps, column, owner), tl.where(swaps, owner, column)
        if starts is None:
            tl.store(found + start + its_object, query, owner >= 0)
        else:
            tl.store(found + place.to(tl.int64) * queries + group * size + query, start + its_object, owner >= 0)
        first += CHUNK
    if faults is not None:
        tl.store(faults + problem, ~(tl.abs(least) < INFINITY) | (given != count))


def shape_of_a_block(queries: int) -> tuple[int, int]:
    """How many columns a program reads at once, and its warps. One warp needs no shared memory for a minimum."""
    return (128, 1) if queries <= 512 else (1024, 4)


def _launch(costs: Tensor, problems: int, groups: int, most: int, **arguments: Tensor | int | None) -> None:
    chunk, warps = shape_of_a_block(size := costs.shape[2] // groups)
    chunks = -(-max(size, most) // chunk)
    numbers = costs.new_empty(problems, 3, chunks * chunk, dtype=torch.promote_types(costs.dtype, torch.float32))
    links = costs.new_empty(problems, 2, chunks * chunk, dtype=torch.int32)
    arguments |= {"costs": costs, "numbers": numbers, "links": links}
    arguments |= {"groups": groups, "queries": costs.shape[2], "most": most, "chunks": chunks, "CHUNK": chunk}
    assignment_kernel(costs.device.index or 0, problems, warps, arguments)


def solve_padded(costs: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `costs` (problems, objects, queries): each object's query or -1, and whether each problem has a fault."""
    problems, most, _ = costs.shape
    found, faults = costs.new_full((problems, most), -1, dtype=torch.long), costs.new_empty(problems, dtype=torch.int8)
    _launch(costs, problems, 1, most, counts=counts, starts=None, found=found, faults=faults, images=problems, layers=1)
    return found, faults


def solve_packed(costs: Tensor, counts: Tensor, starts: Tensor, most: int, groups: int) -> Tensor:
    """For finite `costs` (all images' objects, layers, queries): each query's object or -1, by layer and image."""
    (_, layers, queries), images = costs.shape, len(counts)
    found = counts.new_full((layers, images, queries), -1)
    tensors = {"counts": counts, "starts": starts, "found": found, "faults": None}
    _launch(costs, layers * images * groups, groups, most, **tensors, images=images, layers=layers)
    return found
