"""The criterion's public calls, and the choice between its Triton and PyTorch forms."""

from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ...core import backends, compat
from ...core.backends import gpu
from ...core.backends.interface import FailedError, UnusableError
from ...core.options import BACKENDS
from . import pytorch, task_samples, verify
from .arguments import checked_assigner, checked_head, checked_labels, checked_terms
from .task_arguments import checked_keypoints, checked_masks
from .task_types import Keypoints, Masks
from .types import Assigner, Assignment, Head, Labels, Terms

_DEFAULT_ASSIGNER, _DEFAULT_TERMS = Assigner(), Terms()


def form_on(
    device: torch.device, backend: str, dtype: torch.dtype | None, sample: verify.Sample = verify.detection
) -> ModuleType:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    kernel = backends.choose(backend, device)
    if kernel.name != "triton":
        return pytorch
    try:
        return verify.triton_form(kernel, dtype, sample)
    except FailedError as error:
        if backend != "auto":
            raise FailedError(f"backend={backend!r} cannot run on {device}: {error}.") from error
        backends.warn_once(f"is using its slower criterion in PyTorch: {error}.")
        return pytorch


def _advice(device: torch.device) -> str:
    if gpu.index_of(device) is None:
        return "" if device.type == "cpu" else ". The fast criterion needs Triton, on an NVIDIA or AMD GPU"
    try:
        backends.choose("triton", device)
    except UnusableError as error:
        return f". The fast criterion needs Triton, but {str(error).rstrip('.')}"
    return ""


def describe_backend(
    backend: str,
    device: torch.device,
    whole: bool = True,
    dtype: torch.dtype | None = torch.float32,
    is_oriented: bool = False,
) -> str:
    """What computes the whole criterion or its box term alone, and on a GPU how to get the fast one.

    The Triton criterion is first verified for a head of this `dtype`. With None that is left to its first call.
    """
    sample = verify.oriented_detection if is_oriented else verify.detection
    in_pytorch, kernel = whole and form_on(device, backend, dtype, sample) is pytorch, backends.choose(backend, device)
    how = f"sparse PyTorch, with the box loss in {kernel.detail}" if in_pytorch else kernel.detail
    return f"backend {kernel.name} ({how}){_advice(device) if backend == 'auto' else ''}"


def form_for(backend: str, outputs: tuple[Tensor, ...], sample: verify.Sample = verify.detection) -> ModuleType:
    """The form that computes on these outputs of a network. The kernels that `sample` launches are verified first."""
    form = form_on(outputs[0].device, backend, outputs[0].dtype, sample)
    if form is not pytorch and (
        (compat.is_observed() and (torch.jit.is_tracing() or get_proxy_mode() is not None))
        or any(type(logits) not in (Tensor, torch.nn.Parameter) for logits in outputs)
    ):
        raise RuntimeError("the Triton detection criterion takes plain tensors and cannot be traced")
    return form


def _prepared(head: Head, labels: Labels, backend: str) -> tuple[Head, Labels, ModuleType]:
    head = checked_head(head)
    labels = checked_labels(labels, head.box_logits.device, head.angles is not None)
    if head.angles is None:
        return head, labels, form_for(backend, head[:2])
    return head, labels, form_for(backend, (*head[:2], head.angles), verify.oriented_detection)


def _assignment(form: ModuleType, head: Head, labels: Labels, assigner: Assigner, backend: str) -> Assignment:
    assigner = checked_assigner(assigner, head)
    if isinstance(assigner.overlap, Masks):
        masks = checked_masks(assigner.overlap, head, labels)
        form, assigner = form_for(backend, masks[:2], task_samples.ranking_by_masks), assigner._replace(overlap=masks)
    elif isinstance(assigner.overlap, Keypoints):
        keypoints = checked_keypoints(assigner.overlap, head, labels)
        form = form_for(backend, keypoints[:1], task_samples.ranking_by_keypoints)
        assigner = assigner._replace(overlap=keypoints)
    elif assigner.overlap is not None:
        form = pytorch
    return form.assign(head, labels, assigner, backend)


@torch.compiler.disable
def assign(head: Head, labels: Labels, assigner: Assigner = _DEFAULT_ASSIGNER, *, backend: str = "auto") -> Assignment:
    """Takes the arguments of `detection_loss`. Returns each anchor's object, if it has one, and its weight."""
    head, labels, form = _prepared(head, labels, backend)
    return _assignment(form, head, labels, assigner, backend)


@torch.compiler.disable
def loss_and_assignment(
    head: Head,
    labels: Labels,
    assigner: Assigner = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Assignment]:
    """Returns what `detection_loss` and `assign` return, from one pass."""
    head, labels, form = _prepared(head, labels, backend)
    checked = checked_terms(terms, head)
    assignment = _assignment(form, head, labels, assigner, backend)
    return form.losses(head, labels, assignment, checked, backend), assignment


def detection_loss(
    head: Head,
    labels: Labels,
    assigner: Assigner = _DEFAULT_ASSIGNER,
    terms: Terms = _DEFAULT_TERMS,
    *,
    backend: str = "auto",
) -> Tensor:
    """YOLO's whole criterion: assigns anchors to objects, and computes the three losses.

    Args:
        head, labels: the network's outputs, and the batch's objects.
        assigner, terms: how to assign, and which losses to compute.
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
