"""Replaces one model's `loss_function` with the set loss."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.loss.loss_utils import LOSS_MAPPING

from .._adapters.attach import RUNNING_MEAN, Attachment
from .._adapters.scanner import Library, Scan, name_of, reached
from .._adapters.set_loss import SetLossPatch, set_progress
from ..detection.queries.families import FAMILIES, refusal
from ..detection.queries.matcher import Overlap
from ..detection.queries.objects import Targets
from ..detection.queries.set_loss import processes
from .reading import accelerate_processes, loss
from .sample import trial

Model = TypeVar("Model", bound=nn.Module)
_TRANSFORMERS = Library("transformers")
_PLUMBING = ("accelerate.", "transformers.utils.", "transformers.distributed.")  # they find libraries and processes


def _family_name(model: Any) -> str:
    """By the model's loss function or, if the user has replaced that, by the one that transformers maps it to."""
    # transformers also maps detectors that cannot be trained, such as OWL-ViT. They never call their loss function.
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in type(model).__mro__ if "forward" in vars(base)]
    if any(inspect.isfunction(forward) and "loss_function" in forward.__code__.co_names for forward in forwards):
        for function in (model.loss_function, LOSS_MAPPING.get(getattr(model, "loss_type", ""))):
            if (name := getattr(getattr(function, "stock", function), "__name__", "")) in FAMILIES:
                return name
    raise refusal(model, "transformers")


