"""Every private name of torch and Triton that we use. They only save host time or reveal a mode.

Where one is missing, a public way round takes its place, or else the answer that sends a call to the reference.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _private(module: str, path: str, otherwise: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return otherwise


def _assumed(*_: object) -> bool:
    return True


def _public_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


_dispatch_modes = _private("torch._C", "_len_torch_dispatch_stack", _assumed)
_function_modes = _private("torch._C", "_is_torch_function_mode_enabled", _assumed)
_is_tracing = _private("torch._C", "_is_tracing", torch.jit.is_tracing)
_functorch_is_active = _private("torch._C", "_are_functorch_transforms_active", _assumed)
if not hasattr(forward_ad, "_current_level"):
    _functorch_is_active = _assumed  # which comes first wherever that level is read

# True of the upstream gradient under `autograd.grad(is_grads_batched=True)`.
is_batched: Callable[[Tensor], bool] = _private("torch._C", "_functorch.is_legacy_batchedtensor", _assumed)
# As Inductor's generated code allocates: without the dispatcher.
empty_on_cpu: Callable[..., Tensor] = _private("torch._C", "_dynamo.guards._empty_strided_cpu", _public_empty)
current_device: Callable[[], int] = _private("torch._C", "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "torch._C", "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a compiler, a tracer or a mode needs to see, as an op, what is done with tensors."""
    return bool(is_dynamo_compiling() or _dispatch_modes() or _function_modes() or _is_tracing())


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its handling of `torch.func`, which the caller has ruled out."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def triton_is_interpreted(function: Any) -> bool:
    """Of a function under `triton.jit`."""
    return type(function).__name__ == "InterpretedFunction"


def triton_launch_of(variant: Any, version: tuple[int, ...]) -> Callable[..., bool] | None:
    """Launches a compiled kernel without Triton's search for it, and says whether it did. None if it never can."""
    knobs = _private("triton", "knobs.runtime", None)
    names = ("run", "function", "packed_metadata")
    # On ROCm, Triton also specialises on the size of each storage, so it must pick the variant itself.
    if torch.version.hip or version > (3, 9) or not hasattr(knobs, "launch_enter_hook"):
        return None
    if not all(hasattr(variant, name) for name in names):
        return None
    run, function, metadata = (getattr(variant, name) for name in names)

    def launch(grid: tuple[int, int, int], stream: int, arguments: tuple[Any, ...]) -> bool:
        hook = knobs.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler's, which only Triton's own launch serves
            return False
        run(*grid, stream, function, metadata, None, None, None, *arguments)
        return True

    return launch
