"""Launches Triton kernels without Triton's own per-call search for the compiled variant."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import gpu

_KNOBS = triton.knobs.runtime
INTERPRETED = bool(_KNOBS.interpret)
# There Triton also specialises on the size of each storage, so it must pick the variant itself.
_ON_ROCM = torch.version.hip is not None


class Launcher:
    """A kernel whose parameters are pointers, then typed numbers, then constants.

    Triton is told to specialise on nothing but the pointers' dtypes, the constants, and the alignment of the
    `aligned` pointers. So those alone pick the variant, and a new size never compiles.
    """

    def __init__(self, function: Callable[..., None], aligned: Sequence[str], fuse_multiply_add: bool) -> None:
        parameters = inspect.signature(function).parameters
        pointers = [name for name, parameter in parameters.items() if parameter.annotation is tl.tensor]
        numbers = [name for name, parameter in parameters.items() if isinstance(parameter.annotation, tl.dtype)]
        self.aligned = [pointers.index(name) for name in aligned]
        self.function = triton.jit(
            function,
            do_not_specialize=numbers,
            do_not_specialize_on_alignment=[name for name in pointers if name not in aligned],
        )
        self.fuse_multiply_add = fuse_multiply_add
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        index: int,
        grid: tuple[int, int, int],
        warps: int,
        pointers: tuple[Tensor | None, ...],
        numbers: tuple[float, ...],
        constants: tuple[Any, ...],
    ) -> None:
        """Launches on the current stream of the GPU `index`."""
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self.function[grid](*pointers, *numbers, *constants)
            return
        if gpu.current_device() != index:
            with torch.cuda.device(index):
                self(index, grid, warps, pointers, numbers, constants)
            return
        dtypes = [None if pointer is None else pointer.dtype for pointer in pointers]
        addresses = [0 if pointer is None else pointer.data_ptr() for pointer in pointers]
        key = (index, warps, constants, *dtypes, *[at for at in self.aligned if addresses[at] % 16])
        variant, hook = self.variants.get(key), _KNOBS.launch_enter_hook
        if variant is None or _ON_ROCM or getattr(hook, "calls", hook):  # a hook is a profiler's
            self.variants[key] = self.function[grid](
                *pointers, *numbers, *constants, num_warps=warps, enable_fp_fusion=self.fuse_multiply_add
            )
        else:
            stream, unhooked = gpu.current_stream(index), (None, None, None)
            variant.run(
                *grid, stream, variant.function, variant.packed_metadata, *unhooked, *addresses, *numbers, *constants
            )


def kernel(aligned: Sequence[str] = (), fuse_multiply_add: bool = True) -> Callable[[Callable[..., None]], Launcher]:
    return lambda function: Launcher(function, aligned, fuse_multiply_add)
