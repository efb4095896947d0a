"""Models with oriented boxes."""

import copy
import pickle

import pytest
import torch

from bench import scenes
from bench.counting import count
from bench.measure import memory
from smoothciou_kernels import box_loss
from smoothciou_kernels.detection import Assigner, Labels, Terms, assign, detection_loss

from ..detection.helpers import SCENES, assert_close_to_largest, triton_form
from ..routes import only_routes
from .helpers import QUICK, as_words, interrupt, logged, make_data, tilted

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.nn.tasks import OBBModel
from ultralytics.utils import loss, tal

from bench.criterion import criterion_step
from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import make_criterion, patch
from smoothciou_kernels.yolo.errors import UnsupportedError

from ..detection.stock import AS_DICT, from_8_4, ours_for, stand_in_model
from .test_criterion import YOLO26, batch_of, losses_and_gradient, network, tiny


def obb_network(name="tiny"):
    configs = {
        "tiny": lambda: tiny("OBB", 1),
        "26": lambda: tiny("OBB26", 1, **YOLO26),
        "v8": lambda: "yolov8n-obb.yaml",
        "11": lambda: "yolo11n-obb.yaml",
    }
    return network(configs[name](), OBBModel)


def obb_batch():
    batch = batch_of()
    return batch | {"bboxes": scenes.turned(Labels(None, None, batch["bboxes"])).box}


def obb_file(folder):
    (config := folder / "tiny-obb.yaml").write_text(repr(tiny("OBB", 1)).replace("None", "null"))
    return config


def oriented_head(device="cpu", **options):
    head = scenes.untrained_head(**{"images": 2, "classes": 3, "image_size": (96, 96)} | options, device=device)
    return head._replace(angles=scenes.random_angles(head))


def results(criterion, head, labels):
    outputs = scenes.as_outputs(head, AS_DICT, angle=head.angles)
    losses = criterion(outputs, scenes.as_batch(labels, head.angles.device))[0]
    upstream = torch.tensor([0.7, 2.0, -1.3, 3.0])[: len(losses)].to(losses)
    return *losses, *torch.autograd.grad(losses, (*head[:2], head.angles), upstream, materialize_grads=True)


def assert_same(found, expected, tolerance=1e-4):
    """Ultralytics' ProbIoU has epsilons, and loses digits on good boxes."""
    for ours, theirs in zip(found, expected, strict=True):
        assert_close_to_largest(ours, theirs, tolerance)


@pytest.mark.parametrize("branch", ["one-to-many", pytest.param("YOLO26 one-to-one", marks=from_8_4)])
@only_routes("native", "triton-gpu")
def test_probiou_gives_ultralytics_losses_and_gradients(route, branch):
    """With one bin, some predicted sides are negative."""
    bins, options = (16, {}) if branch == "one-to-many" else (1, {"tal_topk": 7, "tal_topk2": 1})
    names = ["usual", "no objects", "under a pixel", "edges on anchors"]
    names += [] if route.is_emulated else ["an empty image", "border and beyond", "not square", "a large box"]
    for name in names:
        labels, geometry = scenes.turned(SCENES[name]["labels"]), SCENES[name]["head"] | {"bins": bins}
        if name == "edges on anchors":
            labels.box[:, 4] = torch.tensor([0, 0, torch.pi / 2])
        heads = oriented_head(route.device, **geometry), oriented_head(**geometry)
        for head in heads:
            head.box_logits.data -= 1.2 * (bins == 1)
        ours, stock = (loss.v8OBBLoss(stand_in_model(head), **options) for head in heads)
        ours = ours_for(ours, "probiou", route.backend)
        assert_same(results(ours, heads[0], labels), results(stock, heads[1], labels))
        assert ours.fused


@pytest.mark.parametrize("name", ["v8", "11", pytest.param("26", marks=from_8_4)])
def test_a_real_model_agrees_with_stock_in_both_scopes(name):
    model, batch = obb_network(name), obb_batch()
    expected, expected_items, expected_grads = losses_and_gradient(model, batch)
    for scope in ("criterion", "box"):
        model.criterion = make_criterion(model, kind="probiou", scope=scope)
        assert model.criterion.fused == (scope == "criterion")
        losses, items, grads = losses_and_gradient(model, batch)
        torch.testing.assert_close(items, expected_items, rtol=1e-4, atol=1e-5)
        flat = [torch.cat([grad.flatten() for grad in found]) for found in (grads, expected_grads)]
        assert_same((losses, flat[0]), (expected, flat[1]))


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": tilted}, {"kind": "wise_inner_mpdiou", "contrast_below": 0.15, "otherwise": "probiou"}],
    ids=["default", "own", "composed"],
)
def test_other_kinds_agree_between_the_scopes_and_run_under_autocast(options):
    model, batch = obb_network(), obb_batch()
    batch["img"][0] *= 0.1
    found = []
    for scope in ("box", "criterion"):
        model.criterion = make_criterion(model, scope=scope, **options)
        found.append(losses_and_gradient(model, batch)[0])
    assert_same(*found)
    with torch.autocast("cpu"):
        grads = losses_and_gradient(model, batch)[2]
        with torch.inference_mode():
            assert model.eval()(batch)[0].isfinite().all()
    assert all(grad.isfinite().all() for grad in grads if grad is not None)


