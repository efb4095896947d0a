"""The checks of `smoothciou check`. Each returns what it found as text, or raises."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from .. import __version__, detection, kinds
from ..core import backends
from ..core.backends.interface import FailedError, UnusableError
from ..core.backends.verify import compare_launch, require_close, sample
from ..core.box_term import BoxTerm
from ..core.options import Options
from ..detection import Head, Labels, detection_loss
from ..functional import box_loss, box_loss_and_grad
from ..kinds.definition import FORMULAS
from ..kinds.registry import resolve
from ..matching import linear_assignment
from .speed import against_eager

Check = Callable[[str, torch.device], str]
# docs/losses.md promises these. The gradient's error is first multiplied by the shortest side of the two boxes.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 5e-6, 1e-5


def _by_row(backend: str, device: torch.device, name: str, **options: Any) -> tuple[float, float]:
    """The largest errors in the loss and the gradient."""
    pred, target, _, _ = sample(1000, "cxcywh")
    pred[0], pred[1, 2], pred[2, 3] = target[0], 0, -5  # an identical, a collapsed and an inverted box
    options |= {"box_format": "cxcywh", "reduction": "none"}
    loss, grad = box_loss_and_grad(pred.to(device), target.to(device), backend=backend, **options)
    true_loss = box_loss(leaf := pred.double().requires_grad_(), target, backend="reference", **options)
    (true_grad,) = torch.autograd.grad(true_loss.sum(), leaf)
    side = torch.minimum(pred, target)[:, 2:].amin(1, keepdim=True).clamp(min=1e-3)
    value, gradient = (loss.cpu() - true_loss).abs().max().item(), ((grad.cpu() - true_grad).abs() * side).max().item()
    if not (value <= VALUE_TOLERANCE and gradient <= GRADIENT_TOLERANCE):
        raise FailedError(f"{name} is off by {value:.1e} in the loss and {gradient:.1e} in the gradient")
    return value, gradient


def every_kind(backend: str, device: torch.device) -> str:
    errors = []
    for name, (kind, choices) in FORMULAS.items():
        term = BoxTerm.checked(kind, dict(zip(kind.choices, choices, strict=True))).on_samples()
        errors.append(_by_row(backend, device, name, kind=kind.name, **term.settings))
    value, gradient = map(max, zip(*errors, strict=True))
    return f"{len(kinds.KINDS)} kinds within {value:.1e} of float64 in the loss and {gradient:.1e} in the gradient"


def oriented_boxes(backend: str, device: torch.device) -> str:
    for name in ("smooth_ciou", "probiou"):
        formula, settings = resolve(name).bind({})
        compare_launch(backends.prepare(Options(formula, "cxcywh_rad", "sum", backend), settings, device), settings)
    return "smooth_ciou and probiou agree with float64"


def own_kind(backend: str, device: torch.device) -> str:
    def stretched(pair: kinds.Pair, power: float = 1.5) -> Tensor:
        return kinds.diou(pair) + torch.tanh(pair.w / pair.hull_w) ** power

    _by_row(backend, device, "a user's kind", kind=stretched)
    return "a user's function is fused"


class _Step:
    """Forward and backward as training calls them: half precision, a weight, a mask, a divisor and a loss scale."""

    def __init__(self, backend: str, device: torch.device, rows: int) -> None:
        self.backend, self.rows = backend, rows
        self.tensors = [part.to(device) for part in self.batch(0)]

    def batch(self, seed: int) -> list[Tensor]:
        pred, target, weight, mask = sample(self.rows, "cxcywh", seed)
        return [pred.half(), target, weight, mask, weight.sum()]

    def load(self, batch: list[Tensor]) -> None:
        for tensor, new in zip(self.tensors, batch, strict=True):
            tensor.copy_(new)

    def run(self) -> tuple[Tensor, Tensor]:
        pred, target, weight, mask, divisor = self.tensors
        pred = pred.detach().requires_grad_()
        loss = box_loss(
            pred, target, box_format="cxcywh", weight=weight, mask=mask, avg_factor=divisor, backend=self.backend
        )
        return loss.detach(), torch.autograd.grad(loss * divisor, pred)[0]

    def verify(self, found: tuple[Tensor, Tensor], seed: int) -> None:
        pred, target, weight, mask, divisor = self.batch(seed)
        leaf = pred.double().requires_grad_()
        total = box_loss(
            leaf, target, box_format="cxcywh", reduction="sum", backend="reference", weight=weight, mask=mask
        )
        (grad,) = torch.autograd.grad(total, leaf)
        value_error = (found[0].cpu() - total / divisor).abs().item()
        allowed = 2**-11 * grad.abs() + GRADIENT_TOLERANCE
        if not (value_error <= VALUE_TOLERANCE and ((found[1].cpu() - grad).abs() <= allowed).all()):
            raise FailedError(f"{self.rows:,} rows differ from float64, by {value_error:.1e} in the loss")


_STEP_ROWS = (2_000, 20_000)  # one launch forward, and two


def training_call(backend: str, device: torch.device) -> str:
    for rows in _STEP_ROWS:
        step = _Step(backend, device, rows)
        for seed in range(2):
            step.load(step.batch(seed))
            step.verify(step.run(), seed)
    return "float16 with a weight, a mask and a divisor agrees with float64"


def side_stream(backend: str, device: torch.device) -> str:
    for rows in _STEP_ROWS:
        step, stream = _Step(backend, device, rows), torch.cuda.Stream(device)
        step.run()
        late, busy = [part.to(device) for part in step.batch(1)], torch.ones(2048, 2048, device=device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            for _ in range(30):  # a launch on any other stream would come first, and read the old batch
                torch.mm(busy, busy)
            step.load(late)
            found = step.run()
        torch.cuda.synchronize(device)
        step.verify(found, 1)
    return "it waits for the work before it"


def graph_replay(backend: str, device: torch.device) -> str:
    for rows in _STEP_ROWS:
        step = _Step(backend, device, rows)
        step.run()
        with torch.cuda.device(device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
                found = step.run()
            for seed in (1, 2):
                step.load(step.batch(seed))
                graph.replay()
                step.verify(found, seed)
    return "captured once, right on new inputs"


def criterion(backend: str, device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    logits = [torch.randn(2, channels, 16 * 16 + 8 * 8 + 4 * 4, generator=generator) for channels in (64, 3)]
    logits[0] -= 0.4 * torch.arange(16).repeat(4)[:, None]
    box = torch.rand(6, 4, generator=generator) * 0.3 + torch.tensor([0.35, 0.35, 0.15, 0.15])
    results = []
    for place, name in ((device, backend), (torch.device("cpu"), "reference")):
        box_logits, class_logits = (part.to(place, copy=True).requires_grad_() for part in logits)
        labels = Labels((torch.arange(6) // 3).to(place), (torch.arange(6) % 3).to(place), box.to(place))
        losses = detection_loss(Head(box_logits, class_logits, (128, 128), (8, 16, 32)), labels, backend=name)
        results.append((*losses.detach(), *torch.autograd.grad(losses.sum(), (box_logits, class_logits))))
    for found, expected in zip(*results, strict=True):
        require_close("a loss or a gradient", found, expected)
    return "YOLO's whole criterion agrees with plain PyTorch"


def masks_and_keypoints(backend: str, device: torch.device) -> str:
    """Each call compares its kernels with plain PyTorch before it runs them."""

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float16, device=device)

    head = Head(zeros(1, 4, 21), zeros(1, 3, 21), (32, 32), (8, 16, 32))
    labels = Labels(zeros(1), zeros(1), zeros(1, 4))
    prototypes = zeros(1, 32, 8, 8).contiguous(memory_format=torch.channels_last)
    masks = detection.Masks(zeros(1, 32, 21), prototypes, zeros(1, 8, 8).byte())
    keypoints = detection.Keypoints(zeros(1, 6, 21), zeros(1, 2, 3), zeros(2))
    for overlap in (masks, keypoints):
        assignment = detection.assign(head, labels, detection.Assigner(overlap=overlap), backend=backend)
    for truth in (masks.truth, zeros(1, 32, 32).byte()):
        detection.mask_loss(head, labels, assignment, masks._replace(truth=truth), backend=backend)
    for flow in (None, detection.Flow(zeros(1, 4, 21), zeros(2), lambda errors: errors.sum(1))):
        detection.keypoint_losses(head, labels, assignment, keypoints, flow, backend=backend)
    detection.semantic_loss(zeros(1, 3, 4, 4), zeros(1, 4, 4), backend=backend)
    return "their losses and YOLO26's assigners agree with plain PyTorch"


def matching(backend: str, device: torch.device) -> str:
    """Only total costs are compared, since two matches may cost the same."""
    costs, counts = torch.rand(4, 30, 300, generator=torch.Generator().manual_seed(0)), [30, 0, 1, 17]
    for table in (costs, costs[..., :12]):  # the second has objects left over
        found = linear_assignment(table.to(device), counts, backend=backend).cpu(), linear_assignment(table, counts)
        ours, scipys = ((1 + table.gather(2, at[..., None].clamp(min=0)))[at >= 0].sum() for at in found)
        require_close("the total cost", ours, scipys, 1e-6, 0)
    return "linear_assignment agrees with scipy"


def _check_backend(backend: str, device: torch.device, timed: bool) -> Iterator[tuple[str, str, str]]:
    """Yields each check's name, status and detail."""
    try:
        kernel = backends.choose(backend, device)
    except UnusableError as error:
        if isinstance(error, FailedError) or device.type != "cpu" or backend != "triton":
            yield "first use", "FAILED" if isinstance(error, FailedError) else "absent", str(error)
        return
    checks: dict[str, Check] = {"every kind": every_kind, "training call": training_call}
    if backend == "triton":
        checks |= {"own kind": own_kind, "segment, pose": masks_and_keypoints, "matching": matching}
    if backend != "reference":
        yield "first use", "ok", kernel.detail
        checks |= {"oriented boxes": oriented_boxes, "criterion": criterion}
        if device.type == "cuda":
            checks |= {"side stream": side_stream, "graph replay": graph_replay}
        checks["speed"] = against_eager
    for name, check in checks.items():
        try:
            if timed or name != "speed":
                yield name, "ok", check(backend, device)
        except Exception as error:
            timed = False  # the speed of a wrong result means nothing
            yield name, "FAILED", str(error) if isinstance(error, FailedError) else f"{type(error).__name__}: {error}"


def run_checks(timed: bool) -> Iterator[dict[str, str]]:
    """Checks each backend on each device. A status is "ok", "FAILED", or "absent" if the backend is not installed."""
    for device in backends.devices():
        for backend in ("triton", "native", "reference"):
            for check, status, text in _check_backend(backend, device, timed):
                detail = " ".join(text.split())
                yield {"device": str(device), "backend": backend, "check": check, "status": status, "detail": detail}


def describe_machine() -> dict[str, str]:
    found = {"python": f"{platform.python_version()} on {platform.platform()}", "smoothciou_kernels": __version__}
    for package in ("torch", "triton", "triton-windows", "numpy", "ultralytics"):
        for installed in metadata.distributions(name=package):
            found.setdefault(package, installed.version)
    for device in backends.devices()[1:]:
        major, minor = torch.cuda.get_device_capability(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"sm_{major}{minor}, CUDA {torch.version.cuda}"
        found[str(device)] = f"{torch.cuda.get_device_name(device)}, {toolkit}"
    return found
