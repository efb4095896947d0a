"""Lists the code of Ultralytics that we stand in for, and finds what has been edited in it."""

import functools
import inspect
from pathlib import Path
from typing import Any

import ultralytics
from ultralytics.utils import loss, metrics, ops, tal
from ultralytics.utils.checks import parse_version

from ..._adapters.scanner import Place, Scan, Snapshot, helpers, methods
from ..errors import UnsupportedError, edited_box_loss_error
from ..releases import KNOWN_RELEASES, ULTRALYTICS
from .tasks import task_of

_BOX_HELPERS = ("bbox_iou", "bbox2dist")
_HELPERS = (*_BOX_HELPERS, "dist2bbox", "make_anchors", "xywh2xyxy")
_is_published = functools.cache(ULTRALYTICS.is_published)  # saving a file changes nothing in a run that has begun


def code_of(stock: Any) -> tuple[list[Place], list[Place], list[Place]]:
    """Of the box term; of the detection losses, with the box term; and of the task's extra losses."""
    task, module = task_of(stock), inspect.getmodule(stock.bbox_loss.forward) or loss
    box = [place for place in methods(*type(stock.bbox_loss).__mro__) if place[1] in ("forward", "__call__")]
    box += helpers(module, *_BOX_HELPERS, *task.box_helpers) + helpers(metrics, *task.box_helpers)

    assigners = [cls for cls in type(stock.assigner).__mro__ if cls.__module__ == tal.__name__]
    detection = methods(loss.v8DetectionLoss, loss.BboxLoss, loss.DFLoss, *assigners, *task.classes)
    detection += [place for place in methods(type(stock)) if place[1] == "__call__" and ULTRALYTICS.owns(stock)]
    detection += helpers(loss, *_HELPERS, *task.helpers) + helpers(tal, *_HELPERS, *task.helpers, "xyxy2xywh")
    detection += helpers(metrics, *task.helpers) + helpers(ops, "empty_like")
    if not task.extra:
        return box, detection, []
    classes = [
        cls for cls in type(stock).__mro__ if cls.__module__ == loss.__name__ and cls is not loss.v8DetectionLoss
    ]
    classes += [getattr(loss, name) for names in task.extra.modules.values() for name in names if hasattr(loss, name)]
    extra = methods(*classes) + helpers(loss, "crop_mask", "xyxy2xywh") + helpers(tal, "crop_mask", "autocast")
    return box, detection, extra


class Source(Snapshot):
    """The scans of one branch's code. `stock` has Ultralytics' own box loss."""

    def __init__(self, stock: Any) -> None:
        self.code = box, detection, extra = code_of(stock)
        super().__init__([*dict.fromkeys(box + detection + extra)])
        self.box, self.detection, self.extra = (Scan(ULTRALYTICS, code) for code in self.code)
        parts = stock, stock.assigner, stock.bbox_loss, stock.bbox_loss.dfl_loss
        modules = [loss, tal, *(inspect.getmodule(cls) for part in parts for cls in type(part).__mro__)]
        files = self.detection.files | {getattr(module, "__file__", None) or "" for module in modules}
        # A whole file counts, since a fork's edit may be in a constant or in a constructor.
        self.unpublished = [file for file in sorted(files) if ULTRALYTICS.holds(file) and not _is_published(file)]
        self.mismatches: dict[Any, str | None] = {}  # what the comparisons with this code have found

    def refuse_edited_box_term(self, scope: str) -> None:
        """No scope can keep such an edit. But in a release newer than ours, unknown code may not be an edit at all."""
        if self.box.replaced:
            raise edited_box_loss_error("; ".join(self.box.replaced))
        if not self.box.unknown:
            return
        names, folder = " and ".join(dict.fromkeys(self.box.unknown)), Path(ultralytics.__file__ or "").parent
        if parse_version(ultralytics.__version__) <= max(map(parse_version, KNOWN_RELEASES)):
            raise edited_box_loss_error(f"The source of {names} in {folder} has been edited")
        if scope == "auto":
            raise UnsupportedError(
                f"smoothciou_kernels replaces {names}, and cannot tell whether you have edited that code in {folder}. "
                "If not, set scope='box' or 'criterion'. If so, undo it and pass your loss as kind=my_function."
            )
