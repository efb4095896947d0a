"""What the criterion needs to know about one task of YOLO."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ultralytics.utils import tal

from ..scene import Scene
from ..step import Step, release
from ..terms import BboxLossModule

# It takes the head's outputs and the batch, and returns what Ultralytics' criterion returns.
Losses = Callable[[Step, dict[str, Any], dict[str, Any]], Any]


class Extra(NamedTuple):
    """Losses beside the detection losses. Ultralytics' own can also run, on our assignment."""

    losses: Losses  # all of them, with the detection losses
    # The criterion's modules that ours stand in for, each with the classes of itself and of its children.
    modules: Mapping[str, list[str]]
    ranks: Callable[[Any], bool]  # whether this criterion's assigner also ranks by these outputs
    edits: Callable[[Any], list[str]] = lambda _stock: []  # further changes that `losses` would ignore
    needs_triton: bool = False  # on a GPU, Ultralytics' own are faster than ours in PyTorch


class Task(NamedTuple):
    network: type
    criterion: type
    outputs: Sequence[str] = ()  # of the head, beside "boxes" and "scores"
    add_to_scene: Callable[[Scene, Any], None] = lambda _scene, _stock: None  # those outputs, and their labels
    extra: Extra | None = None
    # A task with other boxes also has the following.
    own_kind: str = "ciou"
    losses: Losses = Step.call_stock
    box_module: type[BboxLossModule] = BboxLossModule
    assigner: type = tal.TaskAlignedAssigner
    classes: Sequence[type] = ()  # whose methods `losses` stands in for
    helpers: Sequence[str] = ()  # the functions that those call
    box_helpers: Sequence[str] = ()  # those of the helpers that belong to the box term
    needs_kernel: bool = False  # on a GPU, Ultralytics' assigner and box term are faster than our plain PyTorch

    def run(self, step: Step, with_extra: bool, outputs: Any, batch: dict[str, Any]) -> Any:
        losses = self.extra.losses if self.extra and with_extra else self.losses
        return losses(step, release.read_outputs(outputs, step.stock, self.outputs), batch)
