import math
from functools import partial

import numpy as np
import pytest
import torch

from smoothciou_kernels import SmoothCIoULoss, box_loss, box_loss_and_grad, kinds
from smoothciou_kernels.core.backends import native

from ..helpers import differentiate, pairs
from ..routes import GPU, only_routes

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
        ({"kind": "xiou"}, ValueError, "kind must be one of 'smooth_ciou'"),
        ({"kind": ["iou"]}, ValueError, "kind must be one of"),
        ({"box_format": "ltrb"}, ValueError, "box_format must be one of 'xyxy'"),
        ({"reduction": None}, ValueError, "reduction must be one of 'none'"),
        ({"diagonal": "min"}, ValueError, "diagonal must be one of 'max'"),
        ({"backend": "cuda"}, ValueError, "backend must be one of 'auto'"),
        ({"lambda_dist": -1.0}, ValueError, "lambda_dist must be finite and at least 0"),
        ({"lambda_dist": (5, 2)}, TypeError, "lambda_dist must be a number or a 0-d tensor"),
        ({"lambda_dist": torch.ones(3)}, ValueError, "lambda_dist must be a number or a 0-d tensor"),
        ({"lambda_dist": True}, TypeError, "lambda_dist must be a number"),
        ({"lambda_dist": torch.tensor(-1.0)}, ValueError, "lambda_dist must be finite and at least 0, not -1"),
        ({"eps_shape": torch.nn.Parameter(torch.tensor(-10.0))}, ValueError, "eps_shape must be finite and at least"),
        ({"avg_factor": torch.tensor(-1.0)}, ValueError, "avg_factor must be finite and at least 0"),
        ({"avg_factor": torch.ones(1)}, ValueError, "avg_factor must be a number or a 0-d tensor"),
        ({"kind": "ciou", "lambda_dist": 5.0}, ValueError, "kind ciou has no setting lambda_dist: it has none"),
        ({"lamda_dist": 5.0}, ValueError, "no setting lamda_dist: its settings are lambda_dist, eps_shape, diagonal"),
        ({"kind": "wiou_v3"}, ValueError, "kind wiou_v3 needs the setting running_mean"),
        ({"kind": "nwd", "constant": 0.0}, ValueError, "constant must be finite and above 0"),
        ({"kind": "focaler_ciou", "low": 0.96}, ValueError, "high must be above low and at most 1"),
        ({"kind": "nowhere:my_iou"}, ValueError, "kind nowhere:my_iou cannot be imported"),
        ({"kind": lambda pair, weight=1.0: pair.iou}, ValueError, "has a setting weight, which is an argument"),
        ({"kind": lambda pair: pair.iou.mean()}, ValueError, "must return one loss for each pair"),
        ({"eps_shape": math.nan}, ValueError, "eps_shape must be finite"),
        ({"avg_factor": math.inf}, ValueError, "avg_factor must be finite"),
        ({"avg_factor": torch.ones((), device="meta")}, ValueError, "avg_factor is on meta"),
        ({"avg_factor": 2, "reduction": "sum"}, ValueError, "avg_factor needs reduction='mean'"),
    ],
)
@pytest.mark.parametrize("function", [box_loss, box_loss_and_grad])
def test_a_bad_argument_is_named_before_any_launch(function, arguments, error, message, monkeypatch):
    """A good call of the same types comes first, so that the bad one also meets a plan."""
    good = {"weight": torch.ones(3), "mask": torch.ones(3).bool(), "kind": "smooth_ciou", "lambda_dist": 1.0}
    good |= {"eps_shape": 1.0, "avg_factor": 1.0, "low": 0.1, "constant": 1.0}
    twin = {name: good[name] for name in arguments if name in good}
    twin |= {name: torch.ones(()) for name in twin if torch.is_tensor(arguments[name]) and type(good[name]) is float}
    twin |= {"kind": arguments["kind"]} if {"low", "constant"} & set(twin) else {}
    function(BOXES.clone().requires_grad_(), BOXES, box_format="xyxy", **twin)
    monkeypatch.setattr(native.NativeLaunch, "run", lambda *_: pytest.fail("launched"))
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


def test_a_kind_may_be_named_in_any_case_or_by_its_function():
    pred, target = pairs(5)
    assert len({box_loss(pred, target, box_format="xyxy", kind=x).item() for x in ("ciou", "CIoU", kinds.ciou)}) == 1


@only_routes("native", *GPU)
def test_memory_that_changed_under_the_loss_is_refused(route):
    pred, target = (route.tensor(boxes) for boxes in pairs(5))
    loss = route.loss(pred.requires_grad_(), target, reduction="none")
    target.data = target.data[:2].clone()
    with pytest.raises(ValueError, match=r"changed after forward.* 5 rows"):
        loss.sum().backward()


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("name", ["target", "weight", "mask"])
@only_routes("native", *GPU)
def test_a_freed_storage_is_refused(route, name, offset):
    """Before its plan exists, and after."""
    pred, target = (route.tensor(boxes) for boxes in pairs(9))
    good = {"target": target, "weight": target[:, 0].clone(), "mask": target[:, 0] > 0}
    freed = good[name].clone()[offset : offset + 5]
    freed.untyped_storage().resize_(0)
    good = {key: value[:5] for key, value in good.items()}
    for _ in range(3):
        with pytest.raises(ValueError, match="no memory"):
            route.loss(pred[:5], **good | {name: freed})
        route.loss(pred[:5], **good)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("smooth_ciou", "lambda_dist", -10),
        ("smooth_ciou", "eps_shape", math.inf),
        ("smooth_ciou", "avg_factor", -1),
        ("smooth_ciou", "avg_factor", math.inf),
        ("focaler_ciou", "low", 0.96),
    ],
)
@only_routes(*GPU)
def test_a_bad_setting_that_cannot_be_read_gives_nan(route, kind, name, value):
    pred, target = (route.tensor(boxes) for boxes in pairs(5))
    for number, is_bad in ((0.5, False), (value, True)):
        found = differentiate(partial(route.loss, kind=kind, **{name: route.tensor(number)}), pred, target)
        assert all((part.isnan() == is_bad).all() for part in found)


def test_a_learned_setting_stops_training_once_it_leaves_its_range():
    module, (pred, target) = SmoothCIoULoss(torch.nn.Parameter(torch.tensor(3.0))), pairs(20, "cxcywh")
    optimiser = torch.optim.Adam(module.parameters(), 1.0)
    with pytest.raises(ValueError, match="lambda_dist must be finite and at least 0"):
        for _ in range(10):
            module(pred, target).backward()
            optimiser.step()
    assert torch.func.vmap(lambda x: box_loss(pred, target, box_format="cxcywh", lambda_dist=x))(-torch.ones(1)).isnan()


def test_the_registered_ops_check_shapes_too():
    options = ("iou", "xyxy", "none", "native")
    with pytest.raises(ValueError, match="one shape"):
        torch.ops.smoothciou.box_loss(BOXES, BOXES[:1], *[None] * 4, *options)
    with pytest.raises(ValueError, match="upstream must have shape"):
        torch.ops.smoothciou.run(BOXES, BOXES, *[None] * 4, *options, torch.ones(2), [False, True, False])
    with pytest.raises(ValueError, match="nwd takes the settings"):
        torch.ops.smoothciou.box_loss(BOXES, BOXES, *[None] * 4, "nwd", *options[1:])
