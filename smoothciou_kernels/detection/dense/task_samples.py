"""Sample batches on which the kernels for masks and keypoints are compared with PyTorch at first use.

Each function takes a form of the criterion, and returns its results by name. The sizes are those of a usual model, so
that little is compiled for this alone.
"""

from types import ModuleType

import torch
from torch import Tensor

from . import pytorch
from .arguments import checked_assigner
from .task_types import Flow, Keypoints, Masks
from .types import Assigner, Head, Labels

_IMAGES, _CLASSES, _OBJECTS, _PROTOTYPES, _KEYPOINTS = 2, 3, 6, 32, 3
_IMAGE_SIZE, _STRIDES, _ANCHORS, _MASK_SIZE = (64, 112), (8, 16, 32), 8 * 14 + 4 * 7 + 2 * 4, (16, 28)
_TOP_K = 3


class _Sample:
    def __init__(self, form: ModuleType, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)  # its own, so that the user's is left alone
        self.form, self.device, self.dtype = form, device, dtype
        rows = torch.arange(_OBJECTS, dtype=torch.float32, device="cpu")
        labels = Labels(rows % _IMAGES, rows % _CLASSES, 0.3 + 0.4 * self.noise(_OBJECTS, 4))
        logits = 0.5 + 3 * self.noise(_IMAGES, 4, _ANCHORS), 4 * self.noise(_IMAGES, _CLASSES, _ANCHORS) - 4
        on_cpu = Head(*logits, _IMAGE_SIZE, _STRIDES)
        assignment = pytorch.assign(on_cpu, labels, checked_assigner(Assigner(_TOP_K), on_cpu), "reference")
        self.head = Head(self.output(logits[0]), self.output(logits[1]), _IMAGE_SIZE, _STRIDES)
        self.labels, self.anchor_labels = Labels(*(part.to(device) for part in labels)), assignment.label.to(device)

    def noise(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def output(self, values: Tensor) -> Tensor:
        """PyTorch gets the same rounded values in float32."""
        values = values.to(self.dtype)
        return (values.float() if self.form is pytorch else values).to(self.device).requires_grad_()

    def masks(self) -> Masks:
        """In quarters, a logit is exact, so its sign cannot depend on the order of a sum."""
        coefficients, prototypes = (
            self.output((6 * self.noise(_IMAGES, _PROTOTYPES, *size) - 3).round() / 4)
            for size in ((_ANCHORS,), _MASK_SIZE)
        )
        return Masks(coefficients, prototypes, (4 * self.noise(_IMAGES, *_MASK_SIZE)).byte().to(self.device))

    def keypoints(self) -> Keypoints:
        truth = (0.3 + 0.4 * self.noise(_OBJECTS, _KEYPOINTS, 3)).to(self.device)
        truth[..., 2] = truth[..., 2] > 0.4
        sigmas = (0.2 + 0.2 * self.noise(_KEYPOINTS)).to(self.device)
        return Keypoints(self.output(self.noise(_IMAGES, 3 * _KEYPOINTS, _ANCHORS) - 0.5), truth, sigmas)

    def with_gradients(self, losses: Tensor, **outputs: Tensor) -> dict[str, Tensor]:
        upstream = (0.5 + self.noise(*losses.shape)).to(self.device)
        grads = torch.autograd.grad(losses, list(outputs.values()), upstream)
        return {"a loss": losses.detach()} | {f"a {name}'s gradient": g for name, g in zip(outputs, grads, strict=True)}

    def assignment(self, assigner: Assigner, backend: str) -> dict[str, Tensor]:
        label, weight = self.form.assign(self.head, self.labels, checked_assigner(assigner, self.head), backend)
        return {"an anchor's label": label, "an anchor's weight": weight}


def mask_loss(form: ModuleType, _: str, device: torch.device, dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    masks = sample.masks()
    loss = form.mask_loss(sample.head, sample.labels, sample.anchor_labels, masks, 7.5)
    return sample.with_gradients(loss, coefficient=masks.coefficients, prototype=masks.prototypes)


def semantic_loss(form: ModuleType, _: str, device: torch.device, dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    logits = sample.output(4 * sample.noise(_IMAGES, _CLASSES, 20, 28) - 2)
    classes = ((_CLASSES + 1) * sample.noise(_IMAGES, 20, 28) - 1).floor().to(device)
    return sample.with_gradients(form.semantic_loss(logits, classes, 750.0), logit=logits)


def keypoint_losses(form: ModuleType, _: str, device: torch.device, dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    keypoints = sample.keypoints()
    losses = form.keypoint_losses(sample.head, sample.labels, sample.anchor_labels, keypoints, None, (12.0, 1.0))
    return sample.with_gradients(losses, keypoint=keypoints.predicted)


def flow_losses(form: ModuleType, _: str, device: torch.device, dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    keypoints, spreads = sample.keypoints(), sample.output(2 * sample.noise(_IMAGES, 2 * _KEYPOINTS, _ANCHORS) - 1)
    flow = Flow(spreads, keypoints.sigmas + 1, lambda errors: errors.square().sum(1) / -2, _TOP_K)
    losses = form.keypoint_losses(sample.head, sample.labels, sample.anchor_labels, keypoints, flow, (12.0, 1.0, 0.5))
    return sample.with_gradients(losses, keypoint=keypoints.predicted, spread=spreads)


def ranking_by_masks(
    form: ModuleType, backend: str, device: torch.device, dtype: torch.dtype, seed: int
) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    return sample.assignment(Assigner(overlap=sample.masks()), backend)


def ranking_by_keypoints(
    form: ModuleType, backend: str, device: torch.device, dtype: torch.dtype, seed: int
) -> dict[str, Tensor]:
    sample = _Sample(form, device, dtype, seed)
    return sample.assignment(Assigner(level_range=(2.0, 4.0), overlap=sample.keypoints()), backend)


SAMPLES = (mask_loss, semantic_loss, keypoint_losses, flow_losses, ranking_by_masks, ranking_by_keypoints)
