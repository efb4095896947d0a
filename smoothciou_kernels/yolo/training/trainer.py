"""The trainers behind `patch`. The model's class stays Ultralytics' own, so its checkpoints open without us."""

import inspect
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from ultralytics.cfg import get_cfg
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import DEFAULT_CFG_DICT, LOGGER, RANK
from ultralytics.utils.torch_utils import unwrap_model

from ..._files import check_folder, replacing
from ...core.backends.interface import UnusableError
from .. import compat
from ..criterion.criterion import Criterion, criterion_for, own_kind, set_criterion
from ..criterion.edits import is_ultralytics_criterion
from ..criterion.live import check_labels
from ..errors import UnsupportedError, mismatch_error
from ..options import LossSettings
from ..soft_nms import soft_validator
from . import checkpoints, ddp
from .contrast import with_contrast
from .record import KEY, Record, decay_entry
from .resume import Job

# What a network makes its criterion from. Ultralytics makes it at the first step, but we do before the callbacks.
_SOURCES = ("init_criterion", "args", "class_weights", "kpt_oks_sigmas")


def _sources(network: Any) -> dict[str, Any]:
    return {name: inspect.getattr_static(network, name, None) for name in _SOURCES}


class SafeTrainer(BaseTrainer):
    """Mixed into an Ultralytics trainer, so that saving or resuming never destroys a checkpoint."""

    job: Job

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._found_last = None if self.resume else self._last_written()

    def _last_written(self) -> int | None:
        return self.last.stat().st_mtime_ns if self.last.exists() else None

    def own_checkpoint(self) -> Path | None:
        """The checkpoint from which this run can resume. A last.pt that an earlier run left behind does not count."""
        if self._last_written() != self._found_last:
            return self.last
        return Path(self.args.resume) if self.resume else None

    def check_resume(self, overrides: dict[str, Any]) -> None:
        """Ultralytics' own method would stop at our guard, and would go back to the run's old folder."""
        self.resume = bool(self.job.resumed_arguments)
        if self.resume and ddp.FILE_VARIABLE not in os.environ:  # the process of a GPU is given its arguments
            self.args = get_cfg(DEFAULT_CFG_DICT | self.job.resumed_arguments)
        if RANK in (-1, 0):
            self._check_folder()

    def _check_folder(self) -> None:
        named = getattr(self.args, "save_dir", None)
        if named and not (self.resume or self.args.exist_ok) and any(Path(named).glob("weights/*.pt")):
            raise FileExistsError(
                f"save_dir={named} would overwrite the run that is there. It may come from that run's args.yaml. "
                "Pass save_dir=None for a new folder, or exist_ok=True to overwrite."
            )
        try:
            folder = compat.pick_folder(self.args)
        except OSError as error:
            check_folder(Path(error.filename))
            raise
        check_folder(folder)
        check_folder(folder / "weights")

    def train(self) -> Any:
        with ddp.sending(type(self)) if self.ddp else nullcontext():
            return super().train()

    def run_callbacks(self, event: str) -> None:
        if event == "on_train_start" and self.resume and RANK in (-1, 0) and self.csv.exists():
            self._forget_unsaved_epochs()
        super().run_callbacks(event)

    def _forget_unsaved_epochs(self) -> None:
        """An epoch is logged before it is saved, so after a kill it would be logged twice."""
        rows = self.csv.read_bytes().splitlines(keepends=True)
        unsaved = [row for row in rows if (epoch := row.split(b",")[0]).isdigit() and int(epoch) > self.start_epoch]
        with replacing(self.csv) as draft:
            draft.write_bytes(b"".join(row for row in rows if row not in unsaved and row.endswith(b"\n")))

    def _read_data(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except RuntimeError as error:  # how Ultralytics reports a bad data set; the commands would take it for a bug
            raise UnusableError(error) from error

    def get_dataset(self) -> Any:
        return self._read_data(super().get_dataset)

    def build_dataset(self, *args: Any, **kwargs: Any) -> Any:
        with compat.with_uncompiled_model(self):
            dataset = self._read_data(super().build_dataset, *args, **kwargs)
        return with_contrast(dataset) if self.job.settings and self.job.settings.contrast_below is not None else dataset

    def get_validator(self) -> Any:
        validator = super().get_validator()
        if self.job.decay:  # the trainer has no argument for the validator's class
            validator.__class__ = soft_validator(type(validator), self.job.decay)
        return validator

    def _amend(self, checkpoint: dict[str, Any]) -> None:
        """Adds to each checkpoint before it is written."""
        if self.job.decay:
            checkpoint |= decay_entry(self.job.decay)

    def save_model(self) -> Any:
        with checkpoints.saving_safely(self, self._amend):
            return super().save_model()

    def final_eval(self) -> Any:
        with compat.stripping_with(checkpoints.strip_safely, self):
            return super().final_eval()


class LossTrainer(SafeTrainer):
    """Also trains with the job's loss, and records it in each checkpoint."""

    fused_criterion: Criterion | None = None
    _has_objects = _has_stepped = False

    def check_resume(self, overrides: dict[str, Any]) -> None:
        super().check_resume(overrides)
        if getattr(self.args, "distill_model", None):
            raise UnsupportedError("distill_model is not supported: distillation builds a criterion of its own")

    def train(self) -> Any:
        try:
            return super().train()
        finally:
            if self.fused_criterion is not None:
                unwrap_model(self.model).criterion = self.ema.ema.criterion = None

    def run_callbacks(self, event: str) -> None:
        if event == "on_train_start":
            self._install()
        elif event == "on_train_epoch_start":
            self._installed().set_epoch(self.epoch, self.epochs)  # `time=` changes the epochs as it goes
        elif event == "on_train_batch_end" and self._has_objects and not self._has_stepped:
            self._check_first_step()
        super().run_callbacks(event)

    def _install(self) -> None:
        network = unwrap_model(self.model)
        self._record, self.loss_settings = cast(Record, self.job.record), cast(LossSettings, self.job.settings)
        # A resumed model may already have a criterion, with its schedule restored.
        stock = getattr(network, "criterion", None) or network.init_criterion()
        criterion = self.fused_criterion = criterion_for(network, stock, self.loss_settings)
        set_criterion(network, criterion)
        self._made_from = _sources(network)
        if self._record.state:
            criterion.load_state_dict(self._record.state)
        if RANK in (-1, 0):
            # Not sooner: a multi-GPU launch empties the folder. If it has weights, their file stays until we save.
            if not self.last.exists():
                self._record.write_beside(self.save_dir)
            LOGGER.info(f"smoothciou: {criterion.description}")

    def _check_first_step(self) -> None:
        criterion, self._has_stepped = self._installed(), True
        if not criterion.live.calls:
            raise mismatch_error("a training step did not call our loss")
        for name, value in _sources(unwrap_model(self.model)).items():
            if value is not self._made_from[name]:
                raise UnsupportedError(
                    f"a callback changed model.{name} after the criterion was made from it. In that callback, also set "
                    "model.criterion = None, so that the criterion is made again."
                )
        # A checkpoint cannot hold a user's objects, so only the callback that put them there can bring them back.
        if self._record.state and (lost := set(self._record.state["edits"]) - set(criterion.state_dict()["edits"])):
            raise UnsupportedError(
                f"a callback had edited this run's criterion ({', '.join(sorted(lost))}). Add it again to resume."
            )

    def _installed(self) -> Criterion:
        """Returns our criterion. If a callback has reset or replaced the model's, ours takes over the new one."""
        network, ours = unwrap_model(self.model), self.fused_criterion
        assert ours is not None
        found = getattr(network, "criterion", None) or network.init_criterion()
        if found is not ours:
            if not is_ultralytics_criterion(found):
                raise UnsupportedError(
                    "the model is not using our criterion: a callback or the trainer has replaced `model.criterion`. "
                    "Edit the criterion's attributes instead, or train without patch."
                )
            ours.take_over(found)
            set_criterion(network, ours)
            self._made_from = _sources(network)
        return ours

    def _load_checkpoint_state(self, checkpoint: dict[str, Any]) -> None:
        super()._load_checkpoint_state(checkpoint)
        if self.fused_criterion and KEY in checkpoint:  # Ultralytics goes back to last.pt after a NaN
            self.fused_criterion.load_state_dict(checkpoint[KEY]["state"])

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        check_labels(batch, self.data["nc"])
        self._has_objects = len(batch["cls"]) > 0
        batch = super().preprocess_batch(batch)
        if self._installed().settings.contrast_below is not None and self.loss_settings.contrast_below is None:
            raise UnsupportedError("a callback can change contrast_below only if you also passed it to patch")
        return batch

    def validate(self) -> Any:
        set_criterion(self.ema.ema, self._installed())
        return super().validate()

    def _amend(self, checkpoint: dict[str, Any]) -> None:
        super()._amend(checkpoint)
        checkpoint |= self._record.as_entry()
        if self._record.edits or not self.loss_settings.is_stock(own_kind(self.ema.ema)):
            checkpoints.guard(checkpoint, str(self.loss_settings))

    def save_model(self) -> Any:
        self.ema.ema.criterion = None  # or the checkpoint would need this package to load
        self._record = self._record.with_state(self._installed().state_dict())
        saved = super().save_model()
        self._record.write_beside(self.save_dir)
        return saved


def trainer_for(base: type, job: Job) -> type:
    """A subclass of the Ultralytics trainer `base` that does this job."""
    bases = (LossTrainer if job.record else SafeTrainer, base)
    return type(ddp.CLASS_PREFIX + base.__name__, bases, {"job": job, "__module__": ddp.__name__})
