"""A trainer that installs our criterion. The model's class stays Ultralytics' own, and so do its checkpoints."""

import inspect
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from ultralytics.cfg import get_cfg, get_save_dir
from ultralytics.utils import DEFAULT_CFG_DICT, LOGGER, RANK
from ultralytics.utils.torch_utils import unwrap_model

from ..._files import check_folder, replacing
from ..criterion.criterion import Criterion, UnsupportedError, check_model, misfit
from ..criterion.edits import is_ultralytics_criterion
from ..criterion.live import check_labels
from ..postprocessing import soft_validator
from .checkpoints import guard, saving_aside, stripping_aside
from .contrast import with_contrast
from .record import KEY, decay_entry
from .resume import Job

_PREFIX = "Fused"
_RECIPE = "SMOOTHCIOU_TRAINER"
# What a network makes its criterion from. Ultralytics does that at the first step, and we before the callbacks.
_SOURCES = ("init_criterion", "args", "class_weights", "kpt_oks_sigmas")


def _sources(network: Any) -> dict[str, Any]:
    return {name: inspect.getattr_static(network, name, None) for name in _SOURCES}


class SafeRunMixin:
    """Goes in front of an Ultralytics trainer, so that neither a save nor a resume can destroy a checkpoint."""

    job: Job
    stock_trainer: type
    # The trainer's own attributes.
    args: Any
    csv: Path
    ddp: bool
    last: Path
    resume: bool
    save_dir: Path
    start_epoch: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._found_last = None if self.resume else self._last_written()

    @property
    def _stock(self) -> Any:
        return super()

    def _last_written(self) -> int | None:
        return self.last.stat().st_mtime_ns if self.last.exists() else None

    def own_checkpoint(self) -> Path | None:
        """Where this run can go on from. A last.pt that an earlier run left in the folder is not ours."""
        if self._last_written() != self._found_last:
            return self.last
        return Path(self.args.resume) if self.resume else None

    def check_resume(self, overrides: dict[str, Any]) -> None:
        """Ultralytics' own would meet the guard, and go back to the folder that the run was once in."""
        arguments = self.job.resumed_arguments
        self.resume = arguments is not None
        if arguments and _RECIPE not in os.environ:  # a rank is handed its arguments by the launching trainer
            self.args = get_cfg(DEFAULT_CFG_DICT | arguments)
        if RANK in (-1, 0):
            self._check_folder()

    def _check_folder(self) -> None:
        named = getattr(self.args, "save_dir", None)
        if named and not (self.resume or self.args.exist_ok) and any(Path(named).glob("weights/*.pt")):
            raise FileExistsError(
                f"save_dir={named} would overwrite the run that is there. A run's args.yaml names its own: give "
                "save_dir=None for a new folder, or exist_ok=True to overwrite."
            )
        # Ultralytics 8.3 makes the folder as it picks its name, so it must pick only once.
        try:
            folder = get_save_dir(self.args)
        except OSError as error:
            check_folder(Path(error.filename))
            raise
        self.args.save_dir = str(folder)
        check_folder(folder)
        check_folder(folder / "weights")

    def train(self) -> Any:
        with _recipe_for_ranks(self.stock_trainer, self.job) if self.ddp else nullcontext():
            return self._stock.train()

    def run_callbacks(self, event: str) -> None:
        if event == "on_train_start" and self.resume and RANK in (-1, 0) and self.csv.exists():
            self._forget_unsaved_epochs()
        self._stock.run_callbacks(event)

    def _forget_unsaved_epochs(self) -> None:
        """An epoch is logged before it is saved, so it may be trained, and logged, again."""
        rows = self.csv.read_bytes().splitlines(keepends=True)
        unsaved = [row for row in rows if (epoch := row.split(b",")[0]).isdigit() and int(epoch) > self.start_epoch]
        with replacing(self.csv) as draft:
            draft.write_bytes(b"".join(row for row in rows if row not in unsaved and row.endswith(b"\n")))

    def get_validator(self) -> Any:
        validator = self._stock.get_validator()
        if self.job.decay:  # the trainer makes it itself, from no class that could be given
            validator.__class__ = soft_validator(type(validator), self.job.decay)
        return validator

    def _amend(self, checkpoint: dict[str, Any]) -> None:
        """Adds to each checkpoint before it is written."""
        if self.job.decay:
            checkpoint |= decay_entry(self.job.decay)

    def save_model(self) -> Any:
        with saving_aside(self, self._amend):
            return self._stock.save_model()

    def final_eval(self) -> Any:
        with stripping_aside():
            return self._stock.final_eval()


