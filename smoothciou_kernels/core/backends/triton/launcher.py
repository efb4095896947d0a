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
from ..layout import SURELY_ALLOCATED, address_of, readable

Values = tuple[Any, ...]
# Launches a compiled variant, given the blocks, the GPU and the arguments as addresses. It says whether it could.
DirectLaunch = Callable[[int, int, Values], bool]
MAX_BLOCKS = 2**31 - 1  # along the x axis of a CUDA grid. The other axes end at 65,535, so no kernel uses them.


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
def number_parts(value: float) -> tuple[float, float]:
    """Triton passes a float in a tuple as float32, so what that rounds away goes beside it."""
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return rounded, value - rounded


def _parts(value: float | Tensor) -> tuple[Any, ...]:
    return (readable(value),) if isinstance(value, Tensor) else number_parts(value)


def _getter(names: Sequence[str]) -> Callable[[Mapping[str, Any]], Values]:
    """`itemgetter` gives a tuple only for two names or more."""
    return operator.itemgetter(*names) if len(names) > 1 else lambda found: tuple([found[name] for name in names])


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
        groups = self.pointers, self.tuples, self.numbers, self.constants
        self.tensors_of, self.tuples_of, self.numbers_of, self.constants_of = map(_getter, groups)
        self.aligned = [self.pointers.index(name) for name in aligned]
        self.function = triton.jit(
            function,
            do_not_specialize=self.numbers,
            do_not_specialize_on_alignment=[name for name in self.pointers if name not in aligned],
        )
        self.options = options
        self.tokens: dict[Values, object] = {}  # each stands for one set of constants
        self.last_constants: tuple[Any, object] = None, None
        self.variants: dict[Values, DirectLaunch | None] = {}  # None where only Triton can launch it

    def __call__(self, index: int, blocks: int, warps: int, arguments: Mapping[str, Any]) -> None:
        """Launches on the current stream of the GPU `index`. It takes the arguments that it names, and no others."""
        tensors, tuples, numbers = self.tensors_of(arguments), self.tuples_of(arguments), self.numbers_of(arguments)
        self.launch(index, blocks, warps, tensors, tuples, numbers, self.constants_of(arguments))

    def launch(
        self, index: int, blocks: int, warps: int, tensors: Values, tuples: Values, numbers: Values, constants: Values
    ) -> DirectLaunch | None:
        """The same, with each group of arguments in the kernel's order. It returns the variant for aligned tensors."""
        if blocks > MAX_BLOCKS:
            raise ValueError(f"this input needs {blocks:,} blocks, and a GPU launches at most {MAX_BLOCKS:,}")
        if not INTERPRETED and compat.current_device() != index:
            with torch.cuda.device(index):
                return self.launch(index, blocks, warps, tensors, tuples, numbers, constants)
        last, token = self.last_constants
        if constants != last:  # comparing is much quicker than hashing a Triton function
            token = self.tokens.setdefault(constants, object())
            self.last_constants = constants, token
        key: list[Any] = [index, warps, token]
        values: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                values.append(0)
            else:
                address = tensor.data_ptr()
                key.append(tensor.dtype)
                values.append(address if address >= SURELY_ALLOCATED else address_of(tensor))
        is_aligned = True
        for place in self.aligned:
            if values[place] & 15:
                key.append(place)
                is_aligned = False
        for members in tuples:
            parts: list[Values] = []
            for member in members:
                if type(member) is float:
                    key.append(float)
                    parts.append(number_parts(member))
                else:
                    member = readable(member)
                    tensors, address = (*tensors, member), address_of(member)  # a copy must outlive the launch
                    key.append((member.dtype, not address & 15))  # in a tuple, Triton always notes the alignment
                    parts.append((address,))
            key.append(len(parts))
            values.append(tuple(parts))
        direct = self.variants.get(found := tuple(key))
        if not (direct and direct(blocks, index, (*values, *numbers, *constants))):
            given = (*tensors[: len(self.pointers)], *tuples, *numbers, *constants)
            self.through_triton(found, blocks, warps, dict(zip(self.names, given, strict=True)))
            direct = self.variants.get(found)
        return direct if is_aligned else None

    def through_triton(self, key: tuple[Any, ...], blocks: int, warps: int, arguments: Mapping[str, Any]) -> None:
        """Triton's own launch, which compiles a new variant."""
        if INTERPRETED:
            self._interpret(blocks, arguments)
        elif key in self.variants:
            self.function[blocks,](**self.for_triton(warps, arguments))
        else:
            variant = compat.triton_first_launch(lambda: self.function[blocks,](**self.for_triton(warps, arguments)))
            self.variants[key] = compat.triton_launch_of(variant)

    def for_triton(self, warps: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of Triton's own launch."""
        tuples = {name: tuple(map(_parts, arguments[name])) for name in self.tuples}
        return {**arguments, **tuples, "num_warps": warps, **self.options}

    def _interpret(self, blocks: int, arguments: Mapping[str, Any]) -> None:
        """The interpreter rounds to bfloat16 wrongly, so it writes such a gradient in float32, and torch rounds it."""
        grads = {name: arguments[name] for name in self.pointers if name.startswith("grad_")}
        wide = {name: grad.float() for name, grad in grads.items() if grad is not None and grad.dtype is torch.bfloat16}
        with np.errstate(all="ignore"):
            self.function[blocks,](**self.for_triton(1, {**arguments, **wide}))
        for name, written in wide.items():
            grads[name].copy_(written)


def kernel(
    aligned: Sequence[str] = (), fuse_multiply_add: bool = True, registers: int | None = None
) -> Callable[[Callable[..., None]], Launcher]:
    """Told how many `registers` a thread may have, NVIDIA's assembler stops spilling a few to fit in more blocks."""
    options: dict[str, Any] = {"enable_fp_fusion": fuse_multiply_add}
    options |= {"maxnreg": registers} if registers and not torch.version.hip else {}
    return lambda function: Launcher(function, aligned, options)