class _LossFunction(SetLossPatch):
    def __init__(self, model: Any, stock: Callable[..., Any]) -> None:
        super().__init__(model, stock)
        self.name, self.is_mapped = _family_name(model), self.stock is LOSS_MAPPING.get(getattr(model, "loss_type", ""))
        self.watched: nn.Module | None = None
        self.pixel_mask: Tensor | None = None

    def attach(self) -> None:
        super().attach()
        for name, ours in (("save_pretrained", self._save_pretrained), ("load_adapter", self._load_adapter)):
            setattr(self.model, name, Attachment(partial(ours, stock := getattr(self.model, name)), stock))

    def watch_input(self) -> None:
        """Hooks the inner model, since PEFT calls the outer model's `forward` directly, which skips its hooks."""
        if self.watched not in self.model.base_model.modules():  # a wrapper around it does no harm
            self.watched, self.input_size, self.pixel_mask = self.model.base_model, None, None
            self.watched.register_forward_pre_hook(Attachment(self._record_input), with_kwargs=True)

    def verify_loss(self, chosen: str | None, trusts_source: bool = False) -> None:
        # Among several processes the loss communicates, so they all verify together, in their first step.
        if accelerate_processes() == processes() == 1:
            self._is_stock(chosen, trusts_source, torch.device("cpu"))

    def _is_stock(self, chosen: str | None, trusts_source: bool, device: torch.device) -> bool:
        if self.is_mapped:  # a stock model looks its loss up at each step
            self.stock = LOSS_MAPPING.get(self.model.loss_type, self.stock)
        home, family, config = sys.modules.get(self.stock.__module__), FAMILIES[self.name], self.model.config
        edits = [f"its loss_function is {name_of(self.stock)}"]
        if getattr(home, self.name, None) is self.stock:
            code = partial(reached, _TRANSFORMERS, [(home, self.name)], _PLUMBING)
            edits = self.source_edits(lambda: Scan(_TRANSFORMERS, code()), trusts_source)
        losses = partial(loss, family, (Overlap(), Overlap(), "reference")), self.stock
        ours, stock = (partial(trial, function, config, family, device) for function in losses)
        case = accelerate_processes(), processes(), config.auxiliary_loss
        return self.verify(chosen, case, ours, stock, device, edits)

    @torch.compiler.disable  # the number of objects changes at every step
    def __call__(self, logits: Tensor, labels: Targets, *arguments: Any, **options: Any) -> Any:
        if not self._is_stock(self.chosen, self.trusts_source, logits.device):
            return self.stock(logits, labels, *arguments, **options)
        kinds = *self.overlaps(partial(self._image_sizes, labels), logits), self.backend
        return loss(FAMILIES[self.name], kinds, logits, labels, *arguments, **options)

    def _record_input(self, _module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self.chosen:
            pixels = arguments[0] if arguments else options.get("pixel_values")
            self.input_size = None if pixels is None else tuple(pixels.shape[-2:])
            self.pixel_mask = options.get("pixel_mask")

    def _image_sizes(self, labels: Targets) -> Any:
        """Each image's height and width. Fractions of them would distort angles and distances."""
        self.watch_input()  # forgets the sizes that a replaced inner model saw
        if all("size" in label for label in labels):  # as the image processor wrote them
            return torch.stack([torch.as_tensor(label["size"]) for label in labels])
        if self.pixel_mask is not None:  # padding lies below and to the right
            return torch.stack((self.pixel_mask[:, :, 0].sum(1), self.pixel_mask[:, 0].sum(1)), 1)
        if self.input_size is None:
            raise ValueError(
                f'{self.chosen} needs boxes in pixels, so each image\'s labels need a "size". '
                "If you replaced the inner model, call patch again."
            )
        return self.input_size

    def _for_peft(self, weights: dict[str, Any], mean: Tensor) -> dict[str, Tensor]:
        """PEFT saves only the tensors inside an adapter's layers, so the mean is named as one of them."""
        found = {}
        for adapter in getattr(self.model, "peft_config", ()):
            for key in [key for key in weights if f".{adapter}" in key and "_to_save." not in key][:1]:
                found[f"{key.partition(f'.{adapter}')[0]}.{adapter}.{RUNNING_MEAN}"] = mean.clone()
        return found

    def _save(self, model: nn.Module, weights: Any, prefix: str, metadata: dict[str, Any]) -> None:
        super()._save(model, weights, prefix, metadata)
        # Any other state dict must still load into a stock model.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if self.term.running_mean is not None and "get_peft_model_state_dict" in callers:
            weights.update(self._for_peft(weights, self.term.running_mean))

    def _load(self, model: nn.Module, weights: dict[str, Any], prefix: str, *others: Any) -> None:
        for key in [key for key in weights if key.endswith(f".{RUNNING_MEAN}")]:
            weights[prefix + RUNNING_MEAN] = weights.pop(key)
        super()._load(model, weights, prefix, *others)

    def _load_adapter(self, stock: Callable[..., Any], peft_model_id: Any = None, *others: Any, **options: Any) -> Any:
        """transformers' own way to load an adapter skips the hooks of `load_state_dict`."""
        result = stock(peft_model_id, *others, **options)
        if self.term.running_mean is not None:
            read = sys.modules["peft"].load_peft_weights
            self._load(self.model, read(peft_model_id, "cpu") if os.path.isdir(peft_model_id or "") else {}, "", {})
        return result

    def _save_pretrained(
        self, stock: Callable[..., Any], save_directory: Any, is_main_process: bool = True, *others: Any, **options: Any
    ) -> Any:
        """Saves the running mean twice: in the weights for `Trainer`, and in the config for `from_pretrained`."""
        if (mean := self.term.running_mean) is None:
            vars(self.model.config).pop(RUNNING_MEAN, None)
            return stock(save_directory, is_main_process, *others, **options)
        setattr(self.model.config, RUNNING_MEAN, mean.item())
        weights = (others[0] if others else options.pop("state_dict", None)) or self.model.state_dict()
        weights = {**weights, **self._for_peft(weights, mean), RUNNING_MEAN: mean.clone()}
        return stock(save_directory, is_main_process, weights, *others[1:], **options)


def patch(
    model: Model,
    kind: Any = None,
    *,
    match_with: Any = None,
    trust_source: bool = False,
    backend: str = "auto",
    **settings: Any,
) -> Model:
    """Gives one model a faster loss, and optionally another box loss. Then train it as before.

    Args:
        model: an object detector of the DETR family, such as DETR, RT-DETR, D-FINE or RF-DETR.
        kind: the box loss that replaces GIoU, as in `box_loss`. None keeps the model's own loss and numbers.
        match_with: the kind whose score replaces GIoU in the matcher. None keeps the model's own matches.
        trust_source: replace the loss even if we cannot show that its source is a release's, as after an
            installation from git. Your edits of that source may then be lost.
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
    _family_name(model)
    mean = getattr(model.config, RUNNING_MEAN, None)
    _LossFunction.apply_kinds(model, "loss_function", (kind, match_with, settings), backend, trust_source, mean)
    return model


class ScheduleCallback(TrainerCallback):
    """Calls `set_progress` before each step: `Trainer(model, ..., callbacks=[ScheduleCallback()])`."""

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        set_progress(model, min(state.global_step / max(state.max_steps - 1, 1), 1))

    on_train_begin = on_step_begin  # for an evaluation before the first step of a resumed run
