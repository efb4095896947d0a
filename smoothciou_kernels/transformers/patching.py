"""Puts our loss in the place of one model's `loss_function`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import kinds
from .._adapters.attach import Attachment
from .._adapters.patch import RUNNING_MEAN, Patch, known_name
from ..core.box_term import BoxTerm
from .detr import Result, detr_loss, processes
from .labels import Labels, RowLosses, own_losses
from .rt_detr import rt_detr_loss
from .sample import trial

Model = TypeVar("Model", bound=nn.Module)
_FAMILIES = {
    "DetrForObjectDetection": "softmax",
    "YolosForObjectDetection": "softmax",
    "ConditionalDetrForObjectDetection": "focal",
    "DeformableDetrForObjectDetection": "focal",
    "RTDetrForObjectDetection": "rt_detr",
    "RTDetrV2ForObjectDetection": "rt_detr",
}
_LOSSES: dict[str, Callable[..., Result]] = {
    "softmax": partial(detr_loss, True),
    "focal": partial(detr_loss, False),
    "rt_detr": rt_detr_loss,
}


def _giou(backend: str) -> RowLosses:
    return lambda pred, target, _images: own_losses("giou", pred, target, backend)


class _LossFunction(Patch):
    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        super().__init__(model, stock)
        self.family = _FAMILIES[known_name(model, "transformers", _FAMILIES)]
        self.watched: nn.Module | None = None
        self.input_size: tuple[int, ...] | None = None
        self.pixel_mask: Tensor | None = None

    def attach(self) -> None:
        super().attach()
        stock = self.model.save_pretrained
        self.model.save_pretrained = Attachment(partial(self._save_pretrained, stock), stock)

    def watch_input(self) -> None:
        """On the inner model, since PEFT calls the outer one's `forward` and so passes its hooks by."""
        if self.watched not in self.model.base_model.modules():  # a wrapper around it does no harm
            self.watched, self.input_size, self.pixel_mask = self.model.base_model, None, None
            self.watched.register_forward_pre_hook(Attachment(self._note_input), with_kwargs=True)

    def check_at_start(self, chosen_kind: str | None) -> None:
        if processes() == 1:  # among several the loss communicates, so all must compare together: at their first step
            self._fits_on(chosen_kind, torch.device("cpu"))

    def _fits_on(self, chosen_kind: str | None, device: torch.device) -> bool:
        ours = partial(_LOSSES[self.family], _giou("reference"), "reference")
        run = partial(trial, config=self.model.config, family=self.family, device=device)
        case = processes(), self.model.config.auxiliary_loss
        return self.fits(chosen_kind, case, partial(run, ours), partial(run, self.stock), device)

    @torch.compiler.disable  # the number of objects changes at every step, and scipy cannot be compiled
    def __call__(self, logits: Tensor, labels: Labels, *arguments: Any, **options: Any) -> Result:
        if not self._fits_on(self.chosen_kind, logits.device):
            return self.stock(logits, labels, *arguments, **options)
        rows = _giou(self.backend) if self.is_own else partial(self._chosen_losses, labels)
        return _LOSSES[self.family](rows, self.backend, logits, labels, *arguments, **options)

    def _note_input(self, _module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not self.is_own:
            pixels = arguments[0] if arguments else options.get("pixel_values")
            self.input_size = None if pixels is None else tuple(pixels.shape[-2:])
            self.pixel_mask = options.get("pixel_mask")

    def _image_sizes(self, labels: Labels, device: torch.device) -> Tensor:
        """(images, 2): the height and width that each image's boxes are fractions of."""
        if all("size" in label for label in labels):  # as the image processor wrote them
            return torch.stack([torch.as_tensor(label["size"]) for label in labels]).to(device)
        if self.pixel_mask is not None:  # padding lies below and to the right
            return torch.stack((self.pixel_mask[:, :, 0].sum(1), self.pixel_mask[:, 0].sum(1)), 1).to(device)
        if self.input_size is None:
            raise ValueError(
                f'{self.term.kind.name} takes boxes in pixels: give each image\'s labels a "size". '
                "If you replaced the inner model, patch again."
            )
        return torch.stack([torch.full((len(labels),), side, device=device) for side in self.input_size], 1)

    def _chosen_losses(self, labels: Labels, pred: Tensor, target: Tensor, images: Tensor) -> Tensor:
        """Every kind gets pixels: fractions of an oblong image would bend angles and distances."""
        self.watch_input()  # forgets the sizes that a replaced inner model saw
        scale = self._image_sizes(labels, pred.device).flip(1).repeat(1, 2).float()[images]
        return self.row_losses(pred * scale, target * scale, "cxcywh", self.input_size)

    def _save_pretrained(
        self, stock: Callable[..., Any], save_directory: Any, is_main_process: bool = True, *others: Any, **options: Any
    ) -> Any:
        """safetensors keeps no metadata. `Trainer` resumes from the weights, and `from_pretrained` keeps the config."""
        if (mean := self.term.running_mean) is None:
            vars(self.model.config).pop(RUNNING_MEAN, None)
            return stock(save_directory, is_main_process, *others, **options)
        setattr(self.model.config, RUNNING_MEAN, mean.item())
        weights = (others[0] if others else options.pop("state_dict", None)) or self.model.state_dict()
        return stock(save_directory, is_main_process, {**weights, RUNNING_MEAN: mean.clone()}, *others[1:], **options)


def patch(model: Model, kind: Any = None, *, backend: str = "auto", **settings: Any) -> Model:
    """Gives this one model the fused loss, and returns it.

    Args:
        model: DETR, YOLOS, Conditional DETR, Deformable DETR or RT-DETR, for object detection.
        kind: takes GIoU's place in the loss, as in `box_loss`. None keeps the model's own loss and numbers.
        backend: as in `box_loss`.
        settings: the kind's. Smooth CIoU's `diagonal` is "enclosing" here, since queries start far from their objects.
    """
    known_name(model, "transformers", _FAMILIES)
    chosen = kinds.resolve("giou" if kind is None else kind)
    if chosen.name == "smooth_ciou":
        settings.setdefault("diagonal", "enclosing")
    term, mean = BoxTerm.checked(chosen, settings), getattr(model.config, RUNNING_MEAN, None)
    _LossFunction.apply(model, "loss_function", term, backend, is_own=kind is None, mean=mean)
    return model
