"""Compares each variant of a kernel with plain PyTorch, on a sample, before a user depends on it."""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kinds.definition import Kind
from ...kinds.pair import Scalar
from ..options import GEOMETRIES
from . import gpu, reference
from .interface import FailedError, Inputs, Kernel, Launch, Variant, Wanted

_ROWS = 600  # more than one block's
_EVERYTHING = Wanted(True, True, True)
_UNTRIED = ""
_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"smoothciou_kernels {message}", RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def exact_matrix_products() -> Iterator[None]:
    """A user may allow TF32 or bfloat16 in them, whose rounding a comparison would take for a mismatch."""
    with contextlib.ExitStack() as restore:
        # From torch 2.9 a setting of "none" reads as its parent's, so parents go first. The older one, below, cannot be
        # read while it disagrees with these.
        products = [getattr(library, "matmul", None) for library in (torch.backends.cuda, torch.backends.mkldnn)]
        holder: Any
        for holder in (torch.backends, torch.backends.cudnn, *products):
            if hasattr(holder, "fp32_precision"):
                restore.callback(setattr, holder, "fp32_precision", holder.fp32_precision)
                holder.fp32_precision = "ieee" if holder in products else "none"
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def attempt(what: str, work: Callable[[], object], device: torch.device) -> None:
    """Raises FailedError if `work` fails in any way but by running out of memory, which may not happen again.

    The first call may come under any of torch's modes: autocast, inference, a tracer, fake tensors, `torch.func`. All
    of them belong to a thread, so `work` gets a new one.
    """
    errors: list[Exception] = []

    def guarded() -> None:
        try:
            with exact_matrix_products():
                work()
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as restore:
        if device.type == "cuda" and (sync_debugging := torch.cuda.get_sync_debug_mode()):
            restore.callback(torch.cuda.set_sync_debug_mode, sync_debugging)
            torch.cuda.set_sync_debug_mode("default")
        thread = threading.Thread(target=guarded, name="smoothciou verification")
        thread.start()
        thread.join()
    for error in errors:
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        cause = str(error) if isinstance(error, FailedError) else f"{type(error).__name__}: {error}"
        raise FailedError(f"{what} failed its check on {device} ({' '.join(cause.split())[-600:]})") from error


def require(kernel: Kernel, variant: Variant, compare: Callable[[], object]) -> None:
    """Runs `compare` once for each variant, and from then on raises FailedError if it has failed.

    Nothing can be compared under graph capture, so there a new variant is trusted until a later call.
    """
    failure = kernel.failures.get(variant, _UNTRIED)  # only one lookup, since a variant is slow to hash
    if failure == _UNTRIED and not gpu.is_capturing(kernel.device):
        try:
            attempt(f"{variant[0]} in {kernel.detail}", compare, kernel.device)
            failure = None
        except FailedError as error:
            failure = str(error)
        kernel.failures[variant] = failure
    if failure:
        raise FailedError(failure)


def verified(kernel: Kernel, variant: Variant, compare: Callable[[], object], backend: str = "auto") -> bool:
    """Whether this variant may run. One that has failed turns off only itself: "auto" warns, a named backend raises.

    `compare` raises on a mismatch. It should launch twice, on different samples: the second launch is a cached one, and
    stale memory must not pass.
    """
    try:
        require(kernel, variant, compare)
    except FailedError as error:
        if backend != "auto":
            raise FailedError(f"backend={backend!r} cannot run on {kernel.device}: {error}.") from None
        warn_once(f"runs {variant[0]} in plain PyTorch, which is slower: {error}.")
        return False
    return True


def require_close(name: str, found: Tensor, expected: Tensor, relative: float = 2e-4, of_largest: float = 2e-5) -> None:
    """Raises FailedError unless they agree wherever `expected` is finite. Half precision may add its one rounding."""
    limits = torch.finfo(found.dtype) if found.dtype in (torch.float16, torch.bfloat16) else None
    finite = expected.cpu().isfinite()
    found, expected = found.cpu().double()[finite], expected.cpu().double()[finite]
    if expected.numel():
        allowed = relative * expected.abs() + of_largest * expected.abs().max() + (1e-7 if relative else 0)
        if limits:
            allowed = allowed.maximum(limits.eps * expected.abs().clamp(min=limits.tiny))
        wrong = ~((found - expected).abs() <= allowed)
        if wrong.any():
            raise FailedError(f"{name} is {found[wrong][0]:.6g} where the reference has {expected[wrong][0]:.6g}")


def sample(rows: int, box_format: str, seed: int = 0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pairs from close to apart, a weight and a mask. The generator is its own, so the user's is left alone."""
    generator, geometry = torch.Generator().manual_seed(seed), GEOMETRIES[box_format]
    noise = torch.rand(rows, 11, generator=generator, dtype=torch.float32, device="cpu")
    centre, size, shift, stretch, spread, weight, kept = noise.split((2, 2, 2, 2, 1, 1, 1), 1)
    centre, size, spread = 100 * centre, 8 + 24 * size, 0.1 + 3 * spread**2
    boxes = [(centre + size * spread * (shift - 0.5), size * (spread * (stretch - 0.5)).exp()), (centre, size)]
    is_centred = box_format.startswith("cxcywh")
    pred, target = (
        torch.cat((at if is_centred else at - side / 2, at + side / 2 if box_format == "xyxy" else side), 1)
        for at, side in boxes
    )
    if geometry.is_oriented:
        angle, turn = torch.rand(2, rows, 1, generator=generator, dtype=torch.float32, device="cpu") - 0.5
        turn = spread * turn + 0.02 * turn.sign()  # nearly parallel edges would make the gradient sensitive to rounding
        pred = torch.cat((pred, (7 * angle + turn) / geometry.radians), 1)
        target = torch.cat((target, 7 * angle / geometry.radians), 1)
    return pred, target, 0.5 + weight[:, 0], kept[:, 0] > 0.1


def _moved(kind: Kind, numbers: tuple[float, ...]) -> tuple[float, ...]:
    """Other settings, if they are in range: one that is 0 or NaN at first would hide its term."""
    moved = dict(
        zip(kind.numbers, (0.5 if math.isnan(value) else 0.9 * value + 0.05 for value in numbers), strict=True)
    )
    in_range = all(allowed.holds(moved[name], moved) for name, allowed in kind.ranges.items())
    return tuple(moved.values()) if in_range else numbers


def compare_launch(launch: Launch, settings: Sequence[Scalar]) -> None:
    options = launch.options
    given = tuple(float(value.detach() if isinstance(value, Tensor) else value) for value in settings)
    has_compared = False
    for seed, numbers in enumerate((given, _moved(options.formula.kind, given))):
        pred, target, weight, mask = parts = sample(_ROWS, options.box_format, seed)
        placed = [part.to(launch.kernel.device) for part in parts]
        value, _, *grads = launch.run((*placed, numbers, None), None, _EVERYTHING)
        boxes = pred.double().requires_grad_(), target.double().requires_grad_()
        expected = reference.loss(options, Inputs(*boxes, weight, mask, numbers, None))
        require_close("the loss", value, expected.detach())
        for grad, true_grad in zip(grads, torch.autograd.grad(expected.sum(), boxes), strict=True):
            require_close("a gradient", grad, true_grad)
        has_compared |= bool(expected.isfinite().any())
    if not has_compared:
        raise FailedError("the function gives NaN or infinity on all the sample boxes")
