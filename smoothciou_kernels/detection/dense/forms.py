"""Chooses between a term's two forms, and compares the kernels with the reference before a variant first runs."""

import functools
import importlib
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ...core import backends, compat
from ...core.backends import verify
from ...core.box_term import BoxTerm
from ...kinds.definition import REQUIRED
from .types import Head, Labels, level_shapes

IMAGES, CLASSES, OBJECTS = 2, 3, 6
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}
Results = dict[str, Tensor]  # by the names that an error gives them


class Sample:
    """Makes a small batch for one form. Its tensors are like those of a real call, so it compiles the same variant."""

    def __init__(self, form: Any, backend: str, device: torch.device, seed: int) -> None:
        self.form, self.backend, self.device = form, backend, device
        self.generator = torch.Generator().manual_seed(seed)  # its own, so that the user's is left alone

    def noise(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def placed(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def output(self, values: Tensor, like: Tensor) -> Tensor:
        """The reference gets the same rounded values in float32."""
        values = values.to(like.dtype)
        return self.placed(values.float() if self.backend == "reference" else values).requires_grad_()

    def head(self, like: Head) -> Head:
        """It has more anchors than one block."""
        size = 8 * min(like.strides), 14 * min(like.strides)
        anchors, bins = sum(rows * columns for rows, columns in level_shapes(size, like.strides)), like.bins
        boxes = 2 * self.noise(IMAGES, 4, bins, anchors) + (1 - torch.arange(bins, device="cpu")[:, None] // 2)
        classes, angles = 4 * self.noise(IMAGES, CLASSES, anchors) - 4, 7 * self.noise(IMAGES, 1, anchors) - 3
        logits = self.output(boxes.flatten(1, 2), like.box_logits), self.output(classes, like.class_logits)
        return Head(*logits, size, like.strides, None if like.angles is None else self.output(angles, like.angles))

    def labels(self, head: Head, rows: int = OBJECTS) -> Labels:
        """They overlap, so anchors are contested. Further rows are padding."""
        row, boxes = torch.arange(rows, dtype=torch.float32, device="cpu"), 0.3 + 0.4 * self.noise(rows, 4)
        boxes = boxes if head.angles is None else torch.cat((boxes, 3 * self.noise(rows, 1) - 1), 1)
        return Labels(*map(self.placed, (torch.where(row < OBJECTS, row % IMAGES, -1), row % CLASSES, boxes)))

    def anchor_labels(self, head: Head) -> Tensor:
        """A quarter of the anchors are positives, and an image's first object has most of them."""
        place = (25 * self.noise(IMAGES, head.box_logits.shape[2]) - 3).clamp(min=0).int()
        row = IMAGES * place + torch.arange(IMAGES, device="cpu")[:, None]
        return self.placed(torch.where(row < OBJECTS, row, -1).int())

    def term(self, like: BoxTerm) -> BoxTerm:
        """The same kind and choices with its default numbers, since the user's may be out of range."""
        kind, given = like.kind, like.settings
        kept = [name for name in given if name in kind.choices or kind.defaults[name] is REQUIRED]
        term = BoxTerm(kind, {name: given[name] for name in kept if name not in kind.filled}).on_samples()
        for name, value in given.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                number = float(term.settings.get(name, kind.defaults[name]))
                term.settings[name] = torch.tensor(number, dtype=value.dtype, device=self.device)
        return term

    def with_gradients(self, losses: Tensor, **outputs: Tensor | None) -> Results:
        leaves = {f"a {name} gradient": leaf for name, leaf in outputs.items() if leaf is not None}
        grads = torch.autograd.grad(losses, list(leaves.values()), self.placed(0.5 + self.noise(*losses.shape)))
        return {"a loss": losses.detach(), **dict(zip(leaves, grads, strict=True))}


def variant_of(term: BoxTerm) -> Hashable:
    """What a kernel is compiled for: the formula, and which of its numbers lie in memory."""
    return term.kind, *[v if k in term.kind.choices else getattr(v, "dtype", None) for k, v in term.settings.items()]


class Forms:
    """The modules `reference` and `kernels` of one term. `sample` takes a Sample and the arguments of a real call."""

    def __init__(self, name: str, package: str, sample: Callable[..., Results]) -> None:
        self.name, self.sample = name, sample
        self.load = functools.cache(lambda module: importlib.import_module(module, package))

    def _compare(self, backend: str, device: torch.device, like: tuple[Any, ...]) -> None:
        for seed in range(2):
            found = self.sample(Sample(self.load(".kernels"), backend, device, seed), *like)
            expected = self.sample(Sample(self.load(".reference"), "reference", torch.device("cpu"), seed), *like)
            for name, values in expected.items():
                verify.require_close(name, found[name], values)

    def choose(self, backend: str, outputs: tuple[Any, ...], variant: Hashable, *like: Any) -> ModuleType:
        """The form for these outputs of a network, of which any but the first may be None.

        Their dtypes and `variant` select the compiled code.
        """
        kernel = backends.choose(backend, outputs[0].device)
        if kernel.name != "triton":
            return self.load(".reference")
        key = self.name, variant, *[None if part is None else part.dtype for part in outputs]
        if not verify.verified(kernel, key, lambda: self._compare(backend, kernel.device, like), backend):
            return self.load(".reference")
        is_traced = compat.is_observed() and (torch.jit.is_tracing() or get_proxy_mode() is not None)
        if is_traced or not _PLAIN.issuperset(map(type, outputs)):
            raise RuntimeError("the Triton detection criterion takes plain tensors and cannot be traced")
        return self.load(".kernels")
