"""Models with oriented boxes: their box term, and the angle loss."""

from typing import Any

import torch
from torch import Tensor
from ultralytics.nn.tasks import OBBModel
from ultralytics.utils import loss, tal

from ....detection import Terms
from ....detection.dense import oriented
from ....detection.dense.types import is_probiou
from ..scene import IMAGE_SIZE, Scene
from ..step import Step
from ..terms import BboxLossModule
from .task import Task

# Whether the DFL targets lie along the object's axes, and not along the image's.
_DFL_TURNS = hasattr(tal, "rbox2dist")


def _variance_floor(box_loss: Any) -> float:
    """What ProbIoU adds to each variance. It came during 8.4."""
    return float(getattr(box_loss, "floor", 0.0))


class RotatedBboxLossModule(BboxLossModule):
    """Its `floor` is that of the module which it replaces."""

    _replaced: tuple[Any]

    def __init__(self, live: Any, stock: Any) -> None:
        super().__init__(live, stock)
        vars(self)["_replaced"] = (stock.bbox_loss,)  # in a tuple, so that it does not count as an assigned method

    @property
    def floor(self) -> float:
        return self._replaced[0].floor

    @floor.setter
    def floor(self, value: float) -> None:
        if not any(map(is_probiou, self.live.box_terms)):
            raise ValueError(f"bbox_loss.floor belongs to kind='probiou', and the loss is {self.live.settings}")
        self._replaced[0].floor = value

    def _terms(self) -> Terms:
        terms = super()._terms()
        terms.variance_floor = _variance_floor(self)
        return terms

    def _in_pixels(self, boxes: Tensor, strides: Tensor) -> Tensor:
        return oriented.scaled(boxes, strides)

    def _reach(self, points: Tensor, target: Tensor) -> Tensor:
        return oriented.reach_to_sides(points.float(), target, _DFL_TURNS)


def _losses(step: Step, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
    (head, labels, assigner), stock = step.read(outputs, batch), step.stock
    step.terms.variance_floor, step.terms.dfl_turns = _variance_floor(stock.bbox_loss), _DFL_TURNS
    if hasattr(stock, "calculate_angle_loss"):
        return step.result(head, step.losses(head, labels, assigner, stock.hyp.angle)[0])
    return step.result(head, step.losses(head, labels, assigner)[0][:-1])


def _add_angles(scene: Scene, _stock: Any) -> None:
    angles = 0.9 * torch.arange(len(scene.low))[:, None] % 3 - 0.7
    boxes = torch.cat((scene.batch["bboxes"], angles), 1)
    boxes[-2, 2] = 1.5 / IMAGE_SIZE[1]  # a label this thin is left out
    scene.batch["bboxes"] = boxes
    scene.outputs["angle"] = angles[scene.nearest].mT + 0.3 * scene.noise(2, 1, len(scene.grid.points))


_BOX_HELPERS = ("probiou", "_get_covariance_matrix", "rbox2dist")
OBB = Task(
    OBBModel,
    loss.v8OBBLoss,
    outputs=("angle",),
    add_to_scene=_add_angles,
    own_kind="probiou",
    losses=_losses,
    box_module=RotatedBboxLossModule,
    assigner=tal.RotatedTaskAlignedAssigner,
    classes=(loss.v8OBBLoss, loss.RotatedBboxLoss),
    helpers=(*_BOX_HELPERS, "dist2rbox", "xywhr2xyxyxyxy"),
    box_helpers=_BOX_HELPERS,
    needs_kernel=True,  # our reference clips polygons, in some 900 launches
)
