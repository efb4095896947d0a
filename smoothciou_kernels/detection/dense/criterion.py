"""The criterion's public calls, which assign and then compute the box, class and DFL losses."""

import torch
from torch import Tensor

from ...core import backends
from ...core.backends import gpu
from ...core.backends.interface import UnusableError
from .arguments import checked_assignment, checked_head, checked_labels
from .assign import Assigner, assignment_of
from .terms import Terms, checked_terms, losses_of
from .types import Assignment, Head, Labels

_DEFAULT_ASSIGNER, _DEFAULT_TERMS = Assigner(), Terms()


def _advice(device: torch.device) -> str:
    if gpu.index_of(device) is None:
        return "" if device.type == "cpu" else ". The fast criterion needs Triton, on an NVIDIA or AMD GPU"
    try:
        backends.choose("triton", device)
    except UnusableError as error:
        return f". The fast criterion needs Triton, but {str(error).rstrip('.')}"
    return ""


def describe_backend(backend: str, device: torch.device, whole: bool = True) -> str:
    """What computes the whole criterion or its box term alone, and on a GPU how to get the fast one."""
    kernel = backends.choose(backend, device)
    how = "sparse PyTorch, with the box loss in " if whole and kernel.name != "triton" else ""
    return f"backend {kernel.name} ({how}{kernel.detail}){_advice(device) if backend == 'auto' else ''}"


def _checked(head: Head, labels: Labels) -> tuple[Head, Labels]:
    head = checked_head(head)
    return head, checked_labels(labels, head.box_logits.device, head.angles is not None)


@torch.compiler.disable
def assign(head: Head, labels: Labels, assigner: Assigner = _DEFAULT_ASSIGNER, *, backend: str = "auto") -> Assignment:
    """Takes the arguments of `detection_loss`. Returns each anchor's object, if it has one, and its weight.

    If a label is bad, or a candidate's prediction not finite, all weights are NaN.
    """
    return assignment_of(*_checked(head, labels), assigner, backend)


@torch.compiler.disable
def loss_and_assignment(
    head: Head,
    labels: Labels,
    assigner: Assigner | Assignment = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Assignment]:
    """Returns what `detection_loss` and `assign` return, from one pass."""
    head, labels = _checked(head, labels)
    checked = checked_terms(terms, head)
    if isinstance(assigner, Assignment):
        assignment = checked_assignment(assigner, head, labels, trusts=False)  # it may be of other labels
    else:
        assignment = assignment_of(head, labels, assigner, backend)
    return losses_of(head, labels, assignment, checked, backend), assignment


def detection_loss(
    head: Head,
    labels: Labels,
    assigner: Assigner | Assignment = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> Tensor:
    """YOLO's whole criterion: assigns anchors to objects, and computes the three losses.

    Args:
        head, labels: the network's outputs, and the batch's objects.
        assigner: how to assign, or an `Assignment` of your own.
        terms: which losses to compute.
        backend: as in `box_loss`.

    Returns:
        The box, class and DFL losses, of shape (3,) in float32. Each is divided by max(sum of weights, 1). For a
        head with angles, the angle loss comes fourth.

    >>> head = Head(torch.zeros(1, 4 * 16, 16), torch.zeros(1, 80, 16), image_size=(32, 32), strides=(8,))
    >>> labels = Labels(image=torch.tensor([0]), category=torch.tensor([17]), box=torch.tensor([[0.5, 0.5, 0.9, 0.9]]))
    >>> detection_loss(head, labels, terms=Terms("ciou")).shape
    torch.Size([3])
    """
    return loss_and_assignment(head, labels, assigner, terms, backend=backend)[0]
