"""Pose models: the two keypoint losses, and YOLO26's likelihood."""

from typing import Any

import torch
from torch import Tensor
from ultralytics.nn.tasks import PoseModel
from ultralytics.utils.loss import v8PoseLoss

from ....detection import Flow, Keypoints, keypoint_losses
from ...releases import ULTRALYTICS
from ..scene import Scene
from ..step import Step
from .task import Extra, Task


def _ranks(stock: Any) -> bool:
    return hasattr(stock.assigner, "sigmas")


def _has_flow(stock: Any) -> bool:
    return getattr(stock, "rle_loss", None) is not None


def _losses(step: Step, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
    (head, labels, assigner), stock, flow = step.read(outputs, batch), step.stock, None
    scale_and_shift = (1.0, 0.0) if hasattr(stock, "rle_loss") else (2.0, -0.5)
    keypoints = Keypoints(outputs["kpts"], batch["keypoints"], stock.keypoint_loss.sigmas, *scale_and_shift)
    if _ranks(stock):
        assigner = assigner._replace(overlap=keypoints._replace(sigmas=stock.assigner.sigmas))
    losses, assignment = step.losses(head, labels, assigner)
    gains: tuple[float, ...] = stock.hyp.pose, stock.hyp.kobj
    if _has_flow(stock) and outputs.get("kpts_sigma") is not None:  # in evaluation there is none
        flow = Flow(outputs["kpts_sigma"], stock.target_weights, stock.flow_model.log_prob)
        gains = *gains, stock.hyp.rle
    found = keypoint_losses(head, labels, assignment, keypoints, flow, gains=gains, backend=step.backend)
    box, class_and_dfl = losses.split((1, 2))
    if not _has_flow(stock):
        return step.result(head, torch.cat((box, found, class_and_dfl)))
    first_two, likelihood = found.split((2, 1)) if flow else (found, box.new_zeros(1))
    return step.result(head, torch.cat((box, first_two, class_and_dfl, likelihood)))


def _edits(stock: Any) -> list[str]:
    # Ours gives the flow spare rows, which is safe only if it treats each row by itself.
    flow = getattr(stock, "flow_model", None)
    found = [] if flow is None or ULTRALYTICS.owns(flow) else ["flow_model is the user's"]
    constants = {
        "keypoint_loss.sigmas": getattr(stock.keypoint_loss, "sigmas", None),
        "assigner.sigmas": getattr(stock.assigner, "sigmas", None),
        "target_weights": getattr(stock, "target_weights", None),
    }
    for name, values in constants.items():
        is_usual = isinstance(values, Tensor) and values.shape == (stock.kpt_shape[0],) and not values.requires_grad
        if values is not None and not is_usual:
            found.append(f"{name} is not one constant for each keypoint")
    return found


def _add_keypoints(scene: Scene, stock: Any) -> None:
    count, numbers = stock.kpt_shape
    centre, size, (points, cell) = (scene.low + scene.high) / 2, scene.high - scene.low, scene.grid[:2]
    keypoints = torch.cat((centre / scene.grid.extent[:2], torch.ones_like(scene.image)), 1)
    scene.batch["keypoints"] = keypoints[:, None, :numbers].repeat(1, count, 1)
    scene.batch["keypoints"][::2, 1::2, 2:] = 0  # not visible
    guesses = scene.noise(2, len(points), count, numbers)
    guesses[..., :2] *= (0.03 * size[scene.nearest] / cell)[:, :, None]
    guesses[..., :2] += (centre[scene.nearest] / cell - points)[:, :, None]
    scene.outputs["kpts"] = guesses.flatten(2).mT.contiguous()
    if _has_flow(stock):
        scene.outputs["kpts_sigma"] = scene.noise(2, 2 * count, len(points))


_MODULES = {"bce_pose": ["BCEWithLogitsLoss"], "keypoint_loss": ["KeypointLoss"], "rle_loss": ["RLELoss"]}
POSE = Task(PoseModel, v8PoseLoss, ("kpts",), _add_keypoints, Extra(_losses, _MODULES, _ranks, _edits))
