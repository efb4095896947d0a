"""The criterion's public calls, and the choice between its two forms."""

import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..core import backends
from ..core.options import BACKENDS
from . import pytorch
from .arguments import check_assigner, checked_head, checked_labels, checked_terms
from .types import Assigner, Assignment, Head, Labels, Terms

_DEFAULT_ASSIGNER, _DEFAULT_TERMS = Assigner(), Terms()
_ADVICE = {
    "cuda": ". The fast criterion needs Triton: on Linux it comes with torch, on Windows run `pip install "
    "triton-windows`, and `smoothciou check` says what stops it",
    "mps": ". The fast criterion needs Triton, and so an NVIDIA or AMD GPU",
}


def _uses_triton(backend: str, device: torch.device) -> bool:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    return backends.choose(backend, device).name == "triton"


def describe_backend(backend: str, device: torch.device, whole: bool = True) -> str:
    """What computes the whole criterion or its box term alone, and on a GPU how to get the fast one."""
    uses_triton, kernel = _uses_triton(backend, device), backends.choose(backend, device)
    how = kernel.detail if uses_triton or not whole else f"sparse PyTorch, with the box loss in {kernel.detail}"
    advice = "" if uses_triton or backend != "auto" else _ADVICE.get(device.type, "")
    return f"backend {kernel.name} ({how}){advice}"


def _form(backend: str, head: Head) -> ModuleType:
    if not _uses_triton(backend, head.box_logits.device):
        return pytorch
    if (
        torch.jit.is_tracing()
        or get_proxy_mode() is not None
        or type(head.box_logits) not in (Tensor, torch.nn.Parameter)
    ):
        raise RuntimeError("the Triton detection criterion takes plain tensors and cannot be traced")
    return importlib.import_module(".triton", __package__)


@torch.compiler.disable
@torch.no_grad()
def assign(head: Head, labels: Labels, assigner: Assigner = _DEFAULT_ASSIGNER, *, backend: str = "auto") -> Assignment:
    """Gives each anchor its object, if any, and a weight."""
    head = checked_head(head)
    check_assigner(assigner)
    return _form(backend, head).assign(head, checked_labels(labels, head.box_logits.device), assigner)


@torch.compiler.disable
def loss_and_assignment(
    head: Head,
    labels: Labels,
    assigner: Assigner = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Assignment]:
    """`detection_loss` and the assignment under it, for further losses such as those of masks and keypoints."""
    head = checked_head(head)
    check_assigner(assigner)
    labels, checked = checked_labels(labels, head.box_logits.device), checked_terms(terms, head)
    form = _form(backend, head)
    with torch.no_grad():
        assignment = form.assign(head, labels, assigner)
    return form.losses(head, labels, assignment, checked, backend), assignment


def detection_loss(
    head: Head,
    labels: Labels,
    assigner: Assigner = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> Tensor:
    """The box, class and DFL losses as a float32 vector, each divided by max(sum of weights, 1)."""
    return loss_and_assignment(head, labels, assigner, terms, backend=backend)[0]
