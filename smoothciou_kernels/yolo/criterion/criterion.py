"""Puts our loss into a model's own criterion."""

import copy
from contextlib import suppress
from typing import Any

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import RTDETRDetectionModel
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import unwrap_model

from ...core.roles import DETR_KIND
from ...detection import describe_backend
from ..errors import OTHER_NETWORKS, UnsupportedError
from ..options import COMMON, EXECUTION_OPTIONS, LossSettings
from ..training.migrations import with_ranking_names
from .branches import Branch, BranchView, warn_of_unknown
from .live import LiveLoss, check_labels
from .route import Part, decide
from .tasks import own_kind, task_of

_REFUSED = {
    "ClassificationModel": "classification",
    "YOLOEModel": "YOLOE",
    "DepthModel": "depth",
    "SemanticSegmentationModel": "semantic segmentation",
}
_TWO_BRANCHES = ("one2many", "one2one")


def check_model(network: Any, settings: LossSettings | None = None) -> None:
    if settings and isinstance(network, RTDETRDetectionModel):
        settings.check_for_rt_detr()
    ancestry = [cls.__name__ for cls in type(network).__mro__]
    refused = next((_REFUSED[name] for name in ancestry if name in _REFUSED), None)
    if refused or "DetectionModel" not in ancestry:
        raise UnsupportedError(
            f"{refused or ancestry[0]} models are not supported. These are: YOLO detect, segment, pose and OBB, "
            f"YOLO-World and RT-DETR. {'' if refused else OTHER_NETWORKS}".rstrip()
        )


def settings_for(network: Any, options: dict[str, Any]) -> LossSettings:
    """The options of `patch` with this network's defaults. It raises for any that the network cannot train with."""
    check_model(network, settings := LossSettings.for_model(own_kind(network), options))
    if isinstance(network, RTDETRDetectionModel):
        return settings
    twin = copy.copy(network)
    twin.args = get_cfg()
    # A fork's criterion may need its trainer. It is then checked when training starts.
    with suppress(AttributeError, KeyError, TypeError):
        stock = twin.init_criterion()
        for branch in [getattr(stock, name) for name in _TWO_BRANCHES] if hasattr(stock, "one2many") else [stock]:
            branch.device = torch.device("cpu")  # the run's is not known yet
            decide(branch, settings)
    return settings


