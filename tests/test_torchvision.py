import inspect
from functools import partial

import pytest
import torch

import smoothciou_kernels.torchvision as ours

from .helpers import assert_matches, differentiate, pairs, run_python, shortest_side
from .routes import BACKENDS, only_routes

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


def train_fcos():
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.fcos import FCOS

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    model = FCOS(backbone, 3, min_size=64, max_size=64, anchor_generator=AnchorGenerator(((8,),), ((1.0,),))).double()
    # Distances start above 0: a collapsed box is where the two losses differ by design.
    torch.nn.init.constant_(model.head.regression_head.bbox_reg.bias, 2.0)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9), []
    for _ in range(20):
        corner, size = 30 * torch.rand(2, 2, 3, 2, dtype=torch.float64)
        targets = [{"boxes": boxes, "labels": torch.arange(3)} for boxes in torch.cat((corner, corner + size + 9), 2)]
        terms = model(list(torch.rand(2, 3, 64, 64, dtype=torch.float64)), targets)
        optimiser.zero_grad()
        sum(terms.values()).backward()
        optimiser.step()
        losses.append(torch.stack([term.detach().double() for term in terms.values()]))
    return torch.stack(losses), torch.nn.utils.parameters_to_vector(model.parameters())


def test_fcos_twins_stay_together(monkeypatch):
    expected, calls = train_fcos(), []

    def counted(*arguments, **options):
        calls.append(None)
        return ours.generalized_box_iou_loss(*arguments, **options)

    monkeypatch.setattr("torchvision.models.detection.fcos.generalized_box_iou_loss", counted)
    torch.testing.assert_close(train_fcos(), expected, rtol=0, atol=1e-7)
    assert len(calls) == 20
