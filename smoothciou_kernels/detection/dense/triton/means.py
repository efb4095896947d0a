"""What the mask, keypoint and semantic losses share. Each is a mean over what the programs of one kernel add up.

Forward, a program writes one row of `partials`: each term's sum, and then each term's count. Backward, the same
kernel is launched with `upstream`, and writes the gradients.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core import compat
from ....core.backends.layout import readable
from ....core.backends.triton.launcher import Launcher, kernel
from ..arguments import refuse_second_derivative
from .layout import SUMMED_AT_ONCE, allocator, launch

Arguments = dict[str, Any]
# The polynomial that meets log1p(x) / x at Chebyshev's points, with the highest power first.
_LOG1P = np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 8, [0, 1]).convert(
    kind=np.polynomial.Polynomial
)
LOG1P = tl.constexpr(tuple(_LOG1P.coef[::-1].astype(np.float32).tolist()))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x from 0 to 1, to a relative 2e-7. It takes a third of a logarithm's instructions, and keeps a tiny x."""
    series = tl.full(x.shape, list(LOG1P)[0], tl.float32)  # noqa: RUF015  (Triton 3.3 cannot index a constant tuple)
    for power in tl.static_range(1, len(LOG1P)):
        series = tl.fma(series, x, tl.full(x.shape, list(LOG1P)[power], tl.float32))
    return x * series


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def cross_entropy(logit: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Binary. Written like this, a confident right answer is no small difference of two large numbers."""
    return softplus(-tl.abs(logit)) + logit * tl.where(logit > 0, 1 - wanted, -wanted)


@triton.jit
def column_sums(partials: tl.tensor, blocks: tl.tensor, COLUMNS: tl.constexpr, SUMMED: tl.constexpr) -> tl.tensor:
    """Always in the same order, so that a result repeats bit for bit."""
    column, sums = tl.arange(0, COLUMNS)[None, :], tl.zeros((SUMMED, COLUMNS), tl.float32)
    first = 0
    while first < blocks:
        block = first + tl.arange(0, SUMMED)[:, None]
        sums += tl.load(partials + COLUMNS * block + column, mask=block < blocks, other=0.0)
        first += SUMMED
    return tl.sum(sums, 0)


@kernel()
def mean_kernel(
    partials: tl.tensor,
    means: tl.tensor,
    factors: tl.tensor,
    programs: tl.int32,
    terms: tl.int32,
    first_gain: tl.float32,
    second_gain: tl.float32,
    WIDTH: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """Writes each term's mean, and for backward the factor that its sum was multiplied by."""
    column, totals = tl.arange(0, WIDTH), column_sums(partials, programs, WIDTH, SUMMED)
    for term in tl.static_range(WIDTH // 2):
        count = tl.sum(tl.where(column == WIDTH // 2 + term, totals, 0.0))
        factor = (first_gain if term == 0 else second_gain if term == 1 else 1.0) / tl.maximum(count, 1.0)
        tl.store(factors + term, factor, mask=term < terms)
        tl.store(means + term, tl.sum(tl.where(column == term, totals, 0.0)) * factor, mask=term < terms)


def means_of(summing: Launcher, tensors: Arguments, numbers: Arguments, like: Tensor, *gains: float) -> Tensor:
    """Launches `summing` forward, and adds "factors" to `tensors`. One term gives a 0-d result.

    `numbers` says how many "programs" and "terms" there are. A third term has no gain.
    """
    empty, programs, terms = allocator(like), numbers["programs"], numbers["terms"]
    width, shape, strides = (2, (), ()) if terms == 1 else (8, (terms,), (1,))
    means, tensors["factors"] = empty(shape, strides, torch.float32), empty(shape, strides, torch.float32)
    arguments = {
        **tensors,
        **numbers,
        "upstream": None,
        "partials": empty((programs, width), (width, 1), torch.float32),
        "means": means,
        "first_gain": gains[0],
        "second_gain": gains[-1],
        "WIDTH": width,
        "SUMMED": SUMMED_AT_ONCE,
    }
    if programs:
        launch(summing, arguments, programs, numbers.get("warps", 4))
    launch(mean_kernel, arguments, 1, warps=8)
    return means


def save(ctx: Any, tensors: Arguments, numbers: Arguments) -> None:
    ctx.save_for_backward(*tensors.values())
    ctx.names, ctx.numbers = tuple(tensors), numbers


def backward_arguments(ctx: Any, upstream: Tensor) -> Arguments:
    refuse_second_derivative()
    saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    return {**saved, **ctx.numbers, "upstream": readable(upstream), "partials": None}


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, which refuses torch.func, but quicker where that is not at work."""
    quick = compat.quick_apply(function)
    return lambda *inputs: (function.apply if compat.is_transformed() else quick)(*inputs)