class LossMixin(SafeRunMixin):
    """Also trains with the job's loss, and records it."""

    data: dict[str, Any]
    ema: Any
    epoch: int
    epochs: int
    model: Any

    fused_criterion: Criterion | None = None
    _has_objects = _has_stepped = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        assert self.job.loss and self.job.record
        self.loss_settings, self._record = self.job.loss, self.job.record
        super().__init__(*args, **kwargs)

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
        check_model(network)
        # A resumed model may already have a criterion, with its schedule restored.
        stock = getattr(network, "criterion", None) or network.init_criterion()
        criterion = Criterion(stock, self.loss_settings, next(network.parameters()).device)
        network.criterion = self.fused_criterion = criterion
        self._made_from = _sources(network)
        if self._record.state:
            criterion.load_state_dict(self._record.state)
        if RANK in (-1, 0):
            # No sooner: a multi-GPU launch empties the run's folder. And not over the file of weights that are there.
            if not self.last.exists():
                self._record.write_beside(self.save_dir)
            LOGGER.info(f"smoothciou: {criterion.description}")

    def _check_first_step(self) -> None:
        criterion, self._has_stepped = self._installed(), True
        if not criterion.live.calls:
            raise misfit("a training step did not call our loss")
        for name, value in _sources(unwrap_model(self.model)).items():
            if value is not self._made_from[name]:
                raise UnsupportedError(
                    f"a callback changed model.{name} after the criterion was made from it: set model.criterion = None "
                    "there too, so that it is made again"
                )
        # A checkpoint cannot hold a user's objects, so only the callback that put them there can bring them back.
        if self._record.state and (lost := set(self._record.state["edits"]) - set(criterion.state_dict()["edits"])):
            raise UnsupportedError(
                f"a callback had edited this run's criterion ({', '.join(sorted(lost))}): add it again to resume"
            )

    def _installed(self) -> Criterion:
        """A callback may have given the model a new criterion of Ultralytics', or none so that one is made."""
        network, ours = unwrap_model(self.model), self.fused_criterion
        assert ours is not None
        found = getattr(network, "criterion", None) or network.init_criterion()
        if found is not ours:
            if not is_ultralytics_criterion(found):
                raise UnsupportedError(
                    "the model is not using our criterion: a callback or the trainer has replaced `model.criterion`. "
                    "Edit the criterion's attributes instead, or train without patch."
                )
            ours.take_in(found)
            network.criterion, self._made_from = ours, _sources(network)
        return ours

    def _load_checkpoint_state(self, checkpoint: dict[str, Any]) -> None:
        self._stock._load_checkpoint_state(checkpoint)
        if self.fused_criterion and KEY in checkpoint:  # Ultralytics goes back to last.pt after a NaN
            self.fused_criterion.load_state_dict(checkpoint[KEY]["state"])

    def build_dataset(self, *args: Any, **kwargs: Any) -> Any:
        # Ultralytics 8.3 tests the model's truth here, which raises for a compiled one.
        wrapped, self.model = self.model, unwrap_model(self.model)
        try:
            dataset = self._stock.build_dataset(*args, **kwargs)
        finally:
            self.model = wrapped
        return dataset if self.loss_settings.contrast_below is None else with_contrast(dataset)

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        check_labels(batch, self.data["nc"])
        self._has_objects = len(batch["cls"]) > 0
        batch = self._stock.preprocess_batch(batch)
        if self._installed().settings.contrast_below is not None and self.loss_settings.contrast_below is None:
            raise UnsupportedError("a callback can change contrast_below only if patch has it: the loader measures it")
        return batch

    def validate(self) -> Any:
        self.ema.ema.criterion = self._installed()
        return self._stock.validate()

    def _amend(self, checkpoint: dict[str, Any]) -> None:
        super()._amend(checkpoint)
        checkpoint |= self._record.as_entry()
        if self._record.edits or not self.loss_settings.is_stock:
            guard(checkpoint, str(self.loss_settings))

    def save_model(self) -> Any:
        self.ema.ema.criterion = None  # or the checkpoint would need this package to load
        self._record = self._record.with_state(self._installed().state_dict())
        saved = super().save_model()
        self._record.write_beside(self.save_dir)
        return saved


def fused_trainer(base: type, job: Job) -> type:
    """`base`, made to carry out `job`."""
    members = {"job": job, "stock_trainer": base, "__module__": __name__}
    return type(f"{_PREFIX}{base.__name__}", (LossMixin if job.loss else SafeRunMixin, base), members)


@contextmanager
def _recipe_for_ranks(base: type, job: Job) -> Iterator[None]:
    """The ranks of a multi-GPU run start from a generated script, with neither our functions nor our import path."""
    import cloudpickle

    try:
        recipe = cloudpickle.dumps((base, job))
    except (pickle.PicklingError, TypeError) as error:
        raise UnsupportedError(
            f"the trainer or {job.loss} cannot be sent to several GPUs ({error}). Define it at the top level of a "
            "module that can be imported, as in kind=my_module:my_iou."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "recipe")
        file.write_bytes(recipe)
        path = os.pathsep.join(os.path.abspath(place) for place in (*sys.path, "."))
        with mock.patch.dict(os.environ, {_RECIPE: str(file), "PYTHONPATH": path}):
            yield


def __getattr__(name: str) -> type:
    """Rebuilds the trainer in a multi-GPU rank, whose generated script may only import it by name."""
    if not name.startswith(_PREFIX) or _RECIPE not in os.environ:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return fused_trainer(*pickle.loads(Path(os.environ[_RECIPE]).read_bytes()))
