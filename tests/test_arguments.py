import math

import numpy as np
import pytest
import torch

from smoothciou_kernels import SmoothCIoULoss, box_loss, box_loss_and_grad
from smoothciou_kernels.core.backends import native

from .helpers import pairs

BOXES = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"pred": torch.ones(3, 5)}, ValueError, r"pred must have shape \(\.\.\., 4\), not \(3, 5\)"),
        ({"pred": torch.ones(4, 3), "target": torch.ones(4, 3)}, ValueError, r"pred must have shape"),
        ({"pred": torch.ones(()), "target": torch.ones(())}, ValueError, r"pred must have shape"),
        ({"target": torch.ones(2, 4)}, ValueError, "equal or broadcastable"),
        ({"target": BOXES.numpy()}, TypeError, "target must be a tensor, not ndarray"),
        ({"target": BOXES.bool()}, TypeError, "target must have dtype float16"),
        ({"pred": BOXES.cfloat()}, TypeError, "pred must have dtype float16"),
        ({"target": BOXES.to_sparse()}, TypeError, "target must be a dense tensor"),
        ({"target": BOXES.to_sparse_csr()}, TypeError, "target must be a dense tensor"),
        ({"target": torch.nested.nested_tensor([BOXES[0], BOXES[1]])}, TypeError, "target must be a dense tensor"),
        ({"target": BOXES.to("meta")}, ValueError, "target is on meta and pred on cpu"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": 2.0}, TypeError, "weight must be a tensor"),
        ({"mask": torch.ones(3)}, TypeError, "mask must have dtype bool"),
        ({"mask": torch.ones(3, 1).bool()}, ValueError, r"mask must have .* \(3,\), not \(3, 1\)"),
        ({"kind": "siou"}, ValueError, "kind must be one of 'smooth_ciou'"),
        ({"kind": ["iou"]}, ValueError, "kind must be one of"),
        ({"box_format": "ltrb"}, ValueError, "box_format must be one of 'xyxy'"),
        ({"reduction": None}, ValueError, "reduction must be one of 'none'"),
        ({"diagonal": "min"}, ValueError, "diagonal must be one of 'max'"),
        ({"backend": "cuda"}, ValueError, "backend must be one of 'auto'"),
        ({"lambda_dist": -1.0}, ValueError, "lambda_dist must be finite and at least 0"),
        ({"lambda_dist": (5, 2)}, TypeError, "lambda_dist must be a number or a 0-d tensor"),
        ({"lambda_dist": torch.ones(3)}, ValueError, "lambda_dist must be a number or a 0-d tensor"),
        ({"eps_shape": math.nan}, ValueError, "eps_shape must be finite"),
        ({"avg_factor": math.inf}, ValueError, "avg_factor must be finite"),
        ({"avg_factor": torch.ones((), device="meta")}, ValueError, "avg_factor is on meta"),
        ({"avg_factor": 2, "reduction": "sum"}, ValueError, "avg_factor needs reduction='mean'"),
    ],
)
@pytest.mark.parametrize("function", [box_loss, box_loss_and_grad])
def test_a_bad_argument_is_named_before_any_launch(function, arguments, error, message, monkeypatch):
    monkeypatch.setattr(native.CpuKernel, "launch", lambda *_: pytest.fail("launched"))
    arguments = {"pred": BOXES, "target": BOXES, "box_format": "xyxy", **arguments}
    with pytest.raises(error, match=message):
        function(**arguments | {"pred": arguments["pred"].clone().requires_grad_()})


def test_the_function_has_no_default_format():
    with pytest.raises(TypeError, match="box_format"):
        box_loss(BOXES, BOXES)


@pytest.mark.parametrize("arguments", [{"reduction": "average"}, {"lambda_dist": -3}, {"backend": "gpu"}])
def test_the_module_checks_its_settings_at_once(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SmoothCIoULoss(**arguments)


def test_any_kind_of_number_is_a_setting():
    pred, target = pairs(5)
    values = [box_loss(pred, target, box_format="xyxy", lambda_dist=x) for x in (2.0, 2, np.float32(2), np.int64(2))]
    assert len({value.item() for value in values}) == 1


def test_memory_that_changed_under_the_loss_is_refused():
    pred, target = pairs(5)
    loss = box_loss(pred.requires_grad_(), target, box_format="xyxy", reduction="none")
    target.data = target.data[:2].clone()
    with pytest.raises(ValueError, match="does not hold the loss's 5 rows"):
        loss.sum().backward()
    target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        box_loss(pred[:2], target, box_format="xyxy")


def test_the_registered_ops_check_shapes_too():
    options = ("iou", "xyxy", "max", "none", "native")
    with pytest.raises(ValueError, match="one shape"):
        torch.ops.smoothciou.box_loss(BOXES, BOXES[:1], *[None] * 5, *options)
    with pytest.raises(ValueError, match="upstream must have shape"):
        torch.ops.smoothciou.run(BOXES, BOXES, *[None] * 5, *options, torch.ones(2), [False, True, False])
