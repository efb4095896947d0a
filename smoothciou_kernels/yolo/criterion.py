"""Puts our loss into a model's own criterion."""

from typing import Any

import torch
import ultralytics
from ultralytics.utils import LOGGER
from ultralytics.utils.loss import v8DetectionLoss
from ultralytics.utils.torch_utils import unwrap_model

from ..core import backends
from ..core.backends.interface import UnusableError
from ..detection import describe_backend
from .branches import BoxTerm, FusedBranch, LiveLoss
from .probe import box_term_fits, matching_branch
from .settings import LossSettings

_REFUSED = {
    "OBBModel": "OBB",
    "RTDETRDetectionModel": "RT-DETR",
    "ClassificationModel": "classification",
    "YOLOEModel": "YOLOE",
    "DepthModel": "depth",
    "SemanticSegmentationModel": "semantic segmentation",
}
# What calling a criterion the way we know it raises, once its internals have changed.
_MISFITS = (AttributeError, TypeError, KeyError, IndexError, ValueError, RuntimeError)


class UnsupportedError(UnusableError):
    """The model, or this release of Ultralytics, cannot be trained with the loss that was asked for."""


def misfit(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"smoothciou_kernels does not fit Ultralytics {ultralytics.__version__} with this model: {what}. "
        "Releases 8.3.253 and 8.4.190 are known to work."
    )


def check_model(network: Any) -> None:
    ancestry = [cls.__name__ for cls in type(network).__mro__]
    refused = next((_REFUSED[name] for name in ancestry if name in _REFUSED), None)
    if refused or "DetectionModel" not in ancestry:
        raise UnsupportedError(
            f"{refused or ancestry[0]} models are not supported: the loss serves YOLO detection, segment and pose"
        )


class Criterion:
    """An Ultralytics criterion with our loss in each of its branches, and called like one."""

    def __init__(self, stock: Any, settings: LossSettings, device: torch.device) -> None:
        self.live = LiveLoss(settings, settings.lambda_at(0, 1))
        kernel = backends.choose(settings.backend, device)
        self.stock = stock
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            if hasattr(stock, "one2many"):  # its own schedule between the two branches stays in charge
                branches = stock.one2many, stock.one2one = self._fit(stock.one2many), self._fit(stock.one2one)
            else:
                self.stock = self._fit(stock)
                branches = (self.stock, self.stock)
        self.fused = all(isinstance(branch, FusedBranch) for branch in branches)
        how = describe_backend(settings.backend, device) if self.fused else kernel.detail
        self.description = (
            f"{settings}; {'whole criterion' if self.fused else 'box term'} on backend {kernel.name} ({how})"
        )

    def _fit(self, stock: Any) -> Any:
        if self.live.settings.scope == "criterion" and type(stock) is v8DetectionLoss:
            try:
                if branch := matching_branch(stock, self.live):
                    return branch
                cause = "their results differ"
            except _MISFITS as error:
                cause = f"{type(error).__name__}: {error}"
            LOGGER.warning(
                f"smoothciou: the fused criterion does not match Ultralytics {ultralytics.__version__} ({cause}). "
                "Only the box term is replaced: the loss is the one asked for, but the step is slower."
            )
        try:
            fits = box_term_fits(stock, self.live)
        except _MISFITS as error:
            raise misfit(f"its box loss cannot be replaced ({type(error).__name__}: {error})") from error
        if not fits:
            raise misfit("its box loss is not the CIoU and DFL that ours replaces")
        stock.bbox_loss = BoxTerm(self.live)
        return stock

    def __call__(self, outputs: Any, batch: dict[str, Any]) -> Any:
        return self.stock(outputs, batch)

    def set_epoch(self, epoch: int, epochs: int) -> None:
        """Moves a `lambda_dist` schedule to this epoch, counted from 0."""
        self.live.lambda_dist = self.live.settings.lambda_at(epoch, epochs)

    def update(self) -> None:
        """Ends an epoch of the model's own schedule, which YOLOv10 and YOLO26 have."""
        if hasattr(self.stock, "update"):
            self.stock.update()


@torch.inference_mode(False)
def make_criterion(detection_model: Any, **options: Any) -> Criterion:
    """For a hand-written loop: what `detection_model.init_criterion()` gives, with our loss.

    The options are those of `patch`. Make it once the model is on its device and has its `args`.
    """
    settings, network = LossSettings(**options), unwrap_model(detection_model)
    check_model(network)
    if not hasattr(getattr(network, "args", None), "box"):
        raise ValueError("the model has no loss gains: set `model.args = ultralytics.cfg.get_cfg()` first")
    criterion = Criterion(network.init_criterion(), settings, next(network.parameters()).device)
    LOGGER.info(f"smoothciou: {criterion.description}")
    return criterion
