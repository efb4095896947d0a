"""Ultralytics' criteria for a head that no network made, and ours beside them."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("ultralytics")
from ultralytics.cfg import get_cfg
from ultralytics.utils import loss

from smoothciou_kernels.yolo.criterion.criterion import Criterion
from smoothciou_kernels.yolo.options import LossSettings

AS_DICT = hasattr(loss.v8DetectionLoss, "parse_output")
from_8_4 = pytest.mark.skipif(not AS_DICT, reason="came with Ultralytics 8.4")
TWO_BRANCHES = getattr(loss, "E2ELoss", loss.E2EDetectLoss)


def stand_in_model(head, class_weights=None, **arguments):
    layer = SimpleNamespace(
        stride=torch.tensor(head.strides, device=head.box_logits.device).float(),
        nc=head.class_logits.shape[1],
        reg_max=head.bins,
        kpt_shape=[3, 3],
    )
    args = get_cfg(overrides=arguments)
    return SimpleNamespace(args=args, model=[layer], parameters=lambda: iter(head), class_weights=class_weights)


def ours_for(stock, kind="ciou", backend="auto", **options):
    """The probe, which has tests of its own, runs on the quickest backend."""
    device = getattr(stock, "one2many", stock).device
    criterion = Criterion(stock, LossSettings(kind, **options), device)
    criterion.backend = backend
    return criterion
