"""Compares our criterion with the installed Ultralytics on a sample batch. Its assigner changes between releases."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import DEFAULT_CFG
from ultralytics.utils.loss import v8DetectionLoss, v8OBBLoss
from ultralytics.utils.tal import RotatedTaskAlignedAssigner, TaskAlignedAssigner

from ..._adapters.verify import mismatch, results_of
from ...detection import Head, Terms
from ...detection.dense.geometry import grid_of
from .. import compat
from ..options import LossSettings
from .edits import GAINS
from .live import LiveLoss
from .step import Fusion
from .tasks.segment import TaskFusion, is_pose, is_segment
from .terms import box_loss_module

# The true masks have another size than the prototypes, because releases differ in which of the two they resize.
_PROTOTYPES, _PROTOTYPE_STRIDE, _MASK_STRIDE, _SEMANTIC_STRIDE = 32, 4, 8, 16
_IMAGE_SIZE = (192, 256)
# (image, x1, y1, x2, y2). Ultralytics orders anchors with a score of 0 arbitrarily. That order cannot change the
# result here, because a box with few anchors overlaps at most one other box.
_OBJECTS = (
    (0, 30.3, 25.1, 120.7, 110.9),  # four that overlap, two of them nested
    (0, 36.9, 31.7, 126.1, 118.3),
    (0, 25.7, 35.3, 112.9, 105.1),
    (0, 45.1, 41.9, 109.3, 101.7),
    (0, 170.3, 21.3, 175.7, 27.1),  # sides under, between and over the two finest strides
    (0, 201.1, 60.7, 207.7, 72.9),
    (0, 165.3, 101.1, 177.1, 114.3),
    (0, 213.3, 125.7, 224.1, 164.9),
    (0, 45.7, 149.3, 63.9, 170.1),
    (1, 0.0, 0.0, 41.3, 57.7),  # on the border
    (1, 243.1, 170.3, 256.0, 192.0),
    (1, 70.9, 10.7, 230.3, 160.1),
    (1, 13.7, 130.9, 17.9, 137.3),
    (1, 90.3, 178.1, 131.9, 183.3),
)


class _Scene:
    """A batch whose predictions are scattered around the nearest objects."""

    def __init__(self, stock: Any, strides: tuple[int, ...]) -> None:
        self.generator = torch.Generator().manual_seed(0)  # so that the run's random numbers do not change
        objects = torch.tensor(_OBJECTS, dtype=torch.float32)
        self.image, self.low, self.high = image, low, high = objects.split((1, 2, 2), 1)
        head = Head(objects, objects, _IMAGE_SIZE, strides)
        self.grid, self.level_shapes = grid_of(head), head.level_shapes
        points, cell = self.grid[:2]
        elsewhere = image.new_tensor([[[0]], [[1]]]) != image.T
        self.nearest = nearest = (torch.cdist(points * cell, (low + high) / 2) + 1e4 * elsewhere).argmin(2)
        reach = torch.cat((points - low[nearest] / cell, high[nearest] / cell - points), 2)
        reach = (reach * objects.new_empty(reach.shape).uniform_(0.6, 1.4, generator=self.generator)).clamp(0.2, 12)
        if stock.reg_max > 1:
            reach = -3 * (torch.arange(stock.reg_max) - reach[..., None]).square().clamp(max=9).flatten(2)
        self.outputs = {"boxes": reach.mT.contiguous(), "scores": self.noise(2, stock.nc, len(points)) - 1}
        self.batch = {
            "batch_idx": image[:, 0],
            "cls": torch.arange(len(objects))[:, None].float() % stock.nc,
            "bboxes": torch.cat(((low + high) / 2, high - low), 1) / self.grid.extent,
        }
        if compat.is_oriented(stock):
            self.add_angles()
        if is_segment(stock):
            self.add_masks(stock.overlap, stock.nc if hasattr(stock, "bcedice_loss") else 0)
        if is_pose(stock):
            self.add_keypoints(*stock.kpt_shape, with_sigma=getattr(stock, "rle_loss", None) is not None)

    def noise(self, *shape: int) -> Tensor:
        return self.low.new_empty(shape).normal_(generator=self.generator)

    def add_angles(self) -> None:
        angles = 0.9 * torch.arange(len(self.low))[:, None] % 3 - 0.7
        boxes = torch.cat((self.batch["bboxes"], angles), 1)
        boxes[-2, 2] = 1.5 / _IMAGE_SIZE[1]  # a label this thin is left out
        self.batch["bboxes"] = boxes
        self.outputs["angle"] = angles[self.nearest].mT + 0.3 * self.noise(2, 1, len(self.grid.points))

    def add_masks(self, in_one_picture: bool, semantic_classes: int) -> None:
        y, x = (torch.arange(0, side, _MASK_STRIDE) for side in _IMAGE_SIZE)
        (x1, y1), (x2, y2) = self.low.T[..., None, None], self.high.T[..., None, None]
        masks = ((x >= x1) & (x < x2) & (y[:, None] >= y1) & (y[:, None] < y2)).float()
        if in_one_picture:
            by_image = [masks[self.image[:, 0] == image] for image in range(2)]
            masks = torch.stack([(own * torch.arange(1, len(own) + 1)[:, None, None]).amax(0) for own in by_image])
        self.batch["masks"] = masks
        sizes = {"mask_coefficient": [len(self.grid.points)], "proto": [n // _PROTOTYPE_STRIDE for n in _IMAGE_SIZE]}
        for name, size in sizes.items():  # in quarters, a logit is exact, so its sign cannot depend on a sum's order
            self.outputs[name] = (2 * self.noise(2, _PROTOTYPES, *size)).round() / 4
        if semantic_classes:
            self.batch["sem_masks"] = ((x // 40 + y[:, None] // 40) % semantic_classes).float().repeat(2, 1, 1)
            self.outputs["semantic"] = self.noise(2, semantic_classes, *(n // _SEMANTIC_STRIDE for n in _IMAGE_SIZE))

    def add_keypoints(self, count: int, numbers: int, *, with_sigma: bool) -> None:
        centre, size, (points, cell) = (self.low + self.high) / 2, self.high - self.low, self.grid[:2]
        keypoints = torch.cat((centre / self.grid.extent[:2], torch.ones_like(self.image)), 1)
        self.batch["keypoints"] = keypoints[:, None, :numbers].repeat(1, count, 1)
        self.batch["keypoints"][::2, 1::2, 2:] = 0  # not visible
        guesses = self.noise(2, len(points), count, numbers)
        guesses[..., :2] *= (0.03 * size[self.nearest] / cell)[:, :, None]
        guesses[..., :2] += (centre[self.nearest] / cell - points)[:, :, None]
        self.outputs["kpts"] = guesses.flatten(2).mT.contiguous()
        if with_sigma:
            self.outputs["kpts_sigma"] = self.noise(2, 2 * count, len(points))


class _Comparison:
    """Compares other criteria, on a head in `dtype`, with `stock`.

    `stock` gets the same rounded values in float32, since in half precision it would round its decoded boxes too.
    """

    def __init__(
        self, stock: Any, strides: tuple[int, ...], dtype: torch.dtype = torch.float32, with_task: bool = False
    ) -> None:
        self.stock, self.dtype = stock, dtype
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            self.scene = _Scene(stock, strides)
        self.rounded = self.scene.outputs if with_task else ("boxes", "scores", "angle")
        self.expected = results_of(partial(self.run, stock, torch.float32), stock.device)

    def run(self, criterion: Callable[..., Any], dtype: torch.dtype) -> tuple[dict[str, Tensor], list[Tensor]]:
        device = self.stock.device
        rounded = {
            name: values.to(self.dtype).to(dtype) for name, values in self.scene.outputs.items() if name in self.rounded
        }
        leaves = {
            name: values.to(device, copy=True).requires_grad_()
            for name, values in (self.scene.outputs | rounded).items()
        }
        outputs = compat.as_outputs(leaves, self.scene.level_shapes)
        batch = {name: values.to(device) for name, values in self.scene.batch.items()}
        losses, items = criterion(outputs, batch | {"resized_shape": [_IMAGE_SIZE] * 2})  # which 8.4.0 reads
        logged = items.values() if isinstance(items, dict) else items
        terms = {
            f"{name} {at}": term for name, of in (("loss", losses), ("logged", logged)) for at, term in enumerate(of)
        }
        return terms, list(leaves.values())

    def agrees_with(self, criterion: Callable[..., Any]) -> bool:
        return not mismatch(results_of(partial(self.run, criterion, self.dtype), self.stock.device), self.expected)


def _with_default_gains(hyp: Any) -> Any:
    """A gain of 0 would hide its term. The other arguments stay the run's, since a fork's loss may read them."""
    gains = {name: getattr(DEFAULT_CFG, name) for name in GAINS if hasattr(DEFAULT_CFG, name)}
    return type(DEFAULT_CFG)(**vars(DEFAULT_CFG) | getattr(hyp, "__dict__", {}) | gains)


def _for_comparing(stock: Any) -> Any:
    stock = copy.copy(stock)
    stock.hyp, stock.assigner = _with_default_gains(stock.hyp), copy.copy(stock.assigner)
    return stock


@torch.inference_mode(False)
def small_box_rule(
    stock: Any,
    strides: tuple[int, ...],
    backend: str,
    dtype: torch.dtype = torch.float32,
    rules: Sequence[str] = compat.SMALL_BOX_RULES,
) -> str | None:
    """The first of these rules for small boxes with which the fused criterion agrees with `stock`, or None."""
    stock = _for_comparing(stock)
    without_box_loss = copy.copy(stock)
    if not compat.is_oriented(stock):  # for which none of Ultralytics' code runs
        without_box_loss.bbox_loss = None  # so that a release which never calls our part cannot pass
    comparison = _Comparison(stock, strides, dtype)
    for rule in rules:
        if comparison.agrees_with(Fusion(without_box_loss, strides, rule, Terms(compat.box_kind(stock)), backend)):
            return rule
    return None


@torch.inference_mode(False)
def task_agrees(stock: Any, strides: tuple[int, ...], backend: str, rule: str, dtype: torch.dtype) -> bool:
    """Whether the fused criterion still agrees with `stock` when the mask or keypoint losses are ours too."""
    stock = _for_comparing(stock)
    ours = TaskFusion(stock, strides, rule, Terms("ciou"), backend)
    return _Comparison(stock, strides, dtype, with_task=True).agrees_with(ours)


@torch.inference_mode(False)
def box_term_agrees(stock: Any, strides: tuple[int, ...], backend: str) -> bool:
    """Whether our box loss module agrees with this branch's own. The assigner, masks and keypoints are left out."""
    is_oriented = compat.is_oriented(stock)
    plain_class = v8OBBLoss if is_oriented else v8DetectionLoss
    detection = object.__new__(plain_class)
    vars(detection).update({name: value for name, value in vars(stock).items() if not hasattr(plain_class, name)})
    detection.hyp, detection.class_weights = _with_default_gains(stock.hyp), None
    detection.assigner = (RotatedTaskAlignedAssigner if is_oriented else TaskAlignedAssigner)(num_classes=stock.nc)
    if hasattr(stock, "loss_names") and not is_oriented:
        detection.loss_names = ("box", "class", "dfl")
    swapped = copy.copy(detection)
    swapped.bbox_loss = box_loss_module(LiveLoss(LossSettings(compat.box_kind(stock), backend=backend)), stock)
    return _Comparison(detection, strides).agrees_with(swapped)
