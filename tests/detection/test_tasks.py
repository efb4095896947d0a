"""Segment and pose models: our whole criterion against Ultralytics', and a user's edits of their losses."""

import functools

import pytest
import torch
from torch import nn

from bench import scenes

from .helpers import SCENES, SQUARE, assert_same_results, both_forms, in_pixels
from .stock import AS_DICT, from_8_4, loss, ours_for, stand_in_model

pytest.importorskip("ultralytics")
from ultralytics.nn.modules import block
from ultralytics.utils import LOGGER

from smoothciou_kernels.yolo.criterion.route import Part

ONE_TO_ONE = {"tal_topk": 7, "tal_topk2": 1}
CROWDED = scenes.random_labels(3, 5, 3, seed=5)
CROWDED = CROWDED._replace(box=CROWDED.box.clamp(min=0.3))  # smaller objects would have ties
# An object that fills its image, an empty image, an object that is one pixel of its mask, and one on the border.
EXTREMES = in_pixels(SQUARE, (0, 1, 0, 0, 96, 96), (2, 0, 42, 42, 46, 46), (2, 2, 57, 55, 96, 93))


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(LOGGER, "warning", seen.append)
    return seen


class Case:
    """A stock criterion, ours, and a head for both. `scene` goes to `with_masks` or `with_keypoints`."""

    def __init__(self, name, device="cpu", backend="auto", options=None, **scene):
        self.is_yolo26, self.is_pose = "26" in name, "Pose" in name
        self.head = scenes.untrained_head(3, 3, SQUARE, bins=1 if self.is_yolo26 else 16, device=device)
        self.head.class_logits.data += 3  # where float32 BCE is accurate
        if self.is_yolo26:  # keypoints can win an anchor whose box is inverted, and there our CIoU differs by design
            self.head.box_logits.data.abs_()
        self.scene = {"count": 3} | scene if self.is_pose else scene
        model = stand_in_model(self.head, overlap_mask=scene.get("overlap", True))
        model.model[-1].kpt_shape = [self.scene.get("count"), scene.get("columns", 3)]
        self.parameters = []
        if name == "PoseLoss26":
            model.model[-1].flow_model = block.RealNVP().to(device)
            self.parameters = [model.model[-1].flow_model.t[0][-1].bias]
        self.stock, other = (getattr(loss, name)(model, **options or {}) for _ in range(2))
        self.ours = ours_for(other, backend=backend)

    @property
    def fuses_task(self):
        return self.ours.stock._branch.route().part is Part.EXTRA

    def results(self, criterion, labels=CROWDED, training=True):
        if self.is_pose:
            others, truth = scenes.with_keypoints(self.head, labels, spreads=self.is_yolo26 and training, **self.scene)
            truth["keypoints"][:1, :, 2:] = 0  # YOLO26 ranks this object's anchors by their boxes
        else:
            others, truth = scenes.with_masks(self.head, labels, semantic=self.is_yolo26 and training, **self.scene)
        batch = scenes.as_batch(labels, self.head.box_logits.device) | truth
        outputs = scenes.as_outputs(self.head, AS_DICT, **others)
        losses, logged = criterion(outputs if training else (torch.zeros(1), outputs), batch)
        leaves = [*self.head[:2], *others.values(), *self.parameters * training]
        upstream = torch.linspace(0.5, 2, len(losses)).to(losses)
        grads = torch.autograd.grad(losses, leaves, upstream, materialize_grads=criterion is self.stock)
        return [*losses, *(logged.values() if isinstance(logged, dict) else logged), *grads]

    def assert_as_stock(self, *arguments, **options):
        found, expected = (self.results(criterion, *arguments, **options) for criterion in (self.ours, self.stock))
        assert_same_results(found, expected)
        return found


def yolo26(*values):
    return pytest.param(*values, marks=from_8_4)


@pytest.mark.parametrize(
    ("name", "options", "scene"),
    [
        ("v8SegmentationLoss", {}, {}),
        ("v8SegmentationLoss", {}, {"overlap": False, "mask_ratio": 2}),
        ("v8PoseLoss", {}, {}),
        ("v8PoseLoss", {}, {"count": 17, "columns": 2}),
        yolo26("SegmentLoss26", {}, {}),
        yolo26("SegmentLoss26", ONE_TO_ONE, {"overlap": False, "mask_ratio": 3}),
        yolo26("PoseLoss26", {}, {}),
        yolo26("PoseLoss26", ONE_TO_ONE, {"columns": 2}),
    ],
)
@both_forms
def test_losses_and_gradients_are_stocks(route, name, options, scene):
    case = Case(name, route.device, route.backend, options, **scene)
    for labels in (CROWDED, EXTREMES, SCENES["no objects"]["labels"]):
        assert (case.assert_as_stock(labels)[1] > 0) == (len(labels.box) > 0)
    # On a CPU, 8.3 crops in another way.
    has_our_masks = route.backend == "triton" or (route.device == "cpu" and AS_DICT)
    assert case.fuses_task == (case.is_pose or has_our_masks)


@pytest.mark.parametrize("name", ["v8SegmentationLoss", "v8PoseLoss", yolo26("SegmentLoss26"), yolo26("PoseLoss26")])
def test_validation_gives_stocks_losses(name):
    Case(name).assert_as_stock(training=False)


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


def on_each(edit):
    return lambda case, _: [edit(criterion) for criterion in (case.ours, case.stock)]


def assign(name, value):
    return on_each(lambda criterion: setattr(criterion, name, value(criterion) if callable(value) else value))


def assign_in(part, name, value):
    return on_each(lambda criterion: setattr(getattr(criterion, part), name, value))


