"""Replaces one model's `loss_function` with the set loss."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .._adapters.attach import RUNNING_MEAN, Attachment, Patch
from ..core.box_term import BoxTerm
from ..core.kind_check import check_kind
from ..detection.queries.matcher import PairFunction, stock_losses
from ..detection.queries.set_loss import set_loss
from ..detection.upload import upload
from ..kinds.registry import Kind, resolve
from .families import Family, Step, family_of, processes
from .labels import Labels, gather_objects
from .sample import trial

Model = TypeVar("Model", bound=nn.Module)


def _loss(family: Family, backend: str, chosen: PairFunction | None = None, overlap: PairFunction | None = None) -> Any:
    """A function with the arguments and the result of transformers' own."""

    def loss(logits: Any, labels: Any, device: Any, pred_boxes: Any, config: Any, *rest: Any, **named: Any) -> Any:
        step = Step(config, gather_objects(labels, pred_boxes), logits, pred_boxes, overlap, backend)
        parts, extras = family.read(step, *rest, **named)
        total, terms = set_loss(parts, chosen or partial(stock_losses, "giou", backend), weighted=family.denoises)
        layers = zip(parts[0].suffixes, parts[0].logits, parts[0].boxes, strict=True)
        auxiliary = [{"logits": a, "pred_boxes": b} for suffix, a, b in layers if suffix not in ("", "_enc")]
        for outputs, more in zip(auxiliary, extras, strict=False):
            outputs |= more
        return total, terms, auxiliary if config.auxiliary_loss else None

    return loss


