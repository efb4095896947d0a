"""One row for each task of YOLO. A new task is a file here, and an entry in `TASKS`."""

from typing import Any

from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel
from ultralytics.utils.loss import v8DetectionLoss

from ....core.roles import DETR_KIND
from .obb import OBB
from .pose import POSE
from .segment import SEGMENT
from .task import Task

DETECT = Task(DetectionModel, v8DetectionLoss)
TASKS = (SEGMENT, POSE, OBB, DETECT)  # the others' classes are subclasses of the last one's


def task_of(thing: Any) -> Task:
    """Of a network, or of one branch of its criterion."""
    return next((task for task in TASKS if isinstance(thing, (task.network, task.criterion))), DETECT)


def own_kind(network: Any) -> str:
    """The box loss that Ultralytics trains this network with."""
    return DETR_KIND if isinstance(network, RTDETRDetectionModel) else task_of(network).own_kind
