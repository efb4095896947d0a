"""make_criterion on real models, and the probe that guards it."""

import copy

import pytest
import torch

from bench import scenes

from ..detection.helpers import assert_close_to_largest
from ..routes import GPU, only_routes
from .helpers import TINY

pytest.importorskip("ultralytics")
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import loss, tal

from smoothciou_kernels.yolo import make_criterion
from smoothciou_kernels.yolo.criterion import UnsupportedError

HAS_YOLO26 = hasattr(loss, "E2ELoss")
yolo26 = pytest.param("yolo26n.yaml", marks=pytest.mark.skipif(not HAS_YOLO26, reason="YOLO26 came with 8.4"))


def network(name=TINY):
    model = DetectionModel(name, nc=3, verbose=False)
    model.args = get_cfg()
    return model


def batch_of(objects=3, device="cpu"):
    labels = scenes.random_labels(2, objects, 3)
    labels = labels._replace(box=labels.box.clamp(min=0.3))
    return scenes.as_batch(labels, device) | {"img": torch.rand(2, 3, 128, 128, device=device)}


def losses_and_gradient(model, batch):
    losses, items = model(batch)
    grads = torch.autograd.grad(losses.sum(), [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return losses, items, grads


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolo11n.yaml", "yolov10n.yaml", yolo26])
def test_ciou_twins_agree_in_loss_and_gradients(name):
    model, batch = network(name), batch_of()
    expected, expected_items, expected_grads = losses_and_gradient(model, batch)
    for scope in ("criterion", "box"):
        model.criterion = make_criterion(model, kind="ciou", scope=scope)
        assert model.criterion.fused == (scope == "criterion")
        losses, items, grads = losses_and_gradient(model, batch)
        assert_close_to_largest(losses, expected)
        torch.testing.assert_close(items, expected_items, rtol=1e-5, atol=1e-5)
        assert_close_to_largest(*(torch.cat([grad.flatten() for grad in found]) for found in (grads, expected_grads)))


def test_both_scopes_give_the_same_smooth_ciou():
    model, batch = network(), batch_of()
    outputs = model(batch["img"])
    fused, swapped = (
        make_criterion(model, lambda_dist=5, scope=scope)(outputs, batch)[0] for scope in ("criterion", "box")
    )
    assert_close_to_largest(fused, swapped)
    assert fused[0] > 1.01 * model.init_criterion()(outputs, batch)[0][0]


@pytest.mark.parametrize("scope", ["criterion", "box"])
def test_without_objects_the_box_head_stays_in_the_graph(scope):
    model = network()
    model.criterion = make_criterion(model, scope=scope)
    losses, _, grads = losses_and_gradient(model, batch_of(objects=0))
    assert losses[0] == losses[2] == 0 < losses[1]
    assert all(grad is not None and grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("scope", ["criterion", "box"])
@only_routes("native", *GPU)
def test_training_steps_under_autocast(route, scope):
    model, batch = network().to(route.device), batch_of(device=route.device)
    model.criterion = make_criterion(model, backend=route.backend, scope=scope)
    assert model.criterion.fused == (scope == "criterion")
    optimiser, scaler, history = (
        torch.optim.AdamW(model.parameters(), 1e-2),
        torch.amp.GradScaler(route.device, 256),
        [],
    )
    for _ in range(10):
        with torch.autocast(route.device):
            losses = model(batch)[0]
        optimiser.zero_grad()
        scaler.scale(losses.sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        history.append(losses.detach())
    assert torch.stack(history).isfinite().all() and history[-1][0] < 0.9 * history[0][0]


def test_making_a_criterion_leaves_the_random_numbers_alone_and_it_can_be_copied():
    model, batch = network(), batch_of()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model.criterion = make_criterion(model)
    assert model.criterion.fused and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(copy.deepcopy(model)(batch)[0], model(batch)[0])


def moved_anchors(original):
    return lambda self, scores, boxes, points, classes, objects, valid: original(
        self, scores, boxes, points + 1, classes, objects, valid
    )


def one_more_anchor(original):
    return lambda self, metrics, topk_mask=None: original(self, metrics, topk_mask=topk_mask).maximum(
        (metrics >= metrics.topk(self.topk + 1).values[..., -1:].clamp(min=1e-30)).to(torch.int8)
    )


def ranked_by_diou(_):
    return lambda self, objects, boxes: tal.bbox_iou(objects, boxes, xywh=False, DIoU=True).squeeze(-1).clamp(0)


def small_boxes_dropped(original):
    def forward(self, scores, boxes, points, classes, objects, valid):
        sides = objects[..., 2:] - objects[..., :2]
        return original(self, scores, boxes, points, classes, objects, valid * (sides.amin(2, keepdim=True) > 8))

    return forward


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("forward", moved_anchors),
        ("select_topk_candidates", one_more_anchor),
        ("iou_calculation", ranked_by_diou),
        ("forward", small_boxes_dropped),
    ],
)
def test_a_changed_assigner_trips_the_probe(method, change, monkeypatch, log):
    monkeypatch.setattr(tal.TaskAlignedAssigner, method, change(getattr(tal.TaskAlignedAssigner, method)))
    model, batch = network(), batch_of()
    criterion, outputs = make_criterion(model, kind="ciou"), model(batch["img"])
    assert not criterion.fused and "does not match Ultralytics" in log.text and "box term on backend" in log.text
    assert_close_to_largest(criterion(outputs, batch)[0], model.init_criterion()(outputs, batch)[0])


def test_a_release_with_another_box_loss_is_refused(monkeypatch):
    forward = loss.BboxLoss.forward
    monkeypatch.setattr(loss.BboxLoss, "forward", lambda *arguments: [2 * term for term in forward(*arguments)])
    with pytest.raises(UnsupportedError, match=r"does not fit Ultralytics 8\..*not the CIoU and DFL"):
        make_criterion(network())


def test_a_model_without_gains_is_told_what_to_set():
    with pytest.raises(ValueError, match="get_cfg"):
        make_criterion(DetectionModel(TINY, verbose=False))
