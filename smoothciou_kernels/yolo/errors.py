"""Errors raised when we cannot replace the criterion, with the likely cause."""

import ultralytics

from ..core.backends.interface import UnusableError
from .releases import KNOWN_RELEASES

OTHER_NETWORKS = (
    "For a detector of your own, call detection_loss or SetCriterion from smoothciou_kernels.detection: see "
    "docs/detection.md."
)


class UnsupportedError(UnusableError):
    """The model, or this release of Ultralytics, cannot be trained with the loss that was asked for."""


def likely_cause() -> str:
    if ultralytics.__version__ in KNOWN_RELEASES:
        return (
            f"Ultralytics {ultralytics.__version__} works as it was released, so its code or the model's criterion has "
            "been modified. Look at utils/loss.py, utils/tal.py and bbox_iou in utils/metrics.py."
        )
    return (
        f"Either Ultralytics {ultralytics.__version__} differs from the tested releases, "
        f"{' and '.join(KNOWN_RELEASES)}, or its code has been modified."
    )


def mismatch_error(what: str) -> UnsupportedError:
    return UnsupportedError(f"smoothciou_kernels cannot replace this model's criterion: {what}. {likely_cause()}")


def edited_box_loss_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what}. That change would be lost, because smoothciou_kernels replaces the box loss. Undo it and pass your "
        "loss as kind=my_function, or assign criterion.bbox_loss after ours is installed, as in on_train_start."
    )
