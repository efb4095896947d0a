"""The checks of results. Each returns what it found, or raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kinds
from ..core.backends.interface import FailedError, Kernel
from ..core.backends.verify import require_close, sample
from ..core.box_term import BoxTerm
from ..detection import Head, Labels, detection_loss
from ..functional import box_loss, box_loss_and_grad
from ..kinds.registry import FORMULAS

Check = Callable[[str, torch.device], str]
# docs/losses.md promises these. The gradient's is times the pair's shortest side.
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

    def load(self, seed: int) -> None:
        for tensor, new in zip(self.tensors, self.batch(seed), strict=True):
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
            step.load(seed)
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
            for tensor, new in zip(step.tensors, late, strict=True):
                tensor.copy_(new)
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
                step.load(seed)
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


def checks_for(kernel: Kernel, device: torch.device) -> dict[str, Check]:
    checks: dict[str, Check] = {"every kind": every_kind, "training call": training_call}
    if kernel.name == "triton":
        checks["own kind"] = own_kind
    if kernel.name != "reference":
        checks["criterion"] = criterion
    if kernel.name != "reference" and device.type == "cuda":
        checks |= {"side stream": side_stream, "graph replay": graph_replay}
    return checks
