"""The assigner ranks by any kind that has a score."""

import pytest
import torch

from bench import scenes
from bench.counting import count
from smoothciou_kernels import box_loss, kinds
from smoothciou_kernels.detection import Assigner, Head, Labels, assign
from smoothciou_kernels.detection.dense.geometry import label_corners

from ..routes import only_routes

SIZE = (64, 96)
LABELS = scenes.random_labels(2, 4, 3)


@kinds.ranks
def my_score(pair, gain=0.5):
    return kinds.diou(pair) + gain * (1 - pair.iou) ** 2


@pytest.mark.parametrize(
    ("kind", "settings"), [("nwd", {"constant": 30.0}), ("0.5*mpdiou+0.5*inner_iou", {}), (my_score, {"gain": 0.1})]
)
@only_routes("native", "triton-gpu")
def test_the_kind_gives_the_overlap(route, kind, settings):
    head = scenes.untrained_head(2, 3, SIZE)
    filled = dict.fromkeys(kinds.resolve(kind).filled, (64**2 + 96**2) ** 0.5)

    def by_hand(rows, images, anchors, boxes):
        pairs = boxes[images, anchors], label_corners(head, LABELS)[rows]
        return 1 - box_loss(*pairs, box_format="xyxy", kind=kind, reduction="none", **settings, **filled)

    expected = assign(head, LABELS, Assigner(overlap=by_hand))
    on_device = scenes.untrained_head(2, 3, SIZE, device=route.device)
    found = assign(on_device, LABELS, Assigner(kind=kind, settings=settings))
    assert torch.equal(found.label.cpu(), expected.label) and not torch.equal(
        expected.label, assign(head, LABELS).label
    )
    torch.testing.assert_close(found.weight.cpu(), expected.weight, rtol=1e-4, atol=1e-6)


@only_routes("triton-gpu")
def test_another_kind_costs_no_launch_and_no_sync(route):
    head, labels = scenes.untrained_head(2, 3, SIZE, device=route.device), Labels(*map(route.tensor, LABELS))
    assert count(lambda: assign(head, labels, Assigner(kind="nwd")))[:2] == (4, 0)


@pytest.mark.parametrize(
    ("assigner", "message"),
    [
        (Assigner(kind="wiou"), "no score"),
        (Assigner(settings={"constant": 3}), "ciou has no setting constant"),
        (Assigner(kind="nwd", overlap=print), "overlap function"),
    ],
)
def test_a_ranking_that_would_not_be_used_is_refused(assigner, message):
    with pytest.raises(ValueError, match=message):
        assign(scenes.untrained_head(2, 3, SIZE), LABELS, assigner)


@only_routes("triton-gpu")
@pytest.mark.parametrize("copies", [1, 64], ids=["few", "a crowd"])
def test_slender_oriented_boxes_are_ranked_as_in_float64(route, copies):
    """The kernel orders them in float32. The sides are 50 to 1, and the predictions fit."""
    head, labels = scenes.untrained_head(2, 3, (256, 256), bins=1), scenes.turned(scenes.random_labels(2, 6, 3))
    labels.box[:, 2:4] = torch.tensor([0.6, 0.012])
    labels.box[:, 4] = 0.7 + 0.002 * torch.randn(12)
    reach = torch.tensor([9.6, 0.19, 9.6, 0.19])[:, None] * (1 + 0.1 * head.box_logits.detach())
    head = head._replace(box_logits=reach, angles=0.7 + 0.002 * torch.randn(2, 1, reach.shape[2]))
    padded = Labels(*(torch.cat((part, *[part * 0 - 1] * (copies - 1))) for part in labels))
    on_gpu = Head(head.box_logits.cuda(), head.class_logits.cuda(), *head[2:4], head.angles.cuda())
    found, expected = assign(on_gpu, padded), assign(head, labels, backend="reference")
    assert torch.equal(found.label.cpu(), expected.label) and (expected.label >= 0).sum() > 60
    torch.testing.assert_close(found.weight.cpu(), expected.weight, rtol=0, atol=1e-4 * expected.weight.max().item())
