"""make_criterion on real models, and the start-up comparison with stock."""

import copy
import inspect
import json
import pickle

import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Labels

from ..detection.helpers import assert_close_to_largest
from ..routes import GPU, only_routes
from .helpers import TINY

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks
from ultralytics.nn.tasks import DetectionModel, PoseModel, SegmentationModel, yaml_model_load
from ultralytics.utils import loss, metrics, ops, tal

from smoothciou_kernels._adapters import scanner
from smoothciou_kernels.yolo import make_criterion, patch
from smoothciou_kernels.yolo.criterion.source import code_of
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.releases import ULTRALYTICS

from ..detection.stock import from_8_4

HAS_YOLO26 = hasattr(loss, "E2ELoss")


def tiny(head, *arguments, **options):
    config = yaml_model_load(TINY) | options
    config["head"][0][2:] = head, ["nc", *arguments]
    return config


def network(name=TINY, model_class=DetectionModel):
    model = model_class(name, nc=3, verbose=False)
    model.args = get_cfg()
    return model


def batch_of(objects=3, device="cpu"):
    labels = scenes.random_labels(2, objects, 3)
    labels = labels._replace(box=labels.box.clamp(min=0.3))
    return scenes.as_batch(labels, device) | {"img": torch.rand(2, 3, 128, 128, device=device)}


def with_all_labels(batch):
    head, labels = scenes.untrained_head(2, 3, (128, 128)), Labels(batch["batch_idx"], batch["cls"], batch["bboxes"])
    batch = batch | scenes.with_masks(head, labels)[1] | scenes.with_keypoints(head, labels)[1]
    return batch | {"sem_masks": batch["masks"].clamp(max=2)}


