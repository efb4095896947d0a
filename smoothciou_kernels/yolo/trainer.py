"""A trainer that installs our criterion. The model's class stays Ultralytics' own, and so do its checkpoints."""

import json
import os
import pkgutil
from pathlib import Path
from typing import Any

from ultralytics.utils import LOGGER, RANK
from ultralytics.utils.torch_utils import unwrap_model

from .criterion import Criterion, UnsupportedError, check_model, misfit
from .settings import LossSettings, settings_to_resume

_PREFIX = "Fused"
_RECIPE = "SMOOTHCIOU_TRAINER"


class TrainerMixin:
    """Goes in front of an Ultralytics trainer."""

    asked: dict[str, Any]
    stock_trainer: type
    # The trainer's own attributes.
    args: Any
    data: dict[str, Any]
    device: Any
    ema: Any
    epoch: int
    epochs: int
    model: Any
    resume: bool
    save_dir: Path

    fused_criterion: Criterion | None = None
    _has_objects = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "distill_model", None):
            raise UnsupportedError("distill_model is not supported: distillation builds a criterion of its own")
        self.loss_settings = (
            settings_to_resume(Path(self.args.resume), self.asked) if self.resume else LossSettings(**self.asked)
        )

    @property
    def _stock(self) -> Any:
        return super()

    def train(self) -> Any:
        base = self.stock_trainer
        os.environ[_RECIPE] = json.dumps({"base": f"{base.__module__}:{base.__qualname__}", "asked": self.asked})
        try:
            return self._stock.train()
        finally:
            os.environ.pop(_RECIPE, None)
            if self.fused_criterion is not None:
                unwrap_model(self.model).criterion = self.ema.ema.criterion = None

    def run_callbacks(self, event: str) -> None:
        if event == "on_train_start":
            self._install()
        elif event == "on_train_epoch_start":
            self._installed().set_epoch(self.epoch, self.epochs)  # `time=` changes the epochs as it goes
        elif event == "on_train_batch_end" and self._has_objects and not self._installed().live.calls:
            raise misfit("a training step did not call our loss")
        self._stock.run_callbacks(event)

    def _install(self) -> None:
        network = unwrap_model(self.model)
        check_model(network)
        # A resumed model may already have a criterion, with its schedule restored.
        stock = getattr(network, "criterion", None) or network.init_criterion()
        network.criterion = self.fused_criterion = Criterion(
            stock, self.loss_settings, next(network.parameters()).device
        )
        if RANK in (-1, 0):
            # No sooner: a multi-GPU launch empties the run's folder.
            self.loss_settings.save(self.save_dir)
            LOGGER.info(f"smoothciou: {self.fused_criterion.description}")

    def _installed(self) -> Criterion:
        criterion = getattr(unwrap_model(self.model), "criterion", None)
        if not isinstance(criterion, Criterion):
            raise misfit("the model is not using our criterion")
        return criterion

    def build_dataset(self, *args: Any, **kwargs: Any) -> Any:
        # Ultralytics 8.3 tests the model's truth here, which raises for a compiled one.
        wrapped, self.model = self.model, unwrap_model(self.model)
        try:
            return self._stock.build_dataset(*args, **kwargs)
        finally:
            self.model = wrapped

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        # The labels are still on the CPU, so this costs no sync.
        classes, count = batch["cls"].flatten(), self.data["nc"]
        self._has_objects = len(classes) > 0
        for row in (~((classes >= 0) & (classes < count))).nonzero().flatten().tolist():
            image = batch["im_file"][int(batch["batch_idx"][row])]
            raise ValueError(
                f"class index {classes[row]:g} is outside 0 to {count - 1}, in the sample made from {image}"
            )
        return self._stock.preprocess_batch(batch)

    def validate(self) -> Any:
        self.ema.ema.criterion = self._installed()
        return self._stock.validate()

    def save_model(self) -> Any:
        self.ema.ema.criterion = None  # or the checkpoint would need this package to load
        return self._stock.save_model()


def fused_trainer(base: type, asked: dict[str, Any]) -> type:
    """`base` with our loss. `asked` holds the settings that were given, as a resumed run must know."""
    members = {"asked": asked, "stock_trainer": base, "__module__": __name__}
    return type(f"{_PREFIX}{base.__name__}", (TrainerMixin, base), members)


def __getattr__(name: str) -> type:
    """Rebuilds the trainer in a multi-GPU rank, whose generated script may only import it by name."""
    if not name.startswith(_PREFIX) or _RECIPE not in os.environ:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    recipe = json.loads(os.environ[_RECIPE])
    return fused_trainer(pkgutil.resolve_name(recipe["base"]), recipe["asked"])
