"""Compares the Triton criterion with the PyTorch one on a sample batch, before a user's training depends on it."""

import importlib
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...core.backends import gpu, verify
from ...core.backends.interface import FailedError, Kernel
from . import pytorch
from .arguments import checked_assigner, checked_terms
from .types import Assigner, Head, Labels, Terms

# A usual model's bins and strides, so that little is compiled for this alone, and more anchors than one block has.
_IMAGES, _CLASSES, _BINS, _OBJECTS = 2, 3, 16, 6
_IMAGE_SIZE, _STRIDES, _ANCHORS = (64, 112), (8, 16, 32), 8 * 14 + 4 * 7 + 2 * 4
_RESULTS = (
    "an anchor's label",
    "an anchor's weight",
    "a loss",
    "a box gradient",
    "a class gradient",
    "an angle's gradient",
)
# Given a form, a backend, a device, a dtype and a seed, it computes a sample batch and returns the results by name.
Sample = Callable[[ModuleType, str, torch.device, torch.dtype, int], dict[str, Tensor]]
# For each device: the samples and dtypes that have passed, or why one has failed.
_outcomes: weakref.WeakKeyDictionary[Kernel, dict[tuple[Sample, torch.dtype | None], ModuleType] | str]
_outcomes = weakref.WeakKeyDictionary()


def detection(
    form: ModuleType, backend: str, device: torch.device, dtype: torch.dtype, seed: int, is_oriented: bool = False
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)  # its own, so that the user's is left alone

    def noise(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    box_logits = (2 * noise(_IMAGES, 4, _BINS, _ANCHORS) - torch.arange(_BINS, device="cpu")[:, None] // 2).flatten(
        1, 2
    )
    outputs = [box_logits, 4 * noise(_IMAGES, _CLASSES, _ANCHORS) - 4]
    boxes, kind = 0.3 + 0.4 * noise(_OBJECTS, 4), "ciou"  # they overlap, so anchors are contested
    if is_oriented:
        outputs.append(7 * noise(_IMAGES, 1, _ANCHORS) - 3)
        boxes, kind = torch.cat((boxes, 3 * noise(_OBJECTS, 1) - 1), 1), "probiou"
    rounded = (part.to(dtype) for part in outputs)
    logits = [(part.float() if form is pytorch else part).to(device).requires_grad_() for part in rounded]
    head = Head(logits[0], logits[1], _IMAGE_SIZE, _STRIDES, *logits[2:])
    rows = torch.arange(_OBJECTS, dtype=torch.float32, device="cpu")
    labels = Labels((rows % _IMAGES).to(device), (rows % _CLASSES).to(device), boxes.to(device))
    assignment = form.assign(head, labels, checked_assigner(Assigner(kind=kind), head), backend)
    losses = form.losses(head, labels, assignment, checked_terms(Terms(kind, gains=(7.5, 0.5, 1.5)), head), backend)
    grads = torch.autograd.grad(losses, logits, (0.5 + noise(len(losses))).to(device))
    return dict(zip(_RESULTS, (*assignment, losses.detach(), *grads), strict=False))


def oriented_detection(*arguments: Any) -> dict[str, Tensor]:
    return detection(*arguments, is_oriented=True)  # type: ignore[misc]


def _triton_form() -> ModuleType:
    return importlib.import_module(".triton", __package__)


def _compare(sample: Sample, device: torch.device, dtype: torch.dtype) -> None:
    for seed in range(2):  # the second launches are cached ones, and their rows differ, so stale memory cannot pass
        found = sample(_triton_form(), "triton", device, dtype, seed)
        expected = sample(pytorch, "reference", torch.device("cpu"), dtype, seed)
        for name, values in expected.items():
            verify.require_close(name, found[name], values)


def triton_form(kernel: Kernel, dtype: torch.dtype | None, sample: Sample = detection) -> ModuleType:
    """Verifies it once for each sample and dtype of the head, so that only the kernels that a run uses are compiled.

    Raises FailedError if it has failed on the kernel's device. Without a dtype, or under graph capture, the
    verification waits for a later call.
    """
    outcome = _outcomes.get(kernel, {})
    if isinstance(outcome, str):
        raise FailedError(outcome)
    if (sample, dtype) in outcome:
        return outcome[sample, dtype]
    if dtype is not None and not gpu.is_capturing(device := kernel.device):
        try:
            what = f"the criterion ({sample.__name__.replace('_', ' ')}) in {kernel.detail}"
            verify.attempt(what, lambda: _compare(sample, device, dtype), device)
        except FailedError as error:
            _outcomes[kernel] = str(error)
            raise
        _outcomes[kernel] = outcome | {(sample, dtype): _triton_form()}
    return _triton_form()
