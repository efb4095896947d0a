"""The choice among the backends."""

import importlib
import warnings
from dataclasses import dataclass

import torch

from . import native, reference
from .interface import Kernel, UnusableError

# What "auto" tries before the reference, by device type.
_PREFERRED = {"cuda": ("triton", "native"), "cpu": ("native",)}
_loaded: dict[tuple[str, torch.device], Kernel | str] = {}


def _load(backend: str, device: torch.device) -> Kernel:
    if backend == "reference":
        return reference.KERNEL
    if backend == "native":
        return native.load(device)
    if backend == "triton":
        try:
            module = importlib.import_module(".triton", __name__)
        except ImportError as error:
            raise UnusableError(
                f"Triton cannot be imported ({error}); it comes with torch's GPU builds for Linux"
            ) from error
        return module.load(device)
    causes = []
    for name in _PREFERRED.get(device.type, ()):
        try:
            return choose(name, device)
        except UnusableError as error:
            causes.append(str(error))
    if causes and not (device.type == "cuda" and torch.version.hip):
        message = f"smoothciou_kernels is using its slow PyTorch reference. {' '.join(causes)}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return reference.KERNEL


def _outcome(backend: str, device: torch.device) -> Kernel | str:
    """The kernel, or why there is none. Each is tried once."""
    if (backend, device) not in _loaded:
        try:
            _loaded[backend, device] = _load(backend, device)
        except UnusableError as error:
            _loaded[backend, device] = str(error)
    return _loaded[backend, device]


def choose(backend: str, device: torch.device) -> Kernel:
    """The kernel for tensors on `device`, which has an index if it is a GPU."""
    kernel = _loaded.get((backend, device)) or _outcome(backend, device)
    if isinstance(kernel, str):
        raise UnusableError(f"backend={backend!r} cannot run on {device}: {kernel}.")
    return kernel


@dataclass(frozen=True)
class BackendStatus:
    """`devices` says how a backend runs on each device where it does, and `reasons` why not on the others."""

    devices: dict[str, str]
    reasons: dict[str, str]

    @property
    def usable(self) -> bool:
        return bool(self.devices)


def backends() -> dict[str, BackendStatus]:
    """Tries each backend on the CPU and on every GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    statuses = {name: BackendStatus({}, {}) for name in ("triton", "native", "reference")}
    for name, status in statuses.items():
        for device in (torch.device("cpu"), *gpus):
            outcome = _outcome(name, device)
            if isinstance(outcome, str):
                status.reasons[str(device)] = outcome
            else:
                status.devices[str(device)] = outcome.detail
        if not gpus:
            status.reasons["cuda"] = "torch sees no GPU"
    return statuses
