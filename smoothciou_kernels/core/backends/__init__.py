"""The three backends, and the choice among them.

`triton` is first on a GPU, since it compiles any formula. `native` is the extension, for CPUs and for GPUs without
Triton. `reference` is plain PyTorch, which runs anywhere. `verify` compares every kernel with it at its first use.
"""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..._checks import check_choice
from ...kinds.pair import Scalar
from ...kinds.registry import resolve
from .. import compat
from ..options import BACKENDS, Options
from . import gpu, native, reference, verify
from .interface import FailedError, Kernel, Launch, UnusableError
from .verify import warn_once

OLDEST_TRITON = (3, 3)  # the first whose kernels take tuples
OLDEST_CAPABILITY = (7, 0)  # for older NVIDIA GPUs Triton writes instructions that they lack, and prints them all
# triton-windows declares no dependency on torch, so pip cannot match the two.
_TRITON_FOR_TORCH = {"2.7": 3, "2.8": 4, "2.9": 5, "2.10": 6, "2.11": 6, "2.12": 7, "2.13": 7, "2.14": 8}
_loaded: dict[tuple[str, torch.device], Kernel | UnusableError] = {}


def triton_advice() -> str:
    """How to get the Triton that suits the installed torch."""
    if torch.__version__ < "2.7":
        return "it needs torch 2.7 or later"
    minor = _TRITON_FOR_TORCH.get(".".join(torch.__version__.split(".")[:2]))
    command = f'pip install -U "triton-windows==3.{minor}.*"' if minor else "pip install -U triton-windows"
    return f"run `{command}`" if sys.platform == "win32" else "it comes with torch's GPU builds for Linux"


def _load_triton(device: torch.device) -> Kernel:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        raise UnusableError("Triton does not support this GPU: it needs compute capability 7.0 or later")
    try:
        version = importlib.import_module("triton").__version__
        if compat.triton_version() < OLDEST_TRITON:
            raise ImportError(f"{version} is older than {OLDEST_TRITON[0]}.{OLDEST_TRITON[1]}")
    except Exception as error:
        raise UnusableError(f"Triton cannot be imported ({error}); {triton_advice()}") from error
    try:
        module = importlib.import_module(".triton", __name__)
    except Exception as error:
        raise FailedError(f"Triton {version} does not take our kernels ({type(error).__name__}: {error})") from error
    return module.load(device)


def _best(device: torch.device) -> Kernel:
    names = {"cuda": ("triton", "native"), "cpu": ("native",)}.get(device.type, ())
    kernel: Kernel = reference.KERNEL
    errors = []
    for name in names:
        try:
            kernel = choose(name, device)
            break
        except UnusableError as error:
            errors.append(error)
    # A backend that is merely not installed is worth a warning only if nothing fast is left.
    if any(isinstance(error, FailedError) for error in errors) or (errors and kernel is reference.KERNEL):
        instead = "its slow PyTorch reference" if kernel is reference.KERNEL else f"backend={kernel.name!r}"
        warn_once(f"is using {instead}. {' '.join(map(str, errors))}")
    return kernel


def _load(backend: str, device: torch.device) -> Kernel:
    if backend in ("auto", "reference"):
        return _best(device) if backend == "auto" else reference.KERNEL
    kernel = _load_triton(device) if backend == "triton" else native.load(device)
    formula, settings = resolve("smooth_ciou").bind({})
    launch = kernel.prepare(Options(formula, "cxcywh", "sum", backend), settings)
    verify.require(kernel, ("the box loss",), lambda: verify.compare_launch(launch, settings))
    kernel.is_verified = not gpu.is_capturing(device)
    return kernel


def _outcome(backend: str, device: torch.device) -> Kernel | UnusableError:
    """The kernel, or why there is none. Each is tried once, but what happens under graph capture is not kept."""
    outcome = _loaded.get((backend, device))
    if outcome is None:
        try:
            outcome = _load(backend, device)
        except UnusableError as error:
            outcome = type(error)(str(error))  # without the frames, which hold the first call's tensors
        if not gpu.is_capturing(device):
            _loaded[backend, device] = outcome
    return outcome


def choose(backend: str, device: torch.device) -> Kernel:
    """The kernel for tensors on `device`, which has an index if it is a GPU."""
    check_choice("backend", backend, BACKENDS)
    outcome = _outcome(backend, device)
    if isinstance(outcome, UnusableError):
        raise type(outcome)(f"backend={backend!r} cannot run on {device}: {outcome}.")
    return outcome


def prepare(options: Options, settings: Sequence[Scalar], device: torch.device) -> Launch:
    """The backend's launch of this formula or, if "auto" finds that it has none, the reference's."""
    kernel = choose(options.backend, device)
    try:
        return kernel.prepare(options, settings)
    except UnusableError as error:
        if options.backend != "auto":
            raise type(error)(f"backend={options.backend!r} cannot run this kind: {error}.") from error
        if kernel.is_on_gpu:
            warn_once(f"runs a kind in plain PyTorch, which is right but slower: {error}.")
        return reference.KERNEL.prepare(options, settings)


@dataclass(frozen=True)
class BackendStatus:
    """`devices` says how a backend runs on each device where it does, and `reasons` why not on the others."""

    devices: dict[str, str]
    reasons: dict[str, str]

    @property
    def usable(self) -> bool:
        return bool(self.devices)


def devices() -> list[torch.device]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def backends() -> dict[str, BackendStatus]:
    """Tries each backend on the CPU and on every GPU. Returns a `BackendStatus` by name.

    >>> backends()["reference"].usable
    True
    """
    statuses = {name: BackendStatus({}, {}) for name in ("triton", "native", "reference")}
    for name, status in statuses.items():
        for device in devices():
            outcome = _outcome(name, device)
            if isinstance(outcome, UnusableError):
                status.reasons[str(device)] = str(outcome)
            else:
                status.devices[str(device)] = outcome.detail
        if len(devices()) == 1:
            status.reasons["cuda"] = "torch sees no GPU"
    return statuses
