"""Launches Triton kernels by their parameters' names, without Triton's per-call search for the compiled variant."""

import contextlib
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
from ..layout import SURELY_ALLOCATED, address_of

Grid = tuple[int, int, int]


@triton.jit
def scalar(parts: tl.tuple, REAL: tl.constexpr) -> tl.tensor:
    """One member of a kernel's `tl.tuple` parameter: a pointer, or two parts of a number."""
    if len(parts) == 1:
        value = tl.load(parts[0]).to(REAL)
    elif REAL == tl.float64:  # noqa: SIM300  (the other way round it is never true in Triton 3.3)
        value = tl.full((), parts[0], REAL) + tl.full((), parts[1], REAL)
    else:
        value = tl.full((), parts[0], REAL)
    return value


@triton.jit
def scalars(members: tl.tuple, REAL: tl.constexpr) -> tl.tuple:
    values = ()
    for place in tl.static_range(len(members)):
        values = values + (scalar(members[place], REAL),)  # type: ignore[assignment]  # noqa: RUF005
    return values


INTERPRETED = compat.triton_is_interpreted(scalar)


@functools.lru_cache(256)
def _number_parts(value: float) -> tuple[float, float]:
    """Triton passes a float in a tuple as float32, so what that rounds away goes beside it."""
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return rounded, value - rounded


def _parts(value: float | Tensor) -> tuple[Any, ...]:
    if not isinstance(value, Tensor):
        return _number_parts(value)
    address_of(value)
    return (value.resolve_neg(),)


def _specialisation(member: float | Tensor) -> Any:
    """In a tuple Triton always notes a pointer's alignment. It changes nothing in the load of one value."""
    return (member.dtype, member.data_ptr() % 16 == 0) if isinstance(member, Tensor) else None


class Replay:
    """Launches a compiled variant again, on other arguments of the same types. A number that is left out is 0."""

    def __init__(self, launch: Callable[..., bool], index: int, values: dict[str, Any], aligned: Sequence[str]) -> None:
        self.launch, self.index, self.values, self.aligned = launch, index, values, aligned

    def __call__(
        self, grid: Grid, tensors: Mapping[str, Tensor], tuples: Mapping[str, Any], numbers: dict[str, Any]
    ) -> bool:
        """Says whether it could. Its GPU must be the current one."""
        values = self.values | numbers
        for name, tensor in tensors.items():
            values[name] = address = tensor.data_ptr()
            if address < SURELY_ALLOCATED:
                address_of(tensor)
            if address % 16 and name in self.aligned:
                return False
        for name, members in tuples.items():
            parts: tuple[Any, ...] = ()
            for member in members:
                if isinstance(member, float):
                    parts += (_number_parts(member),)
                elif member.is_neg():
                    return False
                else:
                    parts += ((address_of(member),),)
            values[name] = parts
        return self.launch(grid, compat.current_stream(self.index), values.values())


class Launcher:
    """A kernel whose parameters are, in this order:

    - `tl.tensor`: a tensor, or None;
    - `tl.tuple`: a sequence of floats and 0-d tensors, which the kernel reads with `scalar` or `scalars`;
    - typed numbers, such as `tl.int64`;
    - `tl.constexpr`.

    Triton is told to specialise on nothing but the tensors' dtypes, the constants, and the alignment of the `aligned`
    tensors. So those alone pick the variant, and a new size or number never compiles.
    """

    def __init__(self, function: Callable[..., None], aligned: Sequence[str], options: dict[str, Any]) -> None:
        types = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        self.pointers, self.tuples, self.constants = (
            [name for name, found in types.items() if found is wanted] for wanted in (tl.tensor, tl.tuple, tl.constexpr)
        )
        self.names, self.numbers = list(types), [name for name, found in types.items() if isinstance(found, tl.dtype)]
        assert self.names == [*self.pointers, *self.tuples, *self.numbers, *self.constants]
        self.constants_of, self.aligned = operator.itemgetter(*self.constants), aligned
        self.function = triton.jit(
            function,
            do_not_specialize=self.numbers,
            do_not_specialize_on_alignment=[name for name in self.pointers if name not in aligned],
        )
        self.options = options
        self.variants: dict[tuple[Any, ...], Replay | None] = {}

    def __call__(self, index: int, grid: Grid, warps: int, arguments: Mapping[str, Any]) -> Replay | None:
        """Launches on the current stream of the GPU `index`. A caller that knows the variant may keep the result."""
        if INTERPRETED:
            self._interpret(grid, arguments)
            return None
        if compat.current_device() != index:
            with torch.cuda.device(index):
                return self(index, grid, warps, arguments)
        tensors = {name: tensor for name in self.pointers if (tensor := arguments[name]) is not None}
        tuples = {name: arguments[name] for name in self.tuples}
        aligned = tuple([name for name in self.aligned if name in tensors and tensors[name].data_ptr() % 16 == 0])
        key = [index, warps, self.constants_of(arguments), aligned, *tensors]
        key += [tensor.dtype for tensor in tensors.values()]
        key += [tuple(map(_specialisation, members)) for members in tuples.values()]
        numbers = {name: arguments[name] for name in self.numbers}
        known = self.variants.get(found := tuple(key))
        if not (known and known(grid, tensors, tuples, numbers)):
            for tensor in tensors.values():
                address_of(tensor)
            with contextlib.nullcontext() if found in self.variants else compat.triton_compiling():
                variant = self.function[grid](**self.for_triton(warps, arguments))
            launch = None if known else compat.triton_launch_of(variant)
            values = dict.fromkeys(self.names, 0) | {name: arguments[name] for name in self.constants}
            known = self.variants[found] = Replay(launch, index, values, aligned) if launch else known
        # A variant for misaligned tensors would serve aligned ones too, but more slowly.
        is_usual = all(name in aligned for name in self.aligned if name in tensors)
        return known if is_usual else None

    def for_triton(self, warps: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of Triton's own launch."""
        tuples = {name: tuple(map(_parts, arguments[name])) for name in self.tuples}
        return {**arguments, **tuples, "num_warps": warps, **self.options}

    def _interpret(self, grid: Grid, arguments: Mapping[str, Any]) -> None:
        """The interpreter rounds to bfloat16 wrongly, so it writes such a gradient in float32, and torch rounds it."""
        grads = {name: arguments[name] for name in self.pointers if name.startswith("grad_")}
        wide = {name: grad.float() for name, grad in grads.items() if grad is not None and grad.dtype is torch.bfloat16}
        with np.errstate(all="ignore"):
            self.function[grid](**self.for_triton(1, {**arguments, **wide}))
        for name, written in wide.items():
            grads[name].copy_(written)


def kernel(
    aligned: Sequence[str] = (), fuse_multiply_add: bool = True, registers: int | None = None
) -> Callable[[Callable[..., None]], Launcher]:
    """Told how many `registers` a thread may have, NVIDIA's assembler stops spilling a few to fit in more blocks."""
    options: dict[str, Any] = {"enable_fp_fusion": fuse_multiply_add}
    options |= {"maxnreg": registers} if registers and not torch.version.hip else {}
    return lambda function: Launcher(function, aligned, options)