def losses_and_gradient(model, batch):
    losses, items = model(batch)
    grads = torch.autograd.grad(losses.sum(), [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return losses, items, grads


YOLO26 = {"end2end": True, "reg_max": 1}
MODELS = {
    "v8": lambda: network("yolov8n.yaml"),
    "11": lambda: network("yolo11n.yaml"),
    "v10": lambda: network("yolov10n.yaml"),
    "26": lambda: network("yolo26n.yaml"),
    "segment": lambda: network(tiny("Segment", 4, 16), SegmentationModel),
    "pose": lambda: network(tiny("Pose", "kpt_shape", kpt_shape=[17, 3]), PoseModel),
    "26 segment": lambda: network(tiny("Segment26", 4, 16, **YOLO26), SegmentationModel),
    "26 pose": lambda: network(tiny("Pose26", "kpt_shape", kpt_shape=[17, 3], **YOLO26), PoseModel),
}


@pytest.mark.parametrize("name", [name for name in MODELS if HAS_YOLO26 or "26" not in name])
def test_ciou_twins_agree_in_loss_and_gradients(name):
    model, batch = MODELS[name](), with_all_labels(batch_of())
    expected, expected_items, expected_grads = losses_and_gradient(model, batch)
    for scope in ("criterion", "box"):
        model.criterion = make_criterion(model, kind="ciou", scope=scope)
        assert model.criterion.fused == (scope == "criterion")
        losses, items, grads = losses_and_gradient(model, batch)
        assert_close_to_largest(losses, expected)
        torch.testing.assert_close(items, expected_items, rtol=1e-5, atol=1e-5)
        assert_close_to_largest(*(torch.cat([grad.flatten() for grad in found]) for found in (grads, expected_grads)))


@pytest.mark.parametrize(
    "name", [name for name in MODELS if name.endswith(("segment", "pose")) and (HAS_YOLO26 or "26" not in name)]
)
def test_segment_and_pose_train_and_validate_under_autocast(name):
    model, batch = MODELS[name](), with_all_labels(batch_of())
    model.criterion = make_criterion(
        model, kind="wiou_v3", class_loss="varifocal", contrast_below=0.15, otherwise="nwd"
    )
    with torch.autocast("cpu"):
        losses, _, grads = losses_and_gradient(model, batch)
        with torch.inference_mode():
            validated = model.eval()(batch)[0]
    assert model.criterion.fused and (losses[:2] > 0).all() and validated.isfinite().all()
    assert all(grad.isfinite().all() for grad in grads if grad is not None)


@pytest.mark.parametrize(
    "options",
    [
        {"lambda_dist": 5},
        {"kind": "NWD", "constant": 30},
        {"kind": "mpdiou"},
        {"kind": "wiou_v3"},
        {"kind": "giou", "contrast_below": 0.15, "otherwise": "wiou_v3"},
        {"kind": lambda pair, image_diagonal, gain=2.0: gain * (pair.dx**2 + pair.dy2**2) / image_diagonal},
    ],
)
def test_both_scopes_give_the_same_loss(options):
    model, batch = network(), batch_of()
    batch["img"] = batch["img"][..., :96] * torch.tensor([0.3, 3.0]).view(2, 1, 1, 1)
    outputs = model(batch["img"])
    criteria = [make_criterion(model, scope=scope, **options) for scope in ("criterion", "box")]
    fused, swapped = (criterion(outputs, batch)[0] for criterion in criteria)
    assert_close_to_largest(fused[0], swapped[0])
    assert_close_to_largest(fused, swapped)
    assert criteria[0].running_mean == pytest.approx(criteria[1].running_mean)
    assert fused[0].item() != pytest.approx(model.init_criterion()(outputs, batch)[0][0].item(), rel=1e-3)


@pytest.mark.parametrize("scope", ["criterion", "box"])
def test_each_branch_has_a_running_mean_that_only_training_moves(scope):
    model, batch = network(tiny("v10Detect")), batch_of()
    model.criterion = criterion = make_criterion(model, kind="wiou_v3", scope=scope)
    assert criterion.state_dict()["running_means"] == [1, 1]
    model(batch)[0].sum().add(model(batch)[0].sum()).backward()  # the second step must not spoil the first's graph
    state = criterion.state_dict()
    first, second = state["running_means"]
    assert 0.98 < first < 1 and 0.98 < second < 1 and first != second

    model(batch_of(objects=0))
    with torch.no_grad():
        model(batch)
    model.eval()(batch)
    assert criterion.state_dict() == state == json.loads(json.dumps(state))

    resumed, outputs = make_criterion(model, kind="wiou_v3", scope=scope), model.train()(batch["img"])
    resumed.load_state_dict(state)
    assert torch.equal(resumed(outputs, batch)[0], criterion(outputs, batch)[0])


def test_any_setting_follows_a_schedule():
    model, batch = network(), batch_of()
    outputs, criterion = model(batch["img"]), make_criterion(model, kind="inner_ciou", ratio=(0.5, 1.5))
    criterion.set_epoch(1, 5)
    assert criterion.ratio == 0.75
    expected = make_criterion(model, kind="inner_ciou", ratio=0.75)(outputs, batch)[0]
    assert torch.equal(criterion(outputs, batch)[0], expected)
    with pytest.raises(ValueError, match=r"schedule of ratio needs criterion\.set_epoch"):
        make_criterion(model, kind="inner_ciou", ratio=(0.5, 1.5))(outputs, batch)


def test_the_contrast_rule_takes_images_or_their_contrast():
    model, batch = network(), batch_of()
    outputs, criterion = model(batch["img"]), make_criterion(model, contrast_below=0.15)
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        criterion(outputs, batch | {"img": (255 * batch["img"]).byte()})
    expected = criterion(outputs, batch | {"img": batch["img"] * torch.tensor([0.1, 1]).view(2, 1, 1, 1)})[0]
    for given in ([0.1, 0.2], torch.tensor([0.1, 0.2])):
        assert torch.equal(criterion(outputs, batch | {"contrast": given})[0], expected)
    assert not torch.equal(criterion(outputs, batch)[0], expected)
    del batch["img"]
    with pytest.raises(ValueError, match="needs the images"):
        criterion(outputs, batch)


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
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.criterion.fused and torch.equal(twin(batch)[0], model(batch)[0])


def as_if_released(monkeypatch):
    """So that only the comparison can tell."""
    for name in ("_is_original", "_is_known"):
        monkeypatch.setattr(scanner, name, lambda *_: True)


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
def test_a_changed_assigner_fails_the_comparison(method, change, monkeypatch, log):
    as_if_released(monkeypatch)
    monkeypatch.setattr(tal.TaskAlignedAssigner, method, change(getattr(tal.TaskAlignedAssigner, method)))
    model, batch = network(), batch_of()
    criterion, outputs = make_criterion(model, kind="ciou"), model(batch["img"])
    assert not criterion.fused and "does not match the installed" in log.text and "box term on backend" in log.text
    assert_close_to_largest(criterion(outputs, batch)[0], model.init_criterion()(outputs, batch)[0])


@pytest.mark.parametrize(
    ("release", "in_its_file", "cause"),
    [
        ("8.4.190", False, r"^ultralytics.utils.loss.bbox_iou is replaced by tests\..*kind=my_function"),
        ("8.4.190", True, "not the ciou and DFL.*8.4.190.*modified.*bbox_iou"),
        ("9.0.0", True, "not the ciou and DFL.*Either Ultralytics 9.0.0 differs"),
    ],
)
def test_another_box_loss_is_refused_with_the_likely_cause(release, in_its_file, cause, monkeypatch):
    iou = loss.bbox_iou
    monkeypatch.setattr(loss, "bbox_iou", lambda *boxes, **_: iou(*boxes, xywh=False, GIoU=True))
    monkeypatch.setattr("ultralytics.__version__", release)
    if in_its_file:
        as_if_released(monkeypatch)
    with pytest.raises(UnsupportedError, match=cause):
        make_criterion(network())


@pytest.mark.parametrize("name", ["DetectionModel", "SegmentationModel", "PoseModel", "OBBModel"])
def test_all_the_code_that_a_replaced_loss_calls_is_watched(name):
    size, ending = "yolo26n" if HAS_YOLO26 else "yolo11n", {"S": "-seg", "P": "-pose", "O": "-obb"}.get(name[0], "")
    stock = network(f"{size}{ending}.yaml", getattr(tasks, name)).init_criterion()
    listed = [place for code in code_of(getattr(stock, "one2one", stock)) for place in code]
    called = [place for place in scanner.reached(ULTRALYTICS, listed) if place[0] in (loss, tal, metrics, ops)]
    assert {place for place in called if inspect.isfunction(getattr(*place))} <= set(listed)


def test_new_code_in_a_function_is_used_or_refused(monkeypatch, log):
    """That is what a notebook's autoreload does."""
    model, batch = network(), batch_of()
    criterion, outputs = make_criterion(model, kind="ciou"), model(batch["img"])
    before = criterion(outputs, batch)[0]
    monkeypatch.setattr(tal.dist2bbox, "__code__", (lambda distance, points, xywh, dim: distance + 1).__code__)
    assert_close_to_largest(found := criterion(outputs, batch)[0], model.init_criterion()(outputs, batch)[0])
    assert not torch.allclose(found, before) and "dist2bbox is replaced" in log.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo11n", {"match_with": "nwd"}, "use assign_with"),
        ("yolo11n-pose", {"assign_with": "nwd", "scope": "box"}, "needs our assigner"),
        pytest.param("yolo26n-seg", {"assign_with": "nwd"}, "masks or keypoints", marks=from_8_4),
        pytest.param("yolo26n-pose", {"assign_with": "nwd"}, "masks or keypoints", marks=from_8_4),
    ],
)
def test_patch_itself_refuses_what_the_model_cannot_train_with(name, options, message):
    with pytest.raises(UnsupportedError, match=message):
        patch(YOLO(f"{name}.yaml"), **options)


def test_a_model_without_gains_is_told_what_to_set():
    with pytest.raises(ValueError, match="get_cfg"):
        make_criterion(DetectionModel(TINY, verbose=False))
