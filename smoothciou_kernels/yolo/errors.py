"""The errors for a criterion that ours cannot stand in for, and whose doing that is."""

import ultralytics

from ..core.backends.interface import UnusableError
from .compat import KNOWN_RELEASES


class UnsupportedError(UnusableError):
    """The model, or this release of Ultralytics, cannot be trained with the loss that was asked for."""


def blame() -> str:
    """For a difference that nothing in this process explains."""
    if ultralytics.__version__ in KNOWN_RELEASES:
        return (
            f"Ultralytics {ultralytics.__version__} fits as it was released, so its code or the model's criterion has "
            "been modified: look at utils/loss.py, utils/tal.py and bbox_iou in utils/metrics.py."
        )
    return (
        f"Either Ultralytics {ultralytics.__version__} differs from {' and '.join(KNOWN_RELEASES)}, which are known "
        "to fit, or its code has been modified."
    )


def misfit(what: str) -> UnsupportedError:
    return UnsupportedError(f"smoothciou_kernels does not fit this model's criterion: {what}. {blame()}")


def two_box_losses(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what}, and smoothciou_kernels would put its own box loss in that one's place. Undo the change, give your "
        "loss as kind=my_function, or assign criterion.bbox_loss once ours is installed, as in on_train_start."
    )
