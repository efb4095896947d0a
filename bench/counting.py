"""Counts the launches, host syncs and bytes that a piece of work on CPU tensors would cost on a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from smoothciou_kernels.core import compat
from smoothciou_kernels.detection.pytorch import geometry

from .measure import memory

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_local_scalar_dense"}
# How often each waits for the device. The last two read a least value, and then a size.
_SYNCS = dict.fromkeys(("_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "unique_consecutive"), 1)
_SYNCS |= {"masked_select": 1, "equal": 1, "bincount": 2, "repeat_interleave": 2}


class Counts(NamedTuple):
    launches: int  # the emulator's, and one for each PyTorch op that computes something
    syncs: int  # each time that the host waits for the device: for a value, for a size, or in a blocking copy
    allocated: int
    peak: int


def _on_host(value: Any) -> bool:
    return getattr(value, "stays_on_host", False)


def _placed(tensor: Any, on_host: bool) -> Tensor:
    tensor.stays_on_host = on_host
    return tensor


class _Counter(TorchDispatchMode):
    """A tensor counts as on the device, unless it comes from Python's data without a device, or from `.cpu()`."""

    launches = syncs = 0
    constructing = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = func(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if name == "lift_fresh":  # outside a constructor this is a list used as an index, or a number assigned
            self.syncs += not self.constructing and result.dim() > 0
        elif name == "scalar_tensor" or (tensors and all(map(_on_host, tensors))):
            for value in tree_leaves(result):
                if isinstance(value, Tensor):
                    _placed(value, on_host=True)
        else:
            self.launches += not (func.is_view or name in _NO_LAUNCH)
            self.syncs += sum(_on_host(value) and value.dim() > 0 for value in tensors)
            if kwargs.get("output_size") is None:
                self.syncs += _SYNCS.get(name, 0)
            if name.startswith("index") and isinstance(args[1], list):
                self.syncs += sum(index is not None and index.dtype == torch.bool for index in args[1])
        return result

    def constructor(self, construct: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(*args: Any, **kwargs: Any) -> Tensor:
            if isinstance(args[-1], Tensor):
                return construct(*args, **kwargs)
            with mock.patch.object(self, "constructing", True):
                tensor = construct(*args, **kwargs)
            like_a_device_tensor = isinstance(args[0], Tensor) and not _on_host(args[0])
            uploaded = like_a_device_tensor or kwargs.get("device") not in (None, "cpu")
            self.syncs += uploaded
            return _placed(tensor, on_host=not uploaded)

        return counted

    @contextlib.contextmanager
    def watching_copies(self) -> Iterator[None]:
        """On a CPU they reach no dispatcher."""
        to, tolist = Tensor.to, Tensor.tolist

        def upload(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            moved = to(tensor, *args, **kwargs)
            if not (_on_host(tensor) and any(isinstance(value, torch.device) for value in (*args, *kwargs.values()))):
                return moved
            self.syncs += not kwargs.get("non_blocking")
            return _placed(moved.view_as(moved), on_host=False)

        def download(tensor: Tensor) -> Tensor:
            self.syncs += not _on_host(tensor)
            return _placed(tensor.view_as(tensor), on_host=True)

        def as_list(tensor: Tensor) -> Any:
            # Our CPU backend reads a 0-d setting this way. A GPU's takes its address.
            return tolist(download(tensor) if tensor.dim() else tensor)

        constructors = {name: self.constructor(getattr(torch, name)) for name in ("tensor", "as_tensor", "from_numpy")}
        methods = {"to": upload, "cpu": download, "tolist": as_list, "new_tensor": self.constructor(Tensor.new_tensor)}
        with mock.patch.multiple(torch, **constructors), mock.patch.multiple(Tensor, **methods):  # type: ignore[call-overload]
            yield


def count(work: Callable[[], object], emulator: Any = None) -> Counts:
    """Runs `work` twice, and counts the second. Give the emulator if its launches are among them."""
    with mock.patch.object(geometry, "works_in_cache", lambda _: False):
        used = memory(work, torch.device("cpu"))
        before, counter = emulator.launches if emulator else 0, _Counter()
        # The counter is hidden from the op, which would take its route for tracers.
        with counter, counter.watching_copies(), mock.patch.object(compat, "_dispatch_modes", int):
            work()
    launches = counter.launches + (emulator.launches - before if emulator else 0)
    return Counts(launches, counter.syncs, used.allocated, used.peak)
