"""The loss that a user chose for a model, with the settings that an adapter fills in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import kinds
from ..functional import box_loss
from ..modules import BoxLoss, check_kind, update_running_mean


class ChosenLoss:
    def __init__(self, kind: Any, settings: Mapping[str, Any], backend: str, *, is_own: bool = False) -> None:
        """`is_own` says that the user chose no kind, so the model's numbers are to be kept."""
        found = kinds.resolve(kind)
        self.name, self.kind = found.name, found.name if found.built_in else found.function
        self.backend, self.is_own = backend, is_own
        self.needs_diagonal = "image_diagonal" in found.defaults and "image_diagonal" not in settings
        # Built only to refuse a wrong setting or backend now, and not at the first step.
        BoxLoss(self.kind, box_format="xyxy", backend=backend, **settings, **self._diagonal((640, 640)))
        check_kind(found, settings)
        self.settings, self._start_was_given = dict(settings), "running_mean" in settings
        # No buffer: it would enter the state dict, and model.half() would round it.
        self.running_mean: Tensor | None = None
        if "running_mean" in found.defaults:
            self.running_mean = torch.tensor(float(self.settings.pop("running_mean", 1)), dtype=torch.float32)

    def go_on_from(self, mean: Tensor | float | None) -> None:
        """Takes up an earlier running mean, unless the user gave one."""
        if mean is not None and self.running_mean is not None and not self._start_was_given:
            self.running_mean = torch.as_tensor(mean, dtype=torch.float32)

    def _diagonal(self, input_size: Sequence[int] | None) -> dict[str, Any]:
        if not self.needs_diagonal:
            return {}
        if input_size is None:
            raise RuntimeError(
                f"{self.name} needs the input's size, which the patch has not seen. If you replaced a part of the "
                "model, patch it again. If that does not help, give patch an image_diagonal."
            )
        return {"image_diagonal": math.hypot(*input_size)}

    def __call__(
        self, pred: Tensor, target: Tensor, box_format: str, input_size: Sequence[int] | None, training: bool
    ) -> Tensor:
        """Each row's loss. Call it once a step."""
        if callable(self.kind) and not pred.numel():  # a user's function may take the maximum of its rows
            return pred.float().sum(-1)
        settings: dict[str, Any] = self.settings | self._diagonal(input_size)
        if self.running_mean is not None:
            # torchvision gives losses only in training mode, so validation there is told by no_grad().
            mean = self.running_mean.to(pred.device, copy=True)  # an earlier call's backward may need the old one
            if training and torch.is_grad_enabled():
                update_running_mean(mean, pred, target, box_format=box_format, backend=self.backend)
                self.running_mean = mean
            settings["running_mean"] = mean
        return box_loss(
            pred, target, box_format=box_format, kind=self.kind, reduction="none", backend=self.backend, **settings
        )
