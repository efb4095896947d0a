"""The one line that switches a model's training to our loss."""

from functools import partial
from typing import Any, NoReturn

from ultralytics.engine.model import Model

from .criterion import UnsupportedError, check_model
from .settings import LossSettings
from .trainer import fused_trainer


def _train(model: Any, asked: dict[str, Any], trainer: type | None = None, **arguments: Any) -> Any:
    check_model(model.model)
    # Ultralytics would start a new run instead, and that would not have the old one's loss.
    if arguments.get("resume") is True and (model.ckpt or {}).get("epoch", -1) < 0:
        raise ValueError(f"nothing to resume: {model.ckpt_path or 'this model'} is not from an unfinished run")
    base = trainer or model.task_map[model.task]["trainer"]
    return type(model).train(model, trainer=fused_trainer(base, asked), **arguments)


def _refuse_tuning(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("tune() is not supported: it trains in other processes, with Ultralytics' own loss")


def patch(
    model: Any,
    *,
    kind: str | None = None,
    lambda_dist: float | tuple[float, float] | None = None,
    eps_shape: float | None = None,
    diagonal: str | None = None,
    backend: str | None = None,
    scope: str | None = None,
) -> Any:
    """Makes this `ultralytics.YOLO`, and no other, train with the fused loss. Returns it.

    A setting that is left out has its default or, when a run is resumed, the run's value.

    Args:
        kind: "smooth_ciou" (default), "ciou", "diou", "giou" or "iou".
        lambda_dist: a number (default 3.0), or (first, last) for a linear schedule over the epochs.
        eps_shape, diagonal, backend: as in `box_loss` (defaults 0.1, "max" and "auto").
        scope: "criterion" (default) fuses a detection model's whole criterion, "box" only its box term.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"patch takes an ultralytics.YOLO, not {type(model).__name__}; make_criterion serves a bare network"
        )
    check_model(model.model)
    given = {"kind": kind, "lambda_dist": lambda_dist, "eps_shape": eps_shape, "diagonal": diagonal}
    asked: dict[str, Any] = {
        name: value for name, value in {**given, "backend": backend, "scope": scope}.items() if value is not None
    }
    checked = LossSettings(**asked)
    model.train = partial(_train, model, {name: getattr(checked, name) for name in asked})
    model.tune = _refuse_tuning
    return model