class Criterion:
    """An Ultralytics criterion with our loss in each of its branches. It is called, read and edited like one."""

    live: LiveLoss
    stock: Any  # the only branch, or Ultralytics' object that adds up two branches
    _device: torch.device
    _first_settings: LossSettings
    _first_numbers: list[dict[str, Any]]

    def __init__(self, stock: Any, settings: LossSettings, device: torch.device) -> None:
        vars(self).update(live=LiveLoss(settings), _device=device, _first_settings=settings)
        self.take_over(stock)
        vars(self)["_first_numbers"] = [branch.numbers() for branch in self._branches()]

    def take_over(self, stock: Any) -> None:
        """Puts our loss into this Ultralytics criterion. The running means of any earlier one are kept."""
        earlier = self._branches() if "stock" in vars(self) else []
        vars(self)["stock"] = stock if hasattr(stock, "one2many") else BranchView(self._new_branch(stock))
        for old, new in zip(earlier, self._branches(), strict=False):
            new.running_mean.copy_(old.running_mean)

    def _new_branch(self, stock: Any) -> Any:
        return Branch(stock, self.live)

    def _branches(self) -> list[Branch]:
        """Also gives our loss to any branch that a user has replaced."""
        if isinstance(self.stock, BranchView):
            return [self.stock._branch]
        for name in _TWO_BRANCHES:
            if not isinstance(getattr(self.stock, name), BranchView):
                setattr(self.stock, name, BranchView(Branch(getattr(self.stock, name), self.live)))
        return [getattr(self.stock, name)._branch for name in _TWO_BRANCHES]

    @torch.compiler.disable
    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        check_labels(batch, self._branches()[0].stock.nc)
        with self.live.step(outputs, batch):
            return self.stock(outputs, batch)

    @property
    def settings(self) -> LossSettings:
        return self.live.settings

    @property
    def _own_kind(self) -> str:
        return task_of(self._branches()[0].stock).own_kind

    @property
    def fused(self) -> bool:
        return all(branch.is_fused() for branch in self._branches())

    @property
    def description(self) -> str:
        part = "whole criterion" if self.fused else "box term"
        if any(branch.route().part is Part.NOTHING for branch in self._branches()):
            part = "Ultralytics' own criterion, in place of ours"
        backend = describe_backend(self.settings.backend, self._device, self.fused)
        return f"{self.settings}; {part} on {backend}"

    def set_epoch(self, epoch: int, epochs: int) -> None:
        """Moves each scheduled setting to this epoch, counted from 0."""
        self.live.use(self.settings, (epoch, epochs))

    def update(self) -> None:
        """Ends an epoch of the model's own schedule, which YOLOv10 and YOLO26 have."""
        if hasattr(self.stock, "update"):
            self.stock.update()

    def state_dict(self) -> dict[str, Any]:
        """Plain data: each branch's running mean, the settings if any was assigned, and the user's other edits."""
        branches = self._branches()
        found = {edit for branch in branches for edit in branch.edits()}
        for branch, first in zip(branches, self._first_numbers, strict=False):
            found |= {f"{name} is the user's" for name, now in branch.numbers().items() if now != first[name]}
        return {
            "running_means": [branch.running_mean.item() for branch in branches],
            "assigned": None if self.settings == self._first_settings else self.settings.options(named=True),
            "edits": sorted(found),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        branches, means = self._branches(), state["running_means"]
        if len(means) != len(branches):
            raise ValueError(f"the state is of a criterion with {len(means)} branches, and this has {len(branches)}")
        if state["assigned"]:
            # A function that cannot be imported by name, such as a closure, must come from the current settings.
            assigned = with_ranking_names(state["assigned"], self.settings.ranking)
            names, own = self.settings.options(named=True), self.settings.options()
            kept = [name for name in own if name in EXECUTION_OPTIONS or names[name] == assigned.get(name)]
            self._use(LossSettings(**assigned | {name: own[name] for name in kept}))
        for branch, mean in zip(branches, means, strict=True):
            branch.running_mean.fill_(mean)

    def _use(self, settings: LossSettings) -> None:
        describe_backend(settings.backend, self._device, settings.scope != "box")  # raises if it cannot run
        earlier = self.settings
        self.live.use(settings, self.live.progress)
        for branch in self._branches():
            branch.follow_settings(earlier)

    def _is_of_a_branch(self, name: str) -> bool:
        two = not isinstance(self.stock, BranchView)
        return two and not hasattr(self.stock, name) and hasattr(self.stock.one2many, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "stock" not in vars(self):  # copy and pickle ask before there is one
            raise AttributeError(name)
        if name in COMMON:
            return getattr(self.settings, name)
        if name in (now := self.live.current_settings()):
            return now[name]
        if not self._is_of_a_branch(name):
            return getattr(self.stock, name)
        first, second = (getattr(getattr(self.stock, branch), name) for branch in _TWO_BRANCHES)
        if first is not second:
            raise _one_in_each_branch(name)
        return first

    def __setattr__(self, name: str, value: Any) -> None:
        if self.live.is_setting(name):
            self._use(self.settings.replace(self._own_kind, **{name: value}))
        elif name in vars(self) or hasattr(Criterion, name):
            raise AttributeError(f"criterion.{name} cannot be assigned")
        elif self._is_of_a_branch(name):
            if name == "assigner":  # the branches differ in nothing else
                raise _one_in_each_branch(name)
            for branch in _TWO_BRANCHES:
                setattr(getattr(self.stock, branch), name, value)
        else:
            if not isinstance(self.stock, BranchView) and not hasattr(self.stock, name):
                warn_of_unknown(name)
            setattr(self.stock, name, value)


class DetrCriterion(Criterion):
    """The same for RT-DETR, whose criterion takes other arguments and returns a dict."""

    _own_kind = DETR_KIND

    def __init__(self, stock: Any, settings: LossSettings, device: torch.device, arguments: Any) -> None:
        vars(self)["_arguments"] = arguments
        super().__init__(stock, settings, device)

    def _new_branch(self, stock: Any) -> Any:
        from .detr import DetrBranch  # here, since it imports all of Ultralytics' models

        return DetrBranch(stock, self.live, self._arguments, self._device)

    @torch.compiler.disable
    def __call__(self, outputs: Any, batch: dict[str, Any], *denoising: Any, **named: Any) -> Any:
        check_labels(batch, self.stock.nc)
        return self.stock._branch.loss(outputs, batch, *denoising, **named)

    @property
    def description(self) -> str:
        return f"{self.settings}; whole criterion on {describe_backend(self.settings.backend, self._device, False)}"


def criterion_for(network: Any, stock: Any, settings: LossSettings) -> Criterion:
    check_model(network)
    device = next(network.parameters()).device
    if isinstance(network, RTDETRDetectionModel):
        return DetrCriterion(stock, settings, device, network.args)
    return Criterion(stock, settings, device)


def set_criterion(network: torch.nn.Module, criterion: Any) -> None:
    """RT-DETR's own criterion is a submodule, and torch lets only another module replace one."""
    network._modules.pop("criterion", None)
    vars(network)["criterion"] = criterion


def _one_in_each_branch(name: str) -> AttributeError:
    return AttributeError(f"this model has two branches: use criterion.one2many.{name} and criterion.one2one.{name}")


@torch.inference_mode(False)
def make_criterion(detection_model: Any, **options: Any) -> Criterion:
    """Makes the fused criterion for your own training loop. It is used like `detection_model.init_criterion()`.

    Args:
        detection_model: An Ultralytics network, such as `YOLO(...).model`. It must be on its device and have `args`.
        **options: The options of `patch`. If one is a schedule, call `set_epoch(epoch, epochs)` before each epoch.

    Returns:
        A criterion. Called with the network's outputs and the batch, it returns the losses and their values to log.
        RT-DETR calls its criterion itself: assign this one to `detection_model.criterion`, before the first step.

    Example:
        >>> from ultralytics import YOLO, cfg
        >>> network = YOLO("yolo11n.yaml").model
        >>> network.args = cfg.get_cfg()
        >>> criterion = make_criterion(network, kind="siou")
        >>> batch = {"batch_idx": torch.zeros(1), "cls": torch.zeros(1, 1), "bboxes": torch.full((1, 4), 0.5)}
        >>> losses, logged = criterion(network(torch.rand(2, 3, 64, 64)), batch)
        >>> losses.sum().backward()
    """
    network = unwrap_model(detection_model)
    check_model(network, settings := LossSettings.for_model(own_kind(network), options))
    if not hasattr(getattr(network, "args", None), "box"):
        raise ValueError("the model has no loss gains: set `model.args = ultralytics.cfg.get_cfg()` first")
    criterion = criterion_for(network, network.init_criterion(), settings)
    LOGGER.info(f"smoothciou: {criterion.description}")
    return criterion
