"""Refuses a user's function that prefers a wrong box to a perfect one, since training on it makes the boxes worse."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kinds.definition import Kind
from ..kinds.pair import IMAGE_DIAGONAL
from .backends.reference import pair_of
from .box_term import BoxTerm

# In pixels. All fit into an image of 320, so that a weight such as 1 - area / 320**2 stays positive.
_TARGET_SIDES = ((40, 40), (4, 4), (8, 20), (24, 10), (100, 60), (60, 160), (200, 200), (300, 240))
_SMALL_IMAGE = 320
_ERRORS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4)  # shifts in target sides, and doublings of a side
_RUNNING_MEANS = (1.0, 0.3, 0.1)  # it falls as a model learns
_ROUNDING = 1e-5


def _sample_boxes(scale: float) -> Tensor:
    """(targets, predictions, 4), in cxcywh. The first prediction for each target is the target itself."""
    directions = torch.cartesian_prod(*[torch.tensor((0, 1, -1), dtype=torch.float32)] * 4)
    shift, growth = torch.cat([error * directions for error in _ERRORS]).chunk(2, 1)
    sides = scale * torch.tensor(_TARGET_SIDES, dtype=torch.float32)[:, None]
    return torch.cat((sides * (0.5 + shift), sides * 2**growth), 2)


def _scores(kind: Kind, settings: Mapping[str, Any], boxes: Tensor) -> Tensor | None:
    """All in one batch, so that a statistic of the batch is the same for a perfect box and a wrong one."""
    pair, _ = pair_of(boxes.flatten(0, 1), boxes[:, :1].expand_as(boxes).flatten(0, 1), "cxcywh")
    try:
        numbers = {name: torch.as_tensor(settings[name]).to(boxes, copy=True) for name in kind.numbers}
        function = copy.deepcopy(kind.function)  # a callable object may keep statistics of what it has seen
        return function(pair, **{**settings, **numbers}).detach().float().reshape(boxes.shape[:2])
    except Exception:  # it may need tensors of the real batch. A mistake of its own is raised by the first real call.
        return None


def fault_of(term: BoxTerm, *, in_pixels: bool) -> str | None:
    """The error message for a function that fails, on boxes in pixels or in fractions of the image."""
    kind, term = term.kind, term.on_image(math.hypot(640, 640))
    if kind.built_in:
        return None
    scale = 1.0 if in_pixels else 1 / _SMALL_IMAGE
    if IMAGE_DIAGONAL in kind.filled and (diagonal := float(term.settings[IMAGE_DIAGONAL])) > 0:
        scale = min(scale, diagonal / math.hypot(_SMALL_IMAGE, _SMALL_IMAGE))
    later = [term.with_mean(mean) for mean in _RUNNING_MEANS if kind.has_mean]
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        boxes = _sample_boxes(scale)
        for tried in (term.with_own_mean(), *later):
            with torch.autocast("cpu", enabled=False):
                scores = _scores(kind, tried.settings, boxes)
            if scores is None:
                return None
            sizes = scores.nan_to_num(0, 0, 0).abs()
            slack = _ROUNDING * (0.1 + sizes[:, :1] + sizes.quantile(0.75, 1, keepdim=True))
            advantage = (scores[:, :1] - scores - slack).nan_to_num(0)
            for its_boxes, its_scores, its_advantage in zip(boxes, scores, advantage, strict=True):
                if its_advantage[worst := its_advantage.argmax()] > 0:
                    perfect, wrong = (", ".join(f"{x:.4g}" for x in its_boxes[at].tolist()) for at in (0, worst))
                    return (
                        f"kind {kind.name} scores a wrong box below a perfect one, so training would make the boxes "
                        f"worse. For the target ({perfect}), in cxcywh, the same box scores {its_scores[0]:.6g} and "
                        f"the box ({wrong}) scores {its_scores[worst]:.6g}. A kind must be a loss, such as "
                        "1 - pair.iou, and not a similarity."
                    )
    return None


def check_kind(term: BoxTerm) -> None:
    """For boxes in pixels, as adapters give them. A schedule is checked at both ends."""
    for end in (term.at(0), term.at(1)) if term.scheduled else (term,):
        if fault := fault_of(end, in_pixels=True):
            raise ValueError(fault)
