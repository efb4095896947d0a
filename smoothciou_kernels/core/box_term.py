"""A kind together with its settings and its running state. `BoxLoss`, the criteria and every adapter hold one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kinds.pair import IMAGE_DIAGONAL, RUNNING_MEAN, Scalar
from ..kinds.registry import Kind, resolve
from .autograd import loss
from .options import OVERLAP

MOMENTUM = 0.01  # of Wise-IoU's running mean
LEAST_MEAN = 1e-12  # a run of perfect boxes must not take it to 0


class BoxTerm:
    """The methods that change a setting return a new term. Only `for_batch` changes this one, by moving its mean."""

    def __init__(self, kind: Kind, settings: dict[str, Any]) -> None:
        self.kind, self.settings = kind, settings

    @classmethod
    def checked(cls, kind: Any, settings: Mapping[str, Any], *, schedules: bool = False) -> "BoxTerm":
        """Checks the settings and adds the defaults. Those that an adapter fills in may be left out.

        With `schedules`, a number may be a pair (first, last). Call `at` before using such a term.
        """
        kind = resolve(kind)
        settings = kind.spelled_out(settings)
        pairs = {name: value for name, value in settings.items() if schedules and isinstance(value, tuple | list)}
        pairs = {name: ends for name, ends in pairs.items() if name in kind.numbers}
        for name, ends in pairs.items():
            if len(ends) != 2:
                raise ValueError(f"{name} must be a number or a pair (first, last), not {ends!r}")
        first, last = (
            kind.checked({**settings, **{name: ends[end] for name, ends in pairs.items()}}, kind.filled)
            for end in (0, -1)
        )
        return cls(kind, first | {name: (first[name], last[name]) for name in pairs if first[name] != last[name]})

    @property
    def scheduled(self) -> dict[str, tuple[float, float]]:
        return {name: value for name in self.kind.numbers if isinstance(value := self.settings.get(name), tuple)}

    def at(self, progress: float) -> "BoxTerm":
        """With each scheduled setting at its value for this point of training, from 0 to 1."""
        now = {name: first * (1 - progress) + last * progress for name, (first, last) in self.scheduled.items()}
        return BoxTerm(self.kind, self.settings | now)

    @property
    def running_mean(self) -> Any:
        """None if the kind has none, or if it has not been set."""
        return self.settings.get(RUNNING_MEAN) if self.kind.has_mean else None

    def with_mean(self, mean: Scalar) -> "BoxTerm":
        return BoxTerm(self.kind, self.settings | {RUNNING_MEAN: mean}) if self.kind.has_mean else self

    def with_own_mean(self, start: Scalar | None = None) -> "BoxTerm":
        """With its running mean in a new float32 tensor. It starts at the setting, or else at `start`, or else at 1."""
        start = next(value for value in (self.running_mean, start, 1.0) if value is not None)
        return self.with_mean(torch.as_tensor(start).detach().to(torch.float32, copy=True))

    @property
    def needs_image_size(self) -> bool:
        return IMAGE_DIAGONAL in self.kind.filled and IMAGE_DIAGONAL not in self.settings

    def on_image(self, diagonal: Scalar) -> "BoxTerm":
        """For boxes in an image with this diagonal, unless the user has given one."""
        return BoxTerm(self.kind, self.settings | {IMAGE_DIAGONAL: diagonal}) if self.needs_image_size else self

    def on_samples(self) -> "BoxTerm":
        """For a trial on sample boxes: what an adapter would fill in gets a usual value."""
        return self.on_image(400.0) if self.running_mean is not None else self.on_image(400.0).with_mean(0.5)

    def for_batch(
        self, pred: Tensor, target: Tensor, box_format: str, backend: str, *, mask: Tensor | None = None, moves: bool
    ) -> "BoxTerm":
        """The term for this batch's loss. If it `moves`, the running mean first takes a step towards the batch's.

        The result holds a copy of the mean, since the next batch may move it before this one's backward pass.
        """
        mean = self.running_mean
        if mean is None:
            return self
        if moves and pred.numel() and target.numel():
            self.settings[RUNNING_MEAN] = mean = mean.to(pred.device)
            with torch.no_grad():
                batch = loss(("iou", box_format, "mean", backend), pred, target, None, mask, None, {}, False)
                usable = batch.isfinite() if mask is None else batch.isfinite() & mask.any()
                moved = torch.lerp(mean, batch.to(mean.dtype).clamp(LEAST_MEAN, 1), MOMENTUM)
                mean.copy_(torch.where(usable, moved, mean))
        return self.with_mean(mean.to(pred.device, copy=True))

    def __call__(
        self,
        pred: Tensor,
        target: Tensor,
        box_format: str,
        reduction: str,
        backend: str,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        avg_factor: Scalar | None = None,
    ) -> Tensor:
        """As `box_loss`."""
        choices = self.kind, box_format, reduction, backend
        return loss(choices, pred, target, weight, mask, avg_factor, self.settings, False)

    def overlap(self, boxes1: Tensor, boxes2: Tensor, box_format: str, backend: str) -> Tensor:
        """The score of each pair of the broadcast boxes, without a gradient. See `box_overlap`."""
        self.kind.check_ranks()
        with torch.no_grad():
            return self(boxes1, boxes2, box_format, OVERLAP, backend)

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.kind.name} ({listed})" if listed else self.kind.name
