"""The one line that switches a model's training to our loss."""

from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ultralytics.engine.model import Model

from .arguments import check_training, read_cfg
from .criterion.criterion import UnsupportedError, check_model
from .options import KindLike, LossSettings
from .training.record import is_finished, read_record
from .training.resume import new_job, resumed_job, settings_to_resume
from .training.trainer import SafeRunMixin, fused_trainer


def _checkpoint_to_resume(model: Any, resume: object) -> Path:
    if isinstance(resume, str | Path):
        return Path(resume)
    # The object still holds the weights that it was made from, and not those of the run that was interrupted.
    if isinstance(model.trainer, SafeRunMixin):
        if checkpoint := model.trainer.own_checkpoint():
            return checkpoint
        raise ValueError(f"nothing to resume: the run in {model.trainer.save_dir} stopped before its first checkpoint")
    if not model.ckpt_path:
        raise ValueError("nothing to resume: this model was not loaded from a checkpoint. Load the run's last.pt.")
    return Path(model.ckpt_path)


def _train(model: Any, asked: dict[str, Any] | None, trainer: type | None = None, **arguments: Any) -> Any:
    if asked is not None:
        check_model(model.model)
    settled = read_cfg(arguments["cfg"]) | arguments if arguments.get("cfg") else arguments
    check_training(settled)
    decay = vars(model).get("soft_nms_decay")
    decay = decay and decay.under(model.overrides | settled)
    if settled.get("resume"):
        job = resumed_job(_checkpoint_to_resume(model, settled["resume"]), asked, decay, settled)
        assert job.resumed_arguments
        path, task = job.resumed_arguments["resume"], job.resumed_arguments["task"]
        if task != model.task:
            raise ValueError(f"{path} is from a {task} run, and this is a {model.task} model")
        # Ultralytics 8.3 resumes the object's own file, whichever is named.
        model.ckpt_path, arguments = path, {"resume": path}
    else:
        job = new_job(asked, decay, settled)
    base = trainer or model.task_map[model.task]["trainer"]
    return type(model).train(model, trainer=fused_trainer(base, job), **arguments)


def _refuse_tuning(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("tune() is not supported: it trains in other processes, with Ultralytics' own loss")


def _check_trainable(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"patch takes an ultralytics.YOLO, not {type(model).__name__}; make_criterion serves a bare network"
        )
    if isinstance(model.model, str | Path):
        raise UnsupportedError(f"{model.model} cannot be trained: the model must be a .pt or .yaml file")
    check_model(model.model)


def _check_loss(model: Any, asked: dict[str, Any]) -> None:
    try:
        LossSettings(**asked)
    except ValueError:
        # They may yet be the settings of the run that this model will resume.
        if not (model.ckpt and "train_args" in model.ckpt) or is_finished(model.ckpt):
            raise
        record = read_record(Path(model.ckpt_path), model.ckpt)
        if record is None:
            raise
        settings_to_resume(record, asked, Path(model.ckpt_path))


def patch(model: Any, kind: KindLike | None = None, **settings: Any) -> Any:
    """Makes this `ultralytics.YOLO`, and no other, train with the fused loss. Returns it.

    A setting that is left out has its default or, when a run is resumed, the run's value.

    Args:
        kind: a name ("smooth_ciou" by default), your own function, or "my_module:my_iou".
        settings: the kind's own, each a value or (first, last) for a linear schedule over the epochs; and these:
        contrast_below, otherwise: `kind` serves the images whose contrast is below this, and `otherwise` ("ciou")
            the rest. `otherwise_<setting>` is a setting for that kind alone.
        class_loss, class_gamma, class_alpha: "bce" (default), "focal" or "varifocal", and the last two's settings.
        backend: as in `box_loss`.
        scope: "criterion" fuses the whole criterion, "box" only its box term. "auto" (default) is "box" on Apple's
            GPUs and where Ultralytics' loss may have been edited, and otherwise "criterion".
    """
    _check_trainable(model)
    asked = {name: value for name, value in {"kind": kind, **settings}.items() if value is not None}
    _check_loss(model, asked)
    model.train = partial(_train, model, asked)
    model.tune = _refuse_tuning
    return model


def keep_stock(model: Any) -> Any:
    """Like `patch`, but only for saving and resuming: the criterion stays Ultralytics' own."""
    model.train = partial(_train, model, None)
    return model