def double_in(owner, name, wrap=lambda function: function):
    def edit(_, monkeypatch):
        holder = getattr(loss, owner) if owner else loss
        monkeypatch.setattr(holder, name, wrap(doubled(getattr(holder, name))))

    return edit


def as_classmethod(function):
    return classmethod(lambda _, *arguments: function(*arguments))


def borrow_decoding(_, monkeypatch):
    monkeypatch.setattr(loss.PoseLoss26, "kpts_decode", staticmethod(loss.v8PoseLoss.kpts_decode))


EDITS = {
    "a method of the class": ("v8SegmentationLoss", double_in("v8SegmentationLoss", "single_mask_loss", staticmethod)),
    "a method of the object": ("v8SegmentationLoss", assign("single_mask_loss", lambda c: doubled(c.single_mask_loss))),
    "a classmethod": ("v8SegmentationLoss", double_in("v8SegmentationLoss", "single_mask_loss", as_classmethod)),
    "inside torch's decorator": ("v8PoseLoss", double_in("KeypointLoss", "forward", torch.enable_grad())),
    "another class's method": ("PoseLoss26", borrow_decoding),
    "a deleted method": ("PoseLoss26", lambda _, monkeypatch: monkeypatch.delattr(loss.PoseLoss26, "kpts_decode")),
    "a helper": ("v8SegmentationLoss", double_in(None, "crop_mask")),
    "a module's class": ("v8PoseLoss", double_in("KeypointLoss", "forward")),
    "another of torch's modules": ("v8PoseLoss", assign("bce_pose", lambda _: nn.MSELoss())),
    "a module's buffer": ("v8PoseLoss", assign_in("bce_pose", "pos_weight", torch.tensor(3.0))),
    "a hook": ("v8PoseLoss", on_each(lambda c: c.keypoint_loss.register_forward_hook(lambda *call: 2 * call[2]))),
    "one sigma for all": ("v8PoseLoss", assign_in("keypoint_loss", "sigmas", torch.tensor(0.7))),
    "the semantic weights": ("SegmentLoss26", assign_in("bcedice_loss", "weight_dice", 2.0)),
    "a child's setting": ("SegmentLoss26", on_each(lambda c: setattr(c.bcedice_loss.dice, "smooth", 50))),
    "the decoding": ("PoseLoss26", assign("kpts_decode", lambda _: loss.v8PoseLoss.kpts_decode)),
    "the likelihood": ("PoseLoss26", assign_in("rle_loss", "residual", False)),
}
NUMBERS = {
    "sigmas": ("v8PoseLoss", assign_in("keypoint_loss", "sigmas", torch.tensor([0.2, 0.5, 0.9]))),
    "a gain": ("v8PoseLoss", assign_in("hyp", "kobj", 3.0)),
    "the assigner's sigmas": ("PoseLoss26", assign_in("assigner", "sigmas", torch.tensor([0.2, 0.5, 0.9]))),
    "the keypoints' weights": ("PoseLoss26", assign("target_weights", torch.tensor([1.0, 2.0, 3.0]))),
}


@pytest.mark.parametrize("edit", EDITS | NUMBERS)
def test_an_edit_is_used_from_the_next_step(edit, monkeypatch, warnings):
    name, apply = (EDITS | NUMBERS)[edit]
    if not hasattr(loss, name):
        pytest.skip("came with Ultralytics 8.4")
    case = Case(name)
    before, fused_before = case.results(case.ours), case.fuses_task
    warnings.clear()
    apply(case, monkeypatch)
    after = case.assert_as_stock()
    assert not torch.allclose(torch.stack(before[:6]), torch.stack(after[:6]), rtol=1e-3)
    assert case.ours.fused and case.fuses_task == (edit in NUMBERS) and len(warnings) == (edit in EDITS)
    # A resume asks for it again. Only the comparison can tell that a method was deleted.
    assert bool(case.ours.state_dict()["edits"]) == (edit in EDITS and "deleted" not in edit)
    monkeypatch.undo()
    if "class" in edit:
        assert case.fuses_task == fused_before


@pytest.mark.parametrize("name", ["v8PoseLoss", pytest.param("SegmentLoss26", marks=from_8_4)])
@pytest.mark.parametrize("labels", [CROWDED, EXTREMES], ids=["crowded", "extremes"])
def test_assigning_image_by_image_changes_nothing(name, labels, monkeypatch):
    case = Case(name)
    at_once = case.results(case.ours, labels)
    monkeypatch.setattr("smoothciou_kernels.detection.dense.assign.reference._OBJECTS_IN_CACHE", 1)
    torch.testing.assert_close(case.results(case.ours, labels), at_once)


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "fp32_precision"), reason="came with torch 2.9")
def test_the_comparison_with_stock_is_made_without_tf32(monkeypatch, request):
    products, einsum, seen = torch.backends.cuda.matmul, torch.einsum, set()
    request.addfinalizer(functools.partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    monkeypatch.setattr(torch, "einsum", lambda *arguments: seen.add(products.fp32_precision) or einsum(*arguments))
    assert Case("v8SegmentationLoss").ours.fused and seen == {"ieee"} and products.fp32_precision == "tf32"


def test_a_release_with_another_keypoint_loss_keeps_it(monkeypatch, warnings):
    changed = functools.wraps(loss.KeypointLoss.forward)(doubled(loss.KeypointLoss.forward))
    changed.__code__ = changed.__code__.replace(co_filename=loss.__file__)  # so that only the comparison can tell
    monkeypatch.setattr(loss.KeypointLoss, "forward", changed)
    case = Case("v8PoseLoss")
    case.assert_as_stock()
    assert case.ours.fused and not case.fuses_task and len(warnings) == 1 and "results differ" in warnings[0]
