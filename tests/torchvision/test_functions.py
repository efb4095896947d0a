import inspect
from functools import partial

import pytest
import torch

import smoothciou_kernels.torchvision as ours

from ..helpers import assert_matches, differentiate, pairs, run_python, shortest_side
from ..routes import BACKENDS, only_routes

torchvision = pytest.importorskip("torchvision")
KINDS = {"complete_box_iou_loss": "ciou", "distance_box_iou_loss": "diou", "generalized_box_iou_loss": "giou"}


@pytest.mark.parametrize("name", KINDS)
def test_signatures_and_results_are_torchvisions(name):
    assert inspect.signature(getattr(ours, name)) == inspect.signature(getattr(torchvision.ops, name))
    pred, target = (boxes.double() for boxes in pairs(200))
    for reduction in ("none", "mean", "sum"):
        found, expected = (
            differentiate(partial(getattr(m, name), reduction=reduction), pred, target) for m in (ours, torchvision.ops)
        )
        assert_matches(found, expected, shortest_side(pred, target))


@pytest.mark.parametrize("name", KINDS)
@only_routes(*BACKENDS)
def test_float32_agrees_with_torchvision_in_float64(route, name):
    pred, target = pairs(1000)
    found = differentiate(
        partial(route.loss, kind=KINDS[name], reduction="none"), route.tensor(pred), route.tensor(target)
    )
    assert_matches(
        found,
        differentiate(getattr(torchvision.ops, name), pred.double(), target.double()),
        shortest_side(pred, target),
    )


def test_torchvision_is_not_imported():
    code = "import sys, smoothciou_kernels.torchvision; print(*sys.modules)"
    assert not {"torchvision", "triton", "ultralytics"} & set(run_python("-c", code).split())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("eps", [1e-4, 0.0, 0.3])
def test_another_eps_gives_torchvisions_result_for_it(name, eps):
    pred, target = (boxes.double() / 640 for boxes in pairs(200))
    for reduction, rows in (("none", 200), ("mean", 200), ("sum", 200), ("mean", 0)):
        found, expected = (
            differentiate(partial(getattr(m, name), reduction=reduction, eps=eps), pred[:rows], target[:rows])
            for m in (ours, torchvision.ops)
        )
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert getattr(ours, name)(pred.half(), target.half(), eps=eps).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", KINDS)
def test_they_script(name):
    function = getattr(ours, name)
    scripted, (pred, target) = torch.jit.script(function), pairs(50)
    for options in ({}, {"reduction": "mean"}, {"reduction": "sum", "eps": 1e-3}):
        for boxes in ((pred, target), (pred.half(), target[0])):
            torch.testing.assert_close(*(differentiate(partial(f, **options), *boxes) for f in (scripted, function)))
    assert scripted(pred[:0], target[:0], "mean") == 0
    for each, error in ((function, ValueError), (scripted, torch.jit.Error)):
        with pytest.raises(error, match="Invalid"):
            each(pred, target, "xyz")


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:FCOS always")
def test_fcos_scripts_with_ours(monkeypatch):
    from .helpers import batch, tiny, uncollapsed

    model = uncollapsed(tiny("fcos"))
    expected = model(*batch())
    monkeypatch.setattr("torchvision.models.detection.fcos.generalized_box_iou_loss", ours.generalized_box_iou_loss)
    # TorchScript keeps what it compiled for a class, so this model's are new.
    for module in (model, model.head):
        module.__class__ = type(f"Our{type(module).__name__}", (type(module),), {})
    scripted = torch.jit.script(model)
    assert "smoothciou::box_loss" in str(scripted.inlined_graph)
    torch.testing.assert_close(scripted(*batch())[0], expected)