class _LossFunction(Patch):
    replaces_giou: bool
    matcher: BoxTerm | None  # None keeps GIoU

    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        super().__init__(model, stock)
        self.family = family_of(model)
        self.watched: nn.Module | None = None
        self.input_size: tuple[int, ...] | None = None
        self.pixel_mask: Tensor | None = None

    def attach(self) -> None:
        super().attach()
        stock = self.model.save_pretrained
        self.model.save_pretrained = Attachment(partial(self._save_pretrained, stock), stock)

    def watch_input(self) -> None:
        """Hooks the inner model, since PEFT calls the outer model's `forward` directly, which skips its hooks."""
        if self.watched not in self.model.base_model.modules():  # a wrapper around it does no harm
            self.watched, self.input_size, self.pixel_mask = self.model.base_model, None, None
            self.watched.register_forward_pre_hook(Attachment(self._record_input), with_kwargs=True)

    def verify_loss(self, chosen: str | None) -> None:
        # Among several processes the loss communicates, so they all verify together, in their first step.
        if max(processes()) == 1:
            self._verify_on(chosen, torch.device("cpu"))

    def _verify_on(self, chosen: str | None, device: torch.device) -> bool:
        run = partial(trial, config=self.model.config, family=self.family, device=device)
        ours, case = _loss(self.family, "reference"), (processes(), self.model.config.auxiliary_loss)
        return self.verify(chosen, case, partial(run, ours), partial(run, self.stock), device)

    @torch.compiler.disable  # the number of objects changes at every step, and scipy cannot be compiled
    def __call__(self, logits: Tensor, labels: Labels, *arguments: Any, **options: Any) -> Any:
        if not self._verify_on(self.chosen, logits.device):
            return self.stock(logits, labels, *arguments, **options)
        scheduled = [name for term in (self.term, self.matcher) if term for name in term.scheduled]
        if scheduled and self.model.training and "progress" not in vars(self):
            raise RuntimeError(
                f"{scheduled[0]} has a schedule, but the patch does not know how far training has come. Give Trainer "
                "callbacks=[ScheduleCallback()], or call set_progress(model, progress) in your own loop. "
                "Both are in smoothciou_kernels.transformers."
            )
        scales = cache(partial(self._pixel_scales, labels, logits.device))
        chosen = partial(self._chosen_losses, scales) if self.replaces_giou else None
        overlap = partial(self._overlaps, self.matcher, scales) if self.matcher else None
        return _loss(self.family, self.backend, chosen, overlap)(logits, labels, *arguments, **options)

    def _record_input(self, _module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self.chosen:
            pixels = arguments[0] if arguments else options.get("pixel_values")
            self.input_size = None if pixels is None else tuple(pixels.shape[-2:])
            self.pixel_mask = options.get("pixel_mask")

    def _pixel_scales(self, labels: Labels, device: torch.device) -> Tensor:
        """(images, 4): each image's width and height, twice. Fractions of them would distort angles and distances."""
        self.watch_input()  # forgets the sizes that a replaced inner model saw
        if all("size" in label for label in labels):  # as the image processor wrote them
            heights, widths = torch.stack([torch.as_tensor(label["size"]) for label in labels]).unbind(1)
        elif self.pixel_mask is not None:  # padding lies below and to the right
            heights, widths = self.pixel_mask[:, :, 0].sum(1), self.pixel_mask[:, 0].sum(1)
        elif self.input_size is not None:
            return upload(np.tile(np.array(self.input_size[::-1], np.float32), (len(labels), 2)), device)
        else:
            raise ValueError(
                f'{self.chosen} needs boxes in pixels, so each image\'s labels need a "size". '
                "If you replaced the inner model, call patch again."
            )
        scales = torch.stack((widths, heights) * 2, 1).float()
        return upload(scales.numpy(), device) if scales.is_cpu else scales.to(device)

    def _chosen_losses(self, scales: Callable[[], Tensor], pred: Tensor, target: Tensor, images: Tensor) -> Tensor:
        scale = scales()[images]
        return self.box_losses(pred * scale, target * scale, "cxcywh", self.input_size)

    def _overlaps(self, term: BoxTerm, scales: Any, pred: Tensor, target: Tensor, images: Tensor) -> Tensor:
        if not len(pred):  # a user's function may take the maximum of its rows
            return pred.float().sum(-1)
        scale = scales()[images][:, None, None]
        return self.for_step(term, self.input_size).overlap(pred * scale, target * scale, "cxcywh", self.backend)

    def _save_pretrained(
        self, stock: Callable[..., Any], save_directory: Any, is_main_process: bool = True, *others: Any, **options: Any
    ) -> Any:
        """Saves the running mean twice: in the weights for `Trainer`, and in the config for `from_pretrained`."""
        if (mean := self.term.running_mean) is None:
            vars(self.model.config).pop(RUNNING_MEAN, None)
            return stock(save_directory, is_main_process, *others, **options)
        setattr(self.model.config, RUNNING_MEAN, mean.item())
        weights = (others[0] if others else options.pop("state_dict", None)) or self.model.state_dict()
        return stock(save_directory, is_main_process, {**weights, RUNNING_MEAN: mean.clone()}, *others[1:], **options)


def _term(kind: Kind, settings: dict[str, Any]) -> BoxTerm:
    if kind.name == "smooth_ciou":  # queries start far from their objects
        settings = {"diagonal": "enclosing"} | settings
    return BoxTerm.checked(kind, settings, schedules=True)


def patch(model: Model, kind: Any = None, *, match_with: Any = None, backend: str = "auto", **settings: Any) -> Model:
    """Gives one model a faster loss, and optionally another box loss. Then train it as before.

    Args:
        model: an object detector of the DETR family, such as DETR, RT-DETR, D-FINE or RF-DETR.
        kind: the box loss that replaces GIoU, as in `box_loss`. None keeps the model's own loss and numbers.
        match_with: the kind whose score replaces GIoU in the matcher. None keeps the model's own matches.
        backend: as in `box_loss`.
        settings: those of `kind`, and those of `match_with` with the prefix `match_`. A pair (first, last) is a
            schedule: see `ScheduleCallback`. Smooth CIoU's `diagonal` defaults to "enclosing" here.

    Returns:
        The same model. Its inputs and outputs keep their names and shapes.

    >>> from transformers import YolosConfig, YolosForObjectDetection
    >>> config = YolosConfig(hidden_size=12, num_hidden_layers=1, image_size=[32, 32])
    >>> model = patch(YolosForObjectDetection(config), kind="siou")
    >>> labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}]
    >>> model(torch.rand(1, 3, 32, 32), labels=labels).loss.backward()
    """
    family_of(model)
    loss_kind, matcher = resolve("giou" if kind is None else kind), None
    chosen = [] if kind is None else [loss_kind.name]
    if match_with is not None:
        (match_kind := resolve(match_with)).check_ranks()
        names = [name for name in settings if name.startswith("match_") and name not in loss_kind.defaults]
        matcher = _term(match_kind, {name.removeprefix("match_"): settings.pop(name) for name in names})
        check_kind(matcher)
        chosen.append(f"match_with={match_kind.name}")
    term, mean = _term(loss_kind, settings), getattr(model.config, RUNNING_MEAN, None)
    applied = _LossFunction.apply(model, "loss_function", term, backend, " and ".join(chosen) or None, mean)
    applied.replaces_giou, applied.matcher = kind is not None, matcher
    return model
