"""Compares our criterion with the installed Ultralytics on a sample batch. Its assigner changes between releases."""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import DEFAULT_CFG

from ..._adapters.verify import mismatch, results_of
from ...core.backends.interface import UnusableError
from ...detection import Terms
from ..options import LossSettings
from .edits import GAINS
from .live import LiveLoss
from .scene import IMAGE_SIZE, Scene
from .step import Step, release
from .tasks import DETECT, task_of

# What a criterion raises when we call it, if its internals are not as we know them.
_MISMATCH_ERRORS = (AttributeError, TypeError, KeyError, IndexError, ValueError, RuntimeError)


def _trial(criterion: Callable[..., Any], scene: Scene, device: torch.device) -> tuple[dict[str, Tensor], list[Tensor]]:
    leaves = {name: values.to(device, copy=True).requires_grad_() for name, values in scene.outputs.items()}
    shapes = scene.level_shapes
    parts = torch.cat((leaves["boxes"], leaves["scores"]), 1).split([rows * columns for rows, columns in shapes], 2)
    levels = [part.contiguous().unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True)]
    batch = {name: values.to(device) for name, values in scene.batch.items()}
    outputs = release.as_outputs(leaves, levels)
    losses, items = criterion(outputs, batch | {"resized_shape": [IMAGE_SIZE] * 2})  # which 8.4.0 reads
    named = {"loss": losses, "logged": items.values() if isinstance(items, dict) else items}
    return {f"{name} {at}": term for name in named for at, term in enumerate(named[name])}, list(leaves.values())


@torch.inference_mode(False)
def _mismatch(ours: Any, stock: Any, dtype: torch.dtype = torch.float32, with_extra: bool = False) -> str | None:
    """Ours gets a head in `dtype`. Stock gets the same values in float32, or it would round its decoded boxes too."""
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            scene, task = Scene(stock), task_of(stock)
            task.add_to_scene(scene, stock)
        names = ("boxes", "scores") if task.extra and not with_extra else scene.outputs
        rounded, results = {name: scene.outputs[name].to(dtype) for name in names}, []
        for criterion, its_dtype in ((ours, dtype), (stock, torch.float32)):
            scene.outputs |= {name: values.to(its_dtype) for name, values in rounded.items()}
            results.append(results_of(partial(_trial, criterion, scene, stock.device), stock.device))
    except (UnusableError, torch.OutOfMemoryError):
        raise
    except _MISMATCH_ERRORS as error:
        return f"{type(error).__name__}: {error}"
    return (found := mismatch(*results)) and f"the results differ: {found}"


def _with_default_gains(hyp: Any) -> Any:
    """A gain of 0 would hide its term. The other arguments stay the run's, since a fork's loss may read them."""
    gains = {name: getattr(DEFAULT_CFG, name) for name in GAINS if hasattr(DEFAULT_CFG, name)}
    return type(DEFAULT_CFG)(**vars(DEFAULT_CFG) | getattr(hyp, "__dict__", {}) | gains)


def fused(
    stock: Any, small_box_rule: str, with_extra: bool, backend: str = "reference", dtype: torch.dtype = torch.float32
) -> str | None:
    """How the fused criterion differs from `stock`, if it does."""
    task, stock = task_of(stock), copy.copy(stock)
    stock.hyp, stock.assigner = _with_default_gains(stock.hyp), copy.copy(stock.assigner)
    ours = copy.copy(stock)
    # It cannot be called, so a release that never calls our part cannot pass.
    ours.bbox_loss = SimpleNamespace(floor=getattr(stock.bbox_loss, "floor", 0.0))
    step = Step(ours, tuple(map(int, stock.stride.tolist())), small_box_rule, Terms(task.own_kind), backend)
    return _mismatch(partial(task.run, step, with_extra), stock, dtype, with_extra)


def box_term(stock: Any) -> str | None:
    """How our box loss module differs from this branch's own. Its assigner, masks and keypoints are left out."""
    task = DETECT if task_of(stock).extra else task_of(stock)
    plain: Any = object.__new__(task.criterion)
    vars(plain).update({name: value for name, value in vars(stock).items() if not hasattr(task.criterion, name)})
    plain.hyp, plain.class_weights = _with_default_gains(stock.hyp), None
    plain.assigner = task.assigner(num_classes=stock.nc)
    if hasattr(stock, "loss_names") and task is DETECT:
        plain.loss_names = ("box", "class", "dfl")
    ours = copy.copy(plain)
    ours.bbox_loss = task.box_module(LiveLoss(LossSettings(task.own_kind, backend="reference")), stock)
    return _mismatch(ours, plain)
