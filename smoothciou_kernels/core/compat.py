"""Every private name of torch and Triton that we use. They only save host time or reveal a mode.

Where one is missing, a public way round takes its place, or else the answer that sends a call to the reference.
"""

import contextlib
import copy
import functools
import importlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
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


def empty_on(device: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """As Inductor's generated code allocates: without the dispatcher, and on the current GPU."""
    return _private(
        "torch._C",
        f"_dynamo.guards._empty_strided_{device}",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device),
    )


_dispatch_modes = _private("torch._C", "_len_torch_dispatch_stack", _assumed)
_function_modes = _private("torch._C", "_is_torch_function_mode_enabled", _assumed)
_is_tracing = _private("torch._C", "_is_tracing", torch.jit.is_tracing)
_functorch_is_active = _private("torch._C", "_are_functorch_transforms_active", _assumed)
if not hasattr(forward_ad, "_current_level"):
    _functorch_is_active = _assumed  # which comes first wherever that level is read

# True of the upstream gradient under `autograd.grad(is_grads_batched=True)`.
is_batched: Callable[[Tensor], bool] = _private("torch._C", "_functorch.is_legacy_batchedtensor", _assumed)
current_device: Callable[[], int] = _private("torch._C", "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "torch._C", "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def _only_sets_the_device() -> bool:
    """`torch.set_default_device` is a mode too, which need not see anything."""
    modes = _private("torch.overrides", "_get_current_function_mode_stack", lambda: [None])()
    return all(type(mode).__name__ == "DeviceContext" for mode in modes)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a compiler, a tracer or a mode needs to see, as an op, what is done with tensors."""
    return (
        is_dynamo_compiling()
        or _dispatch_modes() > 0
        or (_function_modes() and not _only_sets_the_device())
        or _is_tracing()
    )


def run_while_compiling(function: Any) -> None:
    """As `torch.compiler.assume_constant_result`, without its slow import."""
    function._dynamo_marked_constant = True


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its handling of `torch.func`, which the caller has ruled out."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


def triton_is_interpreted(function: Any) -> bool:
    """Of a function under `triton.jit`."""
    return type(function).__name__ == "InterpretedFunction"


_compiling = threading.RLock()
_CACHE = "TRITON_CACHE_DIR"


def _llvm_with_slp_switch() -> Any:
    llvm = _private("triton._C.libtriton", "llvm", None)
    return (
        llvm
        if "disable_slp_vectorizer" in (getattr(getattr(llvm, "optimize_module", None), "__doc__", None) or "")
        else None
    )


def _triton_targets_blackwell() -> bool:
    target = _private("triton.runtime", "driver.active.get_current_target", None)
    return target is None or (target().backend == "cuda" and target().arch >= 100)


def triton_may_abort() -> bool:
    """Whether compiling a formula that nobody has tried could end the process, `triton_compiling` notwithstanding."""
    return triton_version() >= (3, 8) and _triton_targets_blackwell() and _llvm_with_slp_switch() is None


@contextlib.contextmanager
def triton_compiling() -> Iterator[None]:
    """For Blackwell, Triton 3.8's LLVM packs scalar arithmetic into vectors, on some of which it then aborts the
    process: `a + b + c + d` can be enough. Inside this, it packs none.
    """
    llvm = _llvm_with_slp_switch()
    if llvm is None or not _triton_targets_blackwell():
        yield
        return
    with _compiling:
        optimise = llvm.optimize_module

        @functools.wraps(optimise)
        def without_packing(*arguments: Any, **options: Any) -> Any:
            return optimise(*arguments, **options | {"disable_slp_vectorizer": True})

        llvm.optimize_module = without_packing
        try:
            yield
        finally:
            llvm.optimize_module = optimise


def triton_first_launch(launch: Callable[[], Any]) -> Any:
    """Compiles and launches. A cache that processes share can fail at any time, and then a private one is used."""
    with _compiling, triton_compiling():
        try:
            return launch()
        except (OSError, ImportError, json.JSONDecodeError):
            shared = {_CACHE: os.environ[_CACHE]} if _CACHE in os.environ else {}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ[_CACHE]:
            try:
                return launch()
            finally:
                del os.environ[_CACHE]
                os.environ.update(shared)


def _c_launcher_of(run: Any, leading: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """The C function under Triton's Python launcher, what it takes between the stream and the kernel's arguments, and
    whether it takes those as one tuple. Releases differ in both, so we watch one call.

    A launcher that allocates or synchronizes at each call has to stay, and is returned itself.
    """
    busy = any(getattr(run, name, 0) for name in ("global_scratch_size", "profile_scratch_size", "gsan_enabled"))
    if not busy and type(run).__name__ == "CudaLauncher" and hasattr(run, "launch"):
        seen: list[Any] = []
        watched = copy.copy(run)
        watched.launch = lambda *arguments: seen.extend(arguments)
        watched(1, 2, 3, 4, *leading, ...)
        if seen[:4] == [1, 2, 3, 4] and seen[-1] in (..., (...,)):
            return run.launch, tuple(seen[4:-1]), seen[-1] is not ...
    return run, leading, False


def triton_launch_of(variant: Any) -> Callable[[int, int, tuple[Any, ...]], bool] | None:
    """Launches a compiled kernel without Triton's search for it, and says whether it did. None if it never can."""
    hooks = _private("triton", "knobs.runtime", type(variant))  # Triton 3.3 keeps them on the kernel's class
    # On ROCm, Triton also specialises on the size of each storage, so it must pick the variant itself.
    if torch.version.hip or triton_version() > (3, 9) or not hasattr(hooks, "launch_enter_hook"):
        return None
    if not all(hasattr(variant, name) for name in ("run", "function", "packed_metadata")):
        return None
    run, leading, as_tuple = _c_launcher_of(variant.run, (variant.function, variant.packed_metadata, None, None, None))

    def launch(blocks: int, index: int, arguments: tuple[Any, ...]) -> bool:
        hook = hooks.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler's, which only Triton's own launch serves
            return False
        if as_tuple:
            run(blocks, 1, 1, current_stream(index), *leading, arguments)
        else:
            run(blocks, 1, 1, current_stream(index), *leading, *arguments)
        return True

    return launch
