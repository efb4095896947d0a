"""Every difference between the releases of Ultralytics, and every place where we replace one of its names."""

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
from ultralytics.utils import LOGGER, tal
from ultralytics.utils.loss import v8DetectionLoss, v8OBBLoss
from ultralytics.utils.torch_utils import unwrap_model

from .._adapters.attach import replaced
from ..detection import Assigner, Head
from ..detection.dense.masks import resized

# Which small boxes an assigner enlarges when it looks for anchors. The newest rule comes first.
SMALL_BOX_RULES = ("under the second stride", "under the first stride", "none")
# Since 8.4 the detection losses have a method of their own. In 8.3 each task computes everything in `__call__`.
HAS_DETECTION_METHOD = hasattr(v8DetectionLoss, "get_assigned_targets_and_loss")
# Whether an OBB model's DFL targets lie along the object's axes. In 8.3 they lie along the image's.
OBB_DFL_TURNS = hasattr(tal, "rbox2dist")
# How the names start that `tune` takes beside the training arguments.
TUNER_ARGUMENTS = ("space", "iterations", "use_ray", "mongodb_")


def is_oriented(stock: Any) -> bool:
    return isinstance(stock, v8OBBLoss)


def box_kind(stock: Any) -> str:
    """The kind by which one branch of a YOLO criterion ranks anchors, and with which it trains."""
    return "probiou" if is_oriented(stock) else "ciou"


def gains(stock: Any) -> tuple[float, ...]:
    """Of the box, class and DFL losses, and since 8.4 of an OBB model's angle loss."""
    found = stock.hyp.box, stock.hyp.cls, stock.hyp.dfl
    return (*found, stock.hyp.angle) if hasattr(stock, "calculate_angle_loss") else found


def variance_floor(box_loss: Any) -> float:
    """What an OBB model's ProbIoU adds to each variance. It came during 8.4."""
    return float(getattr(box_loss, "floor", 0.0))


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


def read_head(outputs: Any, stock: Any, strides: tuple[int, ...]) -> Head:
    if isinstance(outputs, dict):
        finest, box_logits, class_logits = outputs["feats"][0], outputs["boxes"], outputs["scores"]
    else:  # 8.3 has one tensor for each level
        finest, joined = outputs[0], torch.cat([level.flatten(2) for level in outputs], 2)
        box_logits, class_logits = joined.split([4 * stock.reg_max, stock.nc], 1)
    rows, columns = finest.shape[2:]
    return Head(box_logits, class_logits, (rows * strides[0], columns * strides[0]), strides)


def read_oriented_head(outputs: Any, stock: Any, strides: tuple[int, ...]) -> Head:
    outputs = outputs[1] if is_evaluation(outputs) else outputs
    levels, angles = (outputs, outputs["angle"]) if isinstance(outputs, dict) else outputs
    return read_head(levels, stock, strides)._replace(angles=angles)


def read_task_outputs(outputs: Any, stock: Any) -> tuple[Any, dict[str, Any]]:
    """Splits a segment or pose head's outputs into what `read_head` takes, and the rest under the names of 8.4."""
    outputs = outputs[1] if is_evaluation(outputs) else outputs
    if isinstance(outputs, dict):
        return outputs, outputs
    names = ("kpts",) if hasattr(stock, "kpt_shape") else ("mask_coefficient", "proto")
    return outputs[0], dict(zip(names, outputs[1:], strict=True))


def true_masks(batch: dict[str, Any], prototypes: Tensor) -> Tensor:
    """8.3 gives the masks the prototypes' size. Later releases resize the prototypes, as `mask_loss` does."""
    return batch["masks"] if HAS_DETECTION_METHOD else resized(batch["masks"], prototypes.shape[2:])


def as_outputs(tensors: dict[str, Tensor], level_shapes: list[tuple[int, int]]) -> Any:
    """The opposite of `read_head`. `tensors` holds "boxes", "scores", and then any angles, masks or keypoints."""
    boxes, scores, *others = tensors.values()
    parts = torch.cat((boxes, scores), 1).split([rows * columns for rows, columns in level_shapes], 2)
    levels = [part.contiguous().unflatten(2, shape) for part, shape in zip(parts, level_shapes, strict=True)]
    if hasattr(v8DetectionLoss, "parse_output"):
        with_semantic = {"proto": (tensors["proto"], tensors["semantic"])} if "semantic" in tensors else {}
        return {**tensors, **with_semantic, "feats": levels}
    return (levels, *others) if others else levels


def as_logged(stock: Any, losses: Tensor) -> Any:
    """The losses for the trainer's log: a dict in the newest releases, and a tensor before."""
    names = getattr(stock, "loss_names", None)
    return losses.detach() if names is None else dict(zip(names, losses.detach(), strict=False))


def image_size_and_strides(points: Tensor, level_strides: Tensor) -> tuple[Tensor, Tensor]:
    """8.3 passes neither to its box loss, so they are worked out from the anchors' points."""
    level = (points == 0.5).all(1).cumsum(0) - 1
    strides = level_strides.to(points.device)[level, None]
    return ((points.float() + 0.5) * strides).amax(0).flip(0), strides


def criterion_of_8_3(stock: Any, detect: Callable[..., Any], outputs: Any, batch: dict[str, Any]) -> Any:
    """Does the work of 8.3's `__call__`. `detect(levels, batch)` gives the detection losses and the targets."""
    outputs = outputs[1] if is_evaluation(outputs) else outputs
    levels, *others = (outputs,) if type(stock) is v8DetectionLoss else outputs
    losses, targets = detect(levels, batch)
    if others:
        losses = torch.stack((losses[0], *_task_losses(stock, targets, batch, others), *losses[1:]))
    return losses * len(levels[0]), losses.detach()


def _task_losses(stock: Any, targets: Any, batch: dict[str, Any], outputs: list[Tensor]) -> list[Tensor]:
    """The mask loss or the two keypoint losses of 8.3."""
    foreground, place, boxes, points, strides = targets
    image, is_segment = batch["batch_idx"].flatten().to(boxes.device), hasattr(stock, "calculate_segmentation_loss")
    if not foreground.any():  # zeros that keep these outputs in the graph
        zero = torch.stack([output[..., :0].sum().float() for output in outputs]).sum()
        return [zero] if is_segment else [zero, zero]
    size = ((points + 0.5) * strides).amax(0).flip(0)  # the image's height and width
    if is_segment:
        (coefficients, prototypes), masks = outputs, batch["masks"].to(boxes)
        if masks.shape[1:] != prototypes.shape[2:]:
            masks = torch.nn.functional.interpolate(masks[None], prototypes.shape[2:])[0]
        term = stock.calculate_segmentation_loss(
            foreground, masks, place, boxes, image, prototypes, coefficients.mT, size, stock.overlap
        )
        return [term * stock.hyp.box]
    truth = batch["keypoints"].to(boxes, copy=True)
    truth[..., :2].mul_(size.flip(0))
    pred = stock.kpts_decode(points, outputs[0].mT.unflatten(2, stock.kpt_shape))
    where, seen = stock.calculate_keypoints_loss(foreground, place, truth, image, strides, boxes / strides, pred)
    return [where * stock.hyp.pose, seen * stock.hyp.kobj if isinstance(seen, Tensor) else torch.zeros_like(where)]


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
