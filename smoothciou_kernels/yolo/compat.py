"""The small differences between the releases of Ultralytics, and every place where we replace one of its names."""

import logging
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.cfg import get_save_dir
from ultralytics.engine import trainer as engine
from ultralytics.engine import tuner
from ultralytics.utils import LOGGER
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.torch_utils import unwrap_model

from .._adapters.attach import replaced
from ..detection import Assigner

# Which small boxes an assigner enlarges when it looks for anchors. The newest rule comes first.
SMALL_BOX_RULES = ("under the second stride", "under the first stride", "none")
# Since 8.4 the detection losses have a method of their own. In 8.3 each task computes everything in `__call__`.
HAS_DETECTION_METHOD = hasattr(v8DetectionLoss, "get_assigned_targets_and_loss")
# How the names start that `tune` takes beside the training arguments.
TUNER_ARGUMENTS = ("space", "iterations", "use_ray", "mongodb_")


def read_assigner(theirs: Any, strides: tuple[int, ...], small_box_rule: str) -> Assigner:
    side = getattr(theirs, "stride_val", strides[min(1, len(strides) - 1)])
    small_sides = ((side, side), (strides[0], side), None)[SMALL_BOX_RULES.index(small_box_rule)]
    one_to_one = getattr(theirs, "topk2", theirs.topk) != theirs.topk
    level_range = getattr(theirs, "level_range", None)
    return Assigner(theirs.topk, theirs.alpha, theirs.beta, one_to_one, small_sides, level_range)


def is_evaluation(outputs: Any) -> bool:
    """In evaluation a head returns its decoded boxes first. In training it returns a dict, or in 8.3 its levels."""
    return isinstance(outputs, tuple) and not isinstance(outputs[0], list)


def dtype_of(outputs: Any) -> torch.dtype:
    """The dtype of the box logits, in the outputs of one branch."""
    while not isinstance(outputs, Tensor):
        outputs = outputs["boxes"] if isinstance(outputs, dict) else outputs[1 if is_evaluation(outputs) else 0]
    return outputs.dtype


def as_logged(stock: Any, losses: Tensor) -> Any:
    """The losses for the trainer's log: a dict in the newest releases, and a tensor before."""
    names = getattr(stock, "loss_names", None)
    return losses.detach() if names is None else dict(zip(names, losses.detach(), strict=False))


def denoising_groups(meta: dict[str, Any]) -> tuple[Any, ...]:
    """RT-DETR's last three arguments for `denoising_matches`. 8.3 uses every object, and has no list of them."""
    return meta["dn_pos_idx"], meta["dn_num_group"], meta.get("dn_gt_idx")


def denoising_meta(positives: list[Tensor], groups: int, counts: list[int]) -> dict[str, Any]:
    """The opposite of `denoising_groups`, for a batch that uses every object."""
    return {"dn_pos_idx": positives, "dn_num_group": groups, "dn_gt_idx": torch.arange(sum(counts)).split(counts)}


def pick_folder(arguments: Any) -> Path:
    """Chooses the run's folder, and stores the choice: 8.3 creates a new folder each time that it is asked."""
    arguments.save_dir = str(get_save_dir(arguments))
    return Path(arguments.save_dir)


def resume_from(model: Any, path: str) -> dict[str, Any]:
    """Returns the arguments that make `model.train` resume `path`. 8.3 would resume the model's own file instead."""
    model.ckpt_path = path
    return {"resume": path}


def close_loader(loader: Any) -> None:
    if hasattr(loader, "close"):  # in 8.3 the workers stop when the loader is collected
        loader.close()


def with_uncompiled_model(trainer: Any) -> AbstractContextManager[None]:
    """When 8.3 builds a data set, it evaluates `if self.model`, which raises for a compiled model."""
    return replaced(vars(trainer), model=unwrap_model(trainer.model))


def saving_into(trainer: Any, folder: Path) -> AbstractContextManager[None]:
    """`save_model` takes no argument for where to write. It reads these three attributes."""
    return replaced(vars(trainer), wdir=folder, last=folder / trainer.last.name, best=folder / trainer.best.name)


def without_tracker_features(predictor: Any) -> AbstractContextManager[None]:
    """`postprocess` would look up a tracker's features by the numbers of our rows, which are not their anchors."""
    return replaced(vars(predictor), _feats=None)


@contextmanager
def stripping_with(strip: Callable[..., Any], trainer: Any) -> Iterator[None]:
    """Makes `final_eval` call `strip` in place of `strip_optimizer`, which overwrites a checkpoint in place.

    The calls are in the middle of that method, so nothing can be overridden. The module's name is restored after the
    last of them, before the method goes on to validate.
    """

    def strip_and_restore(path: Path, **options: Any) -> Any:
        if path == trainer.best or not trainer.best.exists():
            stack.close()
        return strip(path, **options)

    with ExitStack() as stack:
        stack.enter_context(replaced(vars(engine), strip_optimizer=strip_and_restore))
        yield


@contextmanager
def tuning_with(tuner_class: type, train: Callable[[list[str]], None]) -> Iterator[None]:
    """Makes `Model.tune` use this tuner, and call `train` with a trial's `key=value` texts in place of `yolo train`.

    It has no argument for either. Both names are Ultralytics' own again while a trial trains.
    """
    launcher, stock_tuner = tuner if hasattr(tuner, "subprocess") else engine, tuner.Tuner  # it moved during 8.4

    def run(command: list[str], **_: Any) -> subprocess.CompletedProcess[str]:
        arguments = command[command.index("train") + 1 :]
        if launcher is tuner:  # it reads the results from save_dir, which 8.3's trainer ignores
            for folder in [Path(text.partition("=")[2]) for text in arguments if text.startswith("save_dir=")]:
                arguments += [f"project={folder.parent}", f"name={folder.name}", "exist_ok=True"]
        with replaced(vars(launcher), subprocess=subprocess), replaced(vars(tuner), Tuner=stock_tuner):
            train(arguments)
        return subprocess.CompletedProcess(command, 0)

    with replaced(vars(launcher), subprocess=SimpleNamespace(run=run)), replaced(vars(tuner), Tuner=tuner_class):
        yield


@contextmanager
def only_warnings() -> Iterator[None]:
    """Hides the ordinary lines of Ultralytics' log."""
    level = LOGGER.level
    LOGGER.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        LOGGER.setLevel(level)
