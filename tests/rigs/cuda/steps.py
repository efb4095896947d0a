"""Times the host's part of a whole training step, which `only_the_host` alone cannot run.

A step reads values and sizes back from the device, and calls cuDNN and cuBLAS. So a first run notes what it read and
what those libraries returned. The timed runs get the notes, and for a library's call a fresh tensor of the noted shape.
"""

import contextlib
import ctypes
import functools
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import operators, runtime
from .timing import only_the_host

LIBRARY = ("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "dot", "addmv_")
SIZED_BY_VALUES = ("_unique2", "bincount")
# A convolution, or a larger product in half precision, gets noise as its result. That saves minutes.
_MOST_MULTIPLICATIONS = 2**24
_torch_launches = ctypes.c_long.in_dll(runtime.library, "torch_launches")


class HostTimes(NamedTuple):
    seconds: list[float]  # of the process, for each round
    kernels: int  # that torch's own CUDA code launches, and one for each call of a library


@contextlib.contextmanager
def _overridden(kernels: Mapping[str, Callable]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CUDA", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def _reading(read: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Each value that the host takes from the device comes from `read`, which gets a key and the real way."""

    def through(name: str) -> Callable:
        real = getattr(Tensor, name)
        return lambda t, *more: read(name, lambda: real(t, *more)) if t.is_cuda else real(t, *more)

    with (
        _overridden({"_local_scalar_dense": lambda t: read(t.dtype, lambda: operators._on_host(t).item())}),
        mock.patch.multiple(Tensor, tolist=through("tolist"), cpu=through("cpu")),
    ):
        yield


def _masks_counted(name: str, args: tuple) -> list[Tensor]:
    """The masks of which this op calls `nonzero` on a GPU."""
    if not name.startswith(("aten::index.", "aten::_index_put")):
        return [args[0]] * (name == "aten::nonzero")
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.is_cuda and index.dtype == torch.bool]
    is_fill = "put" in name and len(indices) == 1 and args[2].numel() == 1 and args[2].is_cpu and not any(args[3:4])
    return [] if is_fill else masks


def _notes_of(step: Callable[[], object]) -> dict[Any, list]:
    notes, run = defaultdict(list), operators._run_on_host

    def read(key: Any, real: Callable[[], Any]) -> Any:
        notes[key].append(value := real())
        return value

    def run_and_note(name: str, op: Any, args: tuple, kwargs: dict, device: torch.device) -> Any:
        for mask in _masks_counted(name, args):
            notes["nonzero", mask.shape].append(operators._on_host(mask).nonzero().to(device))
        short = name.removeprefix("aten::").partition(".")[0]
        is_large = short in LIBRARY[2:6] and args[-2].numel() * args[-1].shape[-1] > _MOST_MULTIPLICATIONS
        if (is_large and args[-1].dtype is not torch.float32) or short in LIBRARY[:2]:
            shapes = op.overloadpacket.default(
                *tree_map_only(Tensor, lambda t: torch.empty_like(t, device="meta"), args)
            )
            result = tree_map_only(Tensor, lambda t: torch.empty_like(t, device=device), shapes)
            tree_map_only(Tensor, lambda t: operators._on_host(t).copy_(0.1 * torch.randn(t.shape)), result)
        else:
            result = run(name, op, args, kwargs, device)
        if short in LIBRARY:
            made = result if isinstance(result, tuple) else [result]
            notes[short].append([t if t is None else (t.shape, t.stride(), t.dtype) for t in made])
        elif short in SIZED_BY_VALUES:
            notes[short].append(result)
        return result

    with mock.patch.object(operators, "_run_on_host", run_and_note), _reading(read):
        for _ in range(2):  # the first also verifies our kernels
            notes.clear()
            torch.manual_seed(0)
            step()
    return notes


def _replayed(step: Callable[[], object], notes: Mapping[Any, list]) -> float:
    queues = {key: iter(values) for key, values in notes.items()}

    def library_call(name: str, *_: Any, **__: Any) -> Any:
        made = [t and torch.empty_strided(t[0], t[1], dtype=t[2], device="cuda") for t in next(queues[name])]
        _torch_launches.value += 1
        return made[0] if len(made) == 1 else tuple(made)

    stubs = {name: functools.partial(library_call, name) for name in LIBRARY}
    stubs["nonzero"] = lambda mask: next(queues["nonzero", mask.shape]).detach()
    for name in SIZED_BY_VALUES:
        stubs[name] = lambda *_, name=name, **__: tree_map_only(Tensor, Tensor.detach, next(queues[name]))
    torch.manual_seed(0)
    with _overridden(stubs), _reading(lambda key, _: next(queues[key])):
        start = time.process_time()
        step()
        return time.process_time() - start


def host_times(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, HostTimes]:
    """The steps take turns. Each may read from the device by `item`, `tolist`, `cpu`, masks and SIZED_BY_VALUES."""
    notes = {name: _notes_of(step) for name, step in steps.items()}
    seconds, kernels = defaultdict(list), {}
    with only_the_host():
        for _ in range(rounds + 2):
            for name, step in steps.items():
                before = _torch_launches.value
                seconds[name].append(_replayed(step, notes[name]))
                kernels[name] = _torch_launches.value - before
    return {name: HostTimes(seconds[name][2:], kernels[name]) for name in steps}
