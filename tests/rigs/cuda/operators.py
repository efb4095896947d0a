"""Replaces each of torch's CUDA kernels with its CPU kernel, which works on the same memory."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchvision  # noqa: F401  (its ops must be registered before they can be replaced)
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import graphs, strictness

CPU = torch.device("cpu")
_LAUNCHES_NOTHING = re.compile(
    r"aten::(empty|resize_|set_|record_stream|is_set_to|is_pinned|_local_scalar_dense|_efficientzero)"
)
# These have no CUDA kernel of their own, but reach one without the dispatcher.
_COMPOSITES = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_libraries: dict[str, torch.library.Library] = {}
launches = 0


def _on_host(value: Any) -> Any:
    """An argument for the CPU kernel. A tensor keeps its memory."""
    if isinstance(value, Tensor) and value.is_cuda:
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device=CPU)
        storage = value.untyped_storage()
        same_memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        view = torch.empty(0, dtype=value.dtype, device=CPU)
        view.set_(same_memory, value.storage_offset(), value.shape, value.stride())
        torch._C._set_neg(view, value.is_neg())
        return view
    if isinstance(value, torch.Generator) and value.device != CPU:
        return None
    return CPU if isinstance(value, torch.device) else value


def _cpu_kernel(name: str, op: Any, args: tuple) -> Callable:
    # Only a GPU's softmax takes half precision to float32, and its gradient back, in one op.
    if name in ("aten::_softmax", "aten::_log_softmax") and args[2]:
        return lambda values, dim, _: op(values.float(), dim, False)
    if name.endswith("softmax_backward_data"):
        return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)
    # A GPU sums these in float32 too, and a CPU's own half precision is many times slower.
    if name.startswith("aten::convolution") and (narrow := args[0].dtype) in (torch.float16, torch.bfloat16):
        return lambda *given: tree_map_only(
            Tensor, lambda result: result.to(narrow), op(*tree_map_only(Tensor, Tensor.float, given))
        )
    # A tensor that was made from a Python number arrives as that number, which needs another overload.
    for value, parameter in zip(args, op._schema.arguments, strict=False):
        if type(value) in (bool, int, float) and str(parameter.type) == "Tensor":
            return op.overloadpacket
    return op


def _run_on_host(name: str, op: Any, args: tuple, kwargs: dict, device: torch.device) -> Any:
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    compute = functools.partial(_cpu_kernel(name, op, args), *host_args, **host_kwargs)
    host_result = compute()
    for key, out in kwargs.items():
        if isinstance(out, Tensor) and out.shape != host_kwargs[key].shape:  # the kernel gave an empty `out` its size
            _on_host(out.resize_(host_kwargs[key].shape)).copy_(host_kwargs[key])
    given = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))

    def on_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in given:
            return given[id(value)]
        moved = torch.empty_like(value, device=device)
        _on_host(moved).copy_(value)
        return moved

    result = tree_map(on_device, host_result)

    def replay(_kept_alive: Any = (args, kwargs)) -> None:
        for old, new in zip(tree_leaves(result), tree_leaves(compute()), strict=True):
            _on_host(old).copy_(new)

    if graphs.is_capturing():
        graphs.record(replay)
    return result


def _replacement(name: str, op: Any) -> Callable:
    original = torch.library.get_kernel(op, "CUDA")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        global launches
        cuda_kernel = functools.partial(original.call_boxed, keys)
        if strictness.thread.in_dry_run:
            return cuda_kernel(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        strictness.check(name, cuda_kernel, args, kwargs, tensors)
        launches += name != "aten::copy_" or args[0].device == args[1].device
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None) or kwargs["device"]
        return _run_on_host(name, op, args, kwargs, device)

    return kernel


def replace() -> None:
    _libraries.update({space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision")})
    for name in torch._C._dispatch_get_all_op_names():
        space, packet, overload = re.fullmatch(r"(\w+)::(\w+)\.?(\w*)", name).groups()
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") or name in _COMPOSITES
        if space not in _libraries or not has_kernel or _LAUNCHES_NOTHING.match(name):
            continue
        op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
        if not op.is_view:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is overridden
                _libraries[space].impl(op, _replacement(name, op), "CUDA", with_keyset=True, allow_override=True)
    # These have no counterpart on a CPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: None


def restore() -> None:
    while _libraries:
        _libraries.popitem()[1]._destroy()