def test_assign_with_ranks_as_stock_would_with_that_overlap():
    class ByIoU(tal.RotatedTaskAlignedAssigner):
        def iou_calculation(self, target, pred):
            return 1 - box_loss(pred, target, box_format="cxcywh_rad", kind="iou", reduction="none")

    head, labels = oriented_head(), scenes.turned(scenes.random_labels(2, 3, 3))
    labels.box[:, 2:4].clamp_(min=0.3)
    ours, stock = (loss.v8OBBLoss(stand_in_model(head)) for _ in range(2))
    usual = results(stock, head, labels)
    stock.assigner.__class__ = ByIoU
    found = results(ours_for(ours, "probiou", assign_with="iou"), head, labels)
    assert_same(found, results(stock, head, labels))
    assert not torch.isclose(found[0], usual[0], rtol=1e-3)
    with pytest.raises(UnsupportedError, match="assign_with needs our assigner"):
        make_criterion(obb_network(), assign_with="ciou", scope="box")


@from_8_4
@pytest.mark.parametrize("edit", ["floor", "class floor", "gain", "angle loss", "helper"])
def test_an_edit_is_used(edit, monkeypatch):
    head, labels = oriented_head(), scenes.turned(SCENES["usual"]["labels"])
    labels.category.clamp_(max=2)
    ours, stock = (loss.v8OBBLoss(stand_in_model(head)) for _ in range(2))
    ours = ours_for(ours, "probiou")
    before = torch.stack(results(ours, head, labels)[:4])
    if edit == "class floor":
        monkeypatch.setattr(loss.RotatedBboxLoss, "floor", 0.5)
    elif edit == "helper":
        monkeypatch.setattr(loss, "dist2rbox", lambda *given: 1.1 * tal.dist2rbox(*given))
    for criterion in (ours, stock):
        if edit == "floor":
            criterion.bbox_loss.floor = 0.5
        elif edit == "gain":
            criterion.hyp.angle = 3.0
        elif edit == "angle loss":
            criterion.calculate_angle_loss = lambda pred, *_: pred[..., 4].square().mean()
    found = results(ours, head, labels)
    assert_same(found, results(stock, head, labels))
    assert not torch.allclose(torch.stack(found[:4]), before, rtol=1e-3)
    assert ours.fused == (edit not in ("angle loss", "helper"))


@from_8_4
def test_an_edited_floor_is_recorded_and_needs_probiou():
    criterion = make_criterion(obb_network(), kind="probiou")
    criterion.bbox_loss.floor = 0.5
    assert criterion.state_dict()["edits"] == ["bbox_loss.floor is the user's"]
    criterion.kind = "kld"
    with pytest.raises(ValueError, match="floor belongs to kind='probiou'"):
        criterion.bbox_loss.floor = 0.2


def test_a_replaced_probiou_is_refused_and_a_criterion_can_be_copied(monkeypatch):
    model, batch = obb_network(), obb_batch()
    criterion, outputs = make_criterion(model, kind="kld"), model(batch["img"])
    for twin in (copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))):
        assert torch.equal(twin(outputs, batch)[0], criterion(outputs, batch)[0])
    with pytest.raises(ValueError, match="oriented boxes"):
        criterion(outputs, batch_of())
    monkeypatch.setattr(loss, "probiou", lambda pred, *_, **__: pred[:, :1])
    with pytest.raises(UnsupportedError, match="probiou is replaced"):
        criterion(outputs, batch)


@only_routes("native", "triton-gpu")
def test_a_bad_angle_makes_the_losses_nan(route):
    head, labels = oriented_head(route.device), scenes.turned(scenes.random_labels(2, 3, 3))
    labels.box[:, 2:4].clamp_(min=0.3)
    options = {"assigner": Assigner(kind="probiou"), "terms": Terms("probiou"), "backend": route.backend}
    assert detection_loss(head, labels, **options).isfinite().all()
    assert detection_loss(head._replace(angles=head.angles * torch.nan), labels, **options).isnan().all()
    labels.box[0, 4] = torch.inf
    assert detection_loss(head, labels, **options).isnan().all()


