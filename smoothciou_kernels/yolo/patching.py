"""The functions that change how one `ultralytics.YOLO` object trains and predicts."""

from functools import partial
from pathlib import Path
from typing import Any

from ultralytics.engine.model import Model
from ultralytics.nn.tasks import BaseModel

from ..nms import Decay
from . import compat, soft_nms
from .arguments import check_training, read_cfg
from .criterion.criterion import check_model, settings_for
from .errors import OTHER_NETWORKS, UnsupportedError
from .options import KindLike
from .training.record import is_finished, read_record
from .training.resume import new_job, resumed_job, settings_to_resume
from .training.trainer import SafeTrainer, trainer_for
from .training.tuning import tune


def patch(model: Any, kind: KindLike | None = None, **options: Any) -> Any:
    """Makes a YOLO model train and tune with the fused loss. Other models in the process are not changed.

    An option that you leave out has its default. When you resume a run, it has that run's value.

    Args:
        model: An `ultralytics.YOLO` for detection, segmentation, pose or oriented boxes (OBB), a YOLO-World model, or
            an `ultralytics.RTDETR`.
        kind: The box loss: a name ("smooth_ciou" by default), your own function, or "my_module:my_iou".
            To keep the model's own loss, pass "ciou" for YOLO, "probiou" for OBB and "giou" for RT-DETR.
        **options: The kind's settings, such as `lambda_dist=3`. A pair such as `(5, 2)` changes linearly from the
            first epoch to the last. These are also accepted, and docs/yolo.md explains them:
            `class_loss` ("bce", "focal" or "varifocal"), with `class_gamma` and `class_alpha`;
            `contrast_below`, to use `kind` only on low-contrast images and the kind `otherwise` on the rest;
            `assign_with`, the kind by which the assigner ranks, with `assign_top_k`, `assign_alpha`, `assign_beta`;
            `match_with`, the kind by which RT-DETR's matcher ranks;
            `backend`, as in `box_loss`; and `scope="box"`, to replace only the box term of the criterion.

    Returns:
        The same model.

    Example:
        >>> from ultralytics import YOLO
        >>> model = patch(YOLO("yolo11n.yaml"), kind="nwd", constant=20)
        >>> model.train(data="night.yaml", epochs=100)  # doctest: +SKIP
    """
    if not isinstance(model, Model):
        advice = "For that network, use make_criterion." if isinstance(model, BaseModel) else OTHER_NETWORKS
        raise TypeError(f"patch takes an ultralytics.YOLO, not {type(model).__name__}. {advice}")
    if isinstance(model.model, str | Path):
        raise UnsupportedError(f"{model.model} cannot be trained: the model must be a .pt or .yaml file")
    options = {name: value for name, value in {"kind": kind, **options}.items() if value is not None}
    try:
        settings_for(model.model, options)
    except ValueError:
        # The options may still be right for the kind of a run that this model will resume.
        resumable = model.ckpt and "train_args" in model.ckpt and not is_finished(model.ckpt)
        if not (resumable and (record := read_record(Path(model.ckpt_path), model.ckpt))):
            raise
        settings_to_resume(record, options, Path(model.ckpt_path))
    model.train, model.tune = partial(_train, model, options), partial(tune, patch, model, options)
    return model


def keep_stock(model: Any) -> Any:
    """Gives the model the safe saving and resuming of `patch`, but keeps Ultralytics' own criterion."""
    model.train = partial(_train, model, None)
    return model


def use_soft_nms(
    model: Any, *, method: str = "gaussian", sigma: float | None = None, iou_threshold: float | None = None
) -> Any:
    """Makes a YOLO model use Soft-NMS in `predict`, `track`, `val` and the validation during `train`.

    Args:
        model: An `ultralytics.YOLO` for detection. It may be an exported model.
        method: "gaussian" or "linear", as in `soft_nms`.
        sigma: For "gaussian". A smaller value lowers the scores of overlapping boxes more.
        iou_threshold: For "linear". Boxes that overlap by no more than this keep their scores. With either method,
            the `iou=` of a call sets that limit for the call.

    Returns:
        The same model.

    Example:
        >>> from ultralytics import YOLO
        >>> model = use_soft_nms(YOLO("yolo11n.yaml"), sigma=0.5)
        >>> model.val(data="night.yaml")  # doctest: +SKIP
    """
    decay = Decay.checked(method, sigma, iou_threshold)
    if "RTDETR" in type(model).__name__ + type(model.model).__name__:
        raise UnsupportedError("Soft-NMS is for YOLO's detection models, not for RT-DETR")
    if model.task != "detect":
        raise UnsupportedError(f"Soft-NMS is for detection models, and this is a {model.task} model")
    model.soft_nms_decay, model.predictor = decay, None
    model.predict, model.val, model.export = (partial(f, model) for f in (soft_nms.predict, soft_nms.val, _export))
    return model if "train" in vars(model) else keep_stock(model)


def _export(model: Any, **arguments: Any) -> Any:
    if arguments.get("nms") is True:
        raise UnsupportedError("nms=True would export plain NMS. Leave it out, and call use_soft_nms on the export.")
    return type(model).export(model, **arguments)


def _train(model: Any, options: dict[str, Any] | None, trainer: type | None = None, **arguments: Any) -> Any:
    if options is not None:
        check_model(model.model)
    with_cfg = read_cfg(arguments["cfg"]) | arguments if arguments.get("cfg") else arguments
    check_training(with_cfg)
    decay = vars(model).get("soft_nms_decay")
    decay = decay and decay.under(model.overrides | with_cfg)
    if with_cfg.get("resume"):
        job = resumed_job(_checkpoint_to_resume(model, with_cfg["resume"]), options, decay, with_cfg)
        path, task = job.resumed_arguments["resume"], job.resumed_arguments["task"]
        if task != model.task:
            raise ValueError(f"{path} is from a {task} run, and this is a {model.task} model")
        arguments = compat.resume_from(model, path)
    else:
        job = new_job(None if options is None else settings_for(model.model, options), decay, with_cfg)
    base = trainer or model.task_map[model.task]["trainer"]
    return type(model).train(model, trainer=trainer_for(base, job), **arguments)


def _checkpoint_to_resume(model: Any, resume: object) -> Path:
    if isinstance(resume, str | Path):
        return Path(resume)
    # After an interrupted run, `ckpt_path` still names the file that the model was made from.
    if isinstance(model.trainer, SafeTrainer):
        if checkpoint := model.trainer.own_checkpoint():
            return checkpoint
        raise ValueError(f"nothing to resume: the run in {model.trainer.save_dir} stopped before its first checkpoint")
    if not model.ckpt_path:
        raise ValueError("nothing to resume: this model was not loaded from a checkpoint. Load the run's last.pt.")
    return Path(model.ckpt_path)
