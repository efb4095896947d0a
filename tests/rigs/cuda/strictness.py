"""Raises the errors, and makes the waits, that one of torch's ops would on a GPU.

Where it can, it calls torch's real CUDA kernel with its launches dropped, so that the errors are torch's own.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import runtime

_INDEXES = ("aten::index.", "aten::_index_put")
_READS_A_SIZE = re.compile(
    r"aten::(nonzero$|nonzero\.|_?unique|masked_select|bincount|repeat_interleave|equal)|torchvision::nms"
)
_READS_A_LEAST_VALUE_TOO = ("aten::bincount", "aten::repeat_interleave")
_CALLS_A_LIBRARY = re.compile(r"aten::(_?(add|b|badd|addb)?m[mv]\b|conv|dot|_?linalg)")
_CALLERS_FAULT = re.compile(
    r"same device|on (cpu|cuda)|device type|deterministic|not implemented for|CPU tensor|CUDA tensor", re.IGNORECASE
)
_accepted = set()


class _Thread(threading.local):
    in_dry_run = False


thread = _Thread()


@contextlib.contextmanager
def _dry_run(count_waits: bool) -> Iterator[None]:
    debug_mode = torch.cuda.get_sync_debug_mode()
    silence = debug_mode and not count_waits
    if silence:
        torch.cuda.set_sync_debug_mode(0)
    thread.in_dry_run = True
    runtime.library.set_thread_mode(True, not count_waits)
    try:
        yield
    finally:
        thread.in_dry_run = False
        runtime.library.set_thread_mode(False, False)
        if silence:
            torch.cuda.set_sync_debug_mode(debug_mode)


def _check_one_device(name: str, tensors: list[Tensor]) -> None:
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(devices)}")


def _check_indexing(name: str, tensor: Tensor, indices: list[Tensor | None], values: Tensor | None = None) -> None:
    """By hand, since a dry run would index with garbage."""
    indices = [index for index in indices if index is not None]
    if any(index.is_cuda and index.device != tensor.device for index in indices):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({tensor.device})"
        )
    if values is not None and values.numel() != 1:
        _check_one_device(name, [tensor, values])
    for index in indices:
        if index.is_cpu or index.dtype == torch.bool:  # an upload, or a count of the true values
            torch.cuda.current_stream(tensor.device).synchronize()


def _check_by_dry_run(name: str, cuda_kernel: Callable, args: tuple, kwargs: dict, tensors: list[Tensor]) -> None:
    """Once for each mix of devices and dtypes, and on copies, since the kernel may write."""
    operands = [(tensor.device, tensor.dtype, tensor.dim() == 0) for tensor in tensors]
    generators = [value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    key = (name, torch.are_deterministic_algorithms_enabled(), *operands, *generators)
    if key in _accepted:
        return
    _accepted.add(key)  # already now: in deterministic mode a copy is filled first, which comes back here
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    try:
        with _dry_run(count_waits=False):
            cuda_kernel(*args, **kwargs)
    except Exception as error:  # with its launches dropped, a kernel may also trip over its own garbage
        if _CALLERS_FAULT.search(str(error).split("\n")[0]):
            _accepted.discard(key)
            raise


def check(name: str, cuda_kernel: Callable, args: tuple, kwargs: dict, tensors: list[Tensor]) -> None:
    if name == "aten::copy_":
        if args[0].device != args[1].device:
            with _dry_run(count_waits=True):
                cuda_kernel(*args, **kwargs)
    elif name.startswith(_INDEXES):
        _check_indexing(name, *args[:3])
    elif _READS_A_SIZE.match(name):
        _check_one_device(name, tensors)
        if not kwargs.get("output_size"):
            for _ in range(2 if name.startswith(_READS_A_LEAST_VALUE_TOO) else 1):
                torch.cuda.current_stream(tensors[0].device).synchronize()
    elif _CALLS_A_LIBRARY.match(name):
        _check_one_device(name, tensors)
    else:
        _check_by_dry_run(name, cuda_kernel, args, kwargs, tensors)
