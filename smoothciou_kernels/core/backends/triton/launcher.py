"""Launches Triton kernels by their parameters' names, without Triton's per-call search for the compiled variant."""

import functools
import inspect
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import compat
from ..layout import address_of

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


@triton.jit
def scalar(parts: tl.tuple, REAL: tl.constexpr) -> tl.tensor:
    """One member of a kernel's `tl.tuple` parameter."""
    if parts[0] is not None:
        value = tl.load(parts[0]).to(REAL)
    elif tl.float64 == REAL:
        value = tl.full((), parts[1], REAL) + tl.full((), parts[2], REAL)
    else:
        value = tl.full((), parts[1], REAL)
    return value


@triton.jit
def scalars(members: tl.tuple, REAL: tl.constexpr) -> tl.tuple:
    values = ()
    for place in tl.static_range(len(members)):
        values = values + (scalar(members[place], REAL),)  # noqa: RUF005
    return values


INTERPRETED = compat.triton_is_interpreted(scalar)


@functools.lru_cache(256)
def _number_parts(value: float) -> tuple[None, float, float]:
    """Triton passes a float in a tuple as float32, so what that rounds away goes beside it."""
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return None, rounded, value - rounded


def _parts(value: float | Tensor) -> tuple[Any, float, float]:
    return (value.resolve_neg(), 0.0, 0.0) if isinstance(value, Tensor) else _number_parts(value)


def _getter(names: Sequence[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda arguments: tuple([arguments[name] for name in names])


class Launcher:
    """A kernel whose parameters are, in this order:

    - `tl.tensor`: a tensor, or None;
    - `tl.tuple`: a sequence of floats and 0-d tensors, which the kernel reads with `scalar` or `scalars`;
    - typed numbers, such as `tl.int64`;
    - `tl.constexpr`.

    Triton is told to specialise on nothing but the tensors' dtypes, the constants, and the alignment of the `aligned`
    tensors. So those alone pick the variant, and a new size or number never compiles.
    """

    def __init__(self, function: Callable[..., None], aligned: Sequence[str], fuse_multiply_add: bool) -> None:
        types = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        self.pointers, self.tuples, constants = (
            [name for name, found in types.items() if found is wanted] for wanted in (tl.tensor, tl.tuple, tl.constexpr)
        )
        numbers = [name for name, found in types.items() if isinstance(found, tl.dtype)]
        assert list(types) == [*self.pointers, *self.tuples, *numbers, *constants]
        self.pointers_of, self.numbers_of, self.constants_of = map(_getter, (self.pointers, numbers, constants))
        self.aligned = [self.pointers.index(name) for name in aligned]
        self.function = triton.jit(
            function,
            do_not_specialize=numbers,
            do_not_specialize_on_alignment=[name for name in self.pointers if name not in aligned],
        )
        self.fuse_multiply_add = fuse_multiply_add
        self.variants: dict[tuple[Any, ...], Callable[..., bool] | None] = {}

    def __call__(self, index: int, grid: tuple[int, int, int], warps: int, arguments: Mapping[str, Any]) -> None:
        """Launches on the current stream of the GPU `index`."""
        if INTERPRETED:
            return self._interpret(grid, arguments)
        if compat.current_device() != index:
            with torch.cuda.device(index):
                return self(index, grid, warps, arguments)
        constants = self.constants_of(arguments)
        key, values = [index, warps, constants], []
        for tensor in self.pointers_of(arguments):
            if tensor is None:
                key.append(None)
                values.append(0)
            else:
                key.append(tensor.dtype)
                values.append(address_of(tensor))
        for place in self.aligned:
            key.append(values[place] % 16 == 0)
        alive = []
        for name in self.tuples:
            members = []
            for value in arguments[name]:
                if type(value) is float:
                    key.append(None)
                    members.append(_number_parts(value))
                else:
                    alive.append(value := value.resolve_neg())
                    members.append((address := address_of(value), 0.0, 0.0))
                    key.append((value.dtype, address % 16 == 0))  # in a tuple, Triton always looks at that
            key.append(name)
            values.append(tuple(members))
        launch = self.variants.get(found := tuple(key))
        if not (
            launch and launch(grid, compat.current_stream(index), (*values, *self.numbers_of(arguments), *constants))
        ):
            variant = self.function[grid](**self.for_triton(warps, arguments))
            self.variants[found] = launch or compat.triton_launch_of(variant, VERSION)
        return None

    def for_triton(self, warps: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of Triton's own launch."""
        tuples = {name: tuple(map(_parts, arguments[name])) for name in self.tuples}
        return {**arguments, **tuples, "num_warps": warps, "enable_fp_fusion": self.fuse_multiply_add}

    def _interpret(self, grid: tuple[int, int, int], arguments: Mapping[str, Any]) -> None:
        """The interpreter rounds to bfloat16 wrongly, so it writes such a gradient in float32, and torch rounds it."""
        grads = {name: arguments[name] for name in self.pointers if name.startswith("grad_")}
        wide = {name: grad.float() for name, grad in grads.items() if grad is not None and grad.dtype is torch.bfloat16}
        with np.errstate(all="ignore"):
            self.function[grid](**self.for_triton(1, {**arguments, **wide}))
        for name, written in wide.items():
            grads[name].copy_(written)


def kernel(aligned: Sequence[str] = (), fuse_multiply_add: bool = True) -> Callable[[Callable[..., None]], Launcher]:
    return lambda function: Launcher(function, aligned, fuse_multiply_add)