def test_bad_arguments_are_named():
    head, labels = oriented_head(), scenes.turned(scenes.random_labels(2, 3, 3))
    with pytest.raises(ValueError, match=r"angles must .* \(2, 1, 189\)"):
        assign(head._replace(angles=head.angles[:, 0]), labels)
    with pytest.raises(ValueError, match="level_range"):
        assign(head, labels, Assigner(level_range=(2, 12)))
    with pytest.raises(ValueError, match="variance_floor"):
        detection_loss(head, labels, terms=Terms("probiou", variance_floor=-1))


@triton_form
def test_the_kernels_match_pytorch_with_other_kinds(route):
    labels, found = scenes.turned(SCENES["usual"]["labels"]), []
    for device, backend in ((route.device, route.backend), ("cpu", "native")):
        head, mean = oriented_head(device, classes=20), torch.ones((), device=device)
        rule = {"contrast": torch.tensor([0.1, 0.2]), "contrast_below": 0.15, "otherwise": "probiou"}
        terms = Terms("wise_ciou", running_mean=mean, update_mean=True, dfl_turns=False, **rule)
        losses = detection_loss(head, labels, Assigner(kind="iou"), terms, backend=backend)
        found.append((*losses, mean, *torch.autograd.grad(losses.sum(), (*head[:2], head.angles))))
    assert_same(*found, 2e-5)


@triton_form
def test_a_step_takes_at_most_14_launches_and_no_sync(route):
    head = scenes.untrained_head(2, 3, (64, 64), device=route.device)
    criterion = ours_for(loss.v8OBBLoss(stand_in_model(head)), "probiou", route.backend)
    launches, syncs, *_ = count(criterion_step(criterion, head, scenes.random_labels(2, 3, 3), AS_DICT, "obb"))
    assert launches <= 14 and syncs == 0


@triton_form
def test_float16_slices_of_one_tensor_under_a_loss_scale(route):
    labels, head, found = scenes.turned(SCENES["not square"]["labels"]), oriented_head(image_size=(64, 160)), []
    rounded = torch.cat((*head[:2], head.angles), 1).detach().half()
    for outputs, backend in ((rounded.to(route.device), route.backend), (rounded.float(), "native")):
        boxes, classes, angles = outputs.requires_grad_().split((64, 3, 1), 1)
        head = head._replace(box_logits=boxes, class_logits=classes, angles=angles)
        losses = detection_loss(head, labels, Assigner(kind="probiou"), Terms(), backend=backend)
        found.append((losses, *torch.autograd.grad(2**16 * losses.sum(), outputs)))
    assert_close_to_largest(found[0][0], found[1][0])
    assert_close_to_largest(found[0][1], found[1][1], torch.finfo(torch.float16).eps)


@from_8_4
def test_a_crowd_takes_a_tenth_of_stocks_memory():
    """Assigners that compare every object with every anchor run out of it: ultralytics 12711, mmrotate 745."""
    head, labels = scenes.untrained_head(1, 15, (512, 512)), scenes.random_labels(1, 500, 15)
    labels.box[:, 2:].clamp_(max=0.04)
    ours, stock = (loss.v8OBBLoss(stand_in_model(head)) for _ in range(2))
    steps = [
        criterion_step(criterion, head, labels, AS_DICT, "obb") for criterion in (ours_for(ours, "probiou"), stock)
    ]
    assert_same(*(step() for step in steps))
    found, expected = (memory(step, torch.device("cpu")).peak for step in steps)
    assert found <= expected / 10


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_the_commands_take_it(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ultralytics.engine.trainer.check_amp", lambda model: device != "cpu")  # it downloads a model
    given = QUICK | {"model": obb_file(tmp_path), "data": make_data(tmp_path / "data", "obb"), "device": device}
    main(["train", *as_words(given), "epochs=1", f"project={tmp_path}", "name=run", "assign_with=probiou"])
    assert logged(tmp_path / "run", "train/box_loss")[0] > 0 < logged(tmp_path / "run", "val/box_loss")[0]
    main(["bench", *as_words(given), "steps=1"])
    assert "; whole criterion" in capsys.readouterr().out


@pytest.mark.slow
def test_probiou_trains_as_stock_does_and_another_kind_resumes(tmp_path):
    config = obb_file(tmp_path)
    arguments = QUICK | {"data": make_data(tmp_path / "data", "obb"), "epochs": 2, "project": str(tmp_path)}
    YOLO(config).train(**arguments, name="stock")
    patch(YOLO(config), kind="probiou").train(**arguments, name="ours")
    for column in ("train/box_loss", "train/cls_loss", "train/dfl_loss", "val/box_loss"):
        assert logged(tmp_path / "ours", column) == pytest.approx(logged(tmp_path / "stock", column), rel=1e-3)
    last = interrupt(patch(YOLO(config), kind="kld", assign_with="iou"), **arguments, name="other")
    patch(YOLO(last)).train(resume=True)
    assert len(logged(tmp_path / "other", "train/box_loss")) == 2
