# ruff: noqa: E402
import contextlib
import copy
import dataclasses
import functools
import math
import pkgutil
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

torchvision = pytest.importorskip("torchvision")

from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from smoothciou_kernels.torchvision import fcos_matcher, patch, source

from ..adapters.helpers import assert_near, eager_rows, gradients, reopened_without_us, through_a_file
from .helpers import batch, tiny, uncollapsed

# A model that kept its stock loss would pass every comparison with its twin.
pytestmark = pytest.mark.filterwarnings("error:The loss of this")


def assert_twins(stock, ours, inputs, tolerance=1e-5, gradient_tolerance=1e-5):
    expected, found = stock(*inputs), ours(*inputs)
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=1e-7, check_dtype=False)
    with torch.autocast("cpu", enabled=False):
        assert_near(gradients(ours, sum(found.values())), gradients(stock, sum(expected.values())), gradient_tolerance)


@pytest.mark.parametrize("name", ["new fcos", "fcos", "giou", "diou", "ciou"])
def test_losses_and_gradients_are_stocks(name):
    stock = tiny("fcos") if name == "new fcos" else uncollapsed(tiny(name)) if name == "fcos" else tiny(name)
    ours, ignored = patch(copy.deepcopy(stock)), batch()
    ignored[1][0]["labels"][1] = -1
    for inputs in (batch(), batch((0, 0)), ignored):
        assert_twins(stock, ours, inputs)
    with torch.autocast("cpu", torch.bfloat16):  # stock sums FCOS's class loss in bfloat16
        assert_twins(stock, ours, batch(), 4e-3, 2e-2)


def test_fcos_twins_stay_together():
    def train(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9), []
        for step in range(20):
            terms = model(*batch((3, 3), step, torch.float64))
            optimiser.zero_grad()
            sum(terms.values()).backward()
            optimiser.step()
            losses.append(torch.stack([term.detach() for term in terms.values()]))
        return torch.stack(losses), torch.nn.utils.parameters_to_vector(model.parameters())

    stock = uncollapsed(tiny("fcos")).double()
    torch.testing.assert_close(train(patch(copy.deepcopy(stock))), train(stock), rtol=0, atol=1e-7)


@pytest.mark.parametrize(("name", "module"), [("fcos", "fcos"), ("giou", "_utils")])
@pytest.mark.parametrize(
    ("kind", "given", "filled"),
    [("smooth_ciou", {"lambda_dist": 2}, {}), ("nwd", {}, {}), ("mpdiou", {}, {"image_diagonal": math.hypot(64, 96)})],
)
def test_a_kind_takes_the_place_of_the_box_loss(name, module, kind, given, filled, monkeypatch):
    stock = uncollapsed(tiny(name)) if name == "fcos" else tiny(name)
    ours = patch(uncollapsed(tiny(name)) if name == "fcos" else tiny("l1"), kind, **given)

    def by_hand(pred, target, **_):
        return eager_rows(pred, target, kind, "xyxy", **given, **filled).sum().float()

    def stock_by_hand(*arguments):
        with monkeypatch.context() as edited:
            edited.setattr(f"torchvision.models.detection.{module}.generalized_box_iou_loss", by_hand)
            return type(stock).compute_loss(stock, *arguments)

    stock.compute_loss = stock_by_hand
    assert_twins(stock, ours, batch())


def test_the_running_mean_moves_only_in_training_and_is_saved_outside_the_weights():
    model = patch(tiny("l1"), "wiou_v3")
    one_image = batch((4,))
    k = patch(tiny("l1"), "iou")(*one_image)["bbox_regression"].item()
    model(*one_image)
    model(*batch((0, 0)))
    with torch.no_grad():
        found = model(*batch())
        expected = patch(tiny("l1"), "wiou_v3", running_mean=0.99 + 0.01 * k)(*batch())
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)

        weights, resumed = through_a_file(model.state_dict()), patch(tiny("l1"), "wiou_v3")
        tiny("l1").load_state_dict(weights, strict=True)
        assert resumed(*batch()) != found
        torch.nn.Sequential(resumed).load_state_dict(through_a_file(torch.nn.Sequential(model).state_dict()))
        assert resumed(*batch()) == found == model(*batch())


def test_only_this_model_changes_and_its_pickle_is_stock():
    model, other = tiny("fcos"), tiny("fcos")
    before, state = other(*batch()), torch.get_rng_state()
    assert patch(model, "siou") is model and torch.equal(state, torch.get_rng_state())
    twin, ours = copy.deepcopy(model), model(*batch())
    assert other(*batch()) == before != ours
    with pytest.warns(UserWarning, match=r"stock.*siou"):
        assert reopened_without_us(model)(*batch()) == before
    patch(model, "iou")
    assert twin(*batch()) == ours != model(*batch())


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:FCOS always")
def test_a_patched_model_scripts_as_a_stock_one_for_inference():
    model = patch(tiny("fcos"), "mpdiou")
    with pytest.raises(RuntimeError, match="call eval"):
        torch.jit.script(model)
    for each in (model.eval(), reopened_without_us(patch(tiny("fcos")).eval())):
        scripted = torch.jit.script(each)
        assert "smoothciou::" not in str(scripted.inlined_graph)
        torch.testing.assert_close(scripted(batch()[0])[1], model(batch()[0]))


def test_edits_after_the_patch_are_followed():
    stock, ours = tiny("ciou"), patch(tiny("giou"))
    ours.head.regression_head._loss_type = "ciou"
    assert_twins(stock, ours, batch())
    early, late = patch(tiny("fcos"), "siou"), tiny("fcos")
    early.head = late.head = FCOSHead(32, 1, 5)
    assert early(*batch()) == patch(late, "siou")(*batch())


def test_another_loss_than_ours_is_kept_or_refused():
    def doubled(stock, *arguments):
        return 2 * stock(*arguments)

    model = tiny("giou")
    head = model.head.regression_head
    head.compute_loss = partial(doubled, head.compute_loss)
    expected = model(*batch())
    with pytest.raises(RuntimeError, match=r"compute_loss is replaced.*ciou"):
        patch(model, "ciou")
    with pytest.warns(UserWarning, match="differs"):
        assert patch(model)(*batch()) == expected


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="cannot patch SSD"):
        patch(object.__new__(torchvision.models.detection.ssd.SSD))
    with pytest.raises(ValueError, match=r"with l1.*kind="):
        patch(tiny("l1"))
    with pytest.raises(ValueError, match="giou has no setting lambda_dist"):
        patch(tiny("fcos"), lambda_dist=2)


def test_a_new_transform_is_refused_until_the_model_is_patched_again():
    class Stacking(torch.nn.Module):
        def forward(self, images, targets):
            return ImageList(torch.stack(images), [(64, 96)] * len(images)), targets

    def larger(model):
        model.transform = GeneralizedRCNNTransform(128, 192, [0.5] * 3, [0.2] * 3)
        return model

    expected = patch(larger(tiny("fcos")), "mpdiou", image_diagonal=math.hypot(128, 192))(*batch())
    model, sharing = patch(tiny("fcos"), "mpdiou"), patch(tiny("fcos"), "mpdiou")
    model(*batch())
    twin = larger(copy.deepcopy(model))
    with pytest.raises(RuntimeError, match="patch again"):
        larger(model)(*batch())
    assert patch(twin, "mpdiou")(*batch()) == expected
    assert larger(patch(tiny("fcos"), "siou"))(*batch()) == patch(larger(tiny("fcos")), "siou")(*batch())
    sharing.transform = model.transform
    assert patch(model, "mpdiou")(*batch()) == sharing(*batch()) == expected

    model.transform = Stacking()
    with pytest.raises(RuntimeError, match="image_diagonal"):
        model(*batch())
    assert patch(model, "mpdiou", image_diagonal=100)(*batch())["bbox_regression"] > 0


def test_a_function_is_not_called_on_a_batch_without_objects():
    model = patch(tiny("fcos"), lambda pair: (1 - pair.iou) / (1 - pair.iou).max())
    assert model(*batch((0, 0)))["bbox_regression"] == 0


def test_a_method_put_on_the_head_after_the_patch_is_used_or_refused():
    own, chosen = patch(tiny("giou")), patch(tiny("giou"), "siou")
    for model in (own, chosen):
        model(*batch())
        head = model.head.regression_head
        assert "compute_loss" not in vars(head)
        head.compute_loss = lambda targets, outputs, *_: outputs["bbox_regression"].sum() * 0 + 7
    with pytest.warns(UserWarning, match="differs"):
        assert own(*batch())["bbox_regression"] == 7
    with pytest.raises(RuntimeError, match="siou"):
        chosen(*batch())


def test_retinanets_class_loss_is_fused_unless_it_was_changed(monkeypatch):
    stock, ours = tiny("giou"), patch(tiny("giou"), "giou")

    def is_fused():
        def names(node):
            return [node.name(), *(name for child, _ in node.next_functions if child for name in names(child))]

        return "_FocalLossBackward" in names(ours(*batch())["classification"].grad_fn)

    assert is_fused()
    changed = partial(torchvision.ops.sigmoid_focal_loss, alpha=0.6)
    monkeypatch.setattr("torchvision.models.detection.retinanet.sigmoid_focal_loss", changed)
    assert not is_fused()
    assert_twins(stock, ours, batch())


@pytest.mark.parametrize("is_late", [False, True], ids=["before patch", "after patch"])
@pytest.mark.parametrize(
    ("name", "place", "is_in_box_loss"),
    [
        ("fcos", "models.detection.fcos.FCOSHead.compute_loss", True),
        ("fcos", "models.detection.fcos.FCOS.compute_loss", False),
        ("fcos", "models.detection.fcos.sigmoid_focal_loss", True),
        ("giou", "ops.giou_loss._loss_inter_union", True),
        ("giou", "models.detection.retinanet.RetinaNetRegressionHead.compute_loss", True),
        ("giou", "models.detection.retinanet.RetinaNetClassificationHead.compute_loss", False),
        ("giou", "models.detection.retinanet.RetinaNet.compute_loss", False),
    ],
)
def test_an_edit_that_no_sample_shows_is_used_or_refused(name, place, is_in_box_loss, is_late, monkeypatch):
    stock, weight = tiny(name), [1]
    before, plain = stock(*batch()), pkgutil.resolve_name(f"torchvision.{place}")

    @functools.wraps(plain)
    def edited(*arguments, **options):
        return tree_map(lambda value: value * weight[0], plain(*arguments, **options))

    own, chosen = copy.deepcopy(stock), copy.deepcopy(stock)
    if is_late:
        patch(own)(*batch()), patch(chosen, "siou")(*batch())
    monkeypatch.setattr(f"torchvision.{place}", edited)
    with pytest.warns(UserWarning, match="is replaced") if is_in_box_loss else contextlib.nullcontext():
        (own if is_late else patch(own))(*batch())
    with pytest.raises(RuntimeError, match=r"is replaced.*siou") if is_in_box_loss else contextlib.nullcontext():
        (chosen if is_late else patch(chosen, "siou"))(*batch())
    weight[0] = 2
    assert stock(*batch()) != before
    assert_twins(stock, own, batch())


def test_a_kind_that_the_model_would_not_call_is_refused():
    model = patch(tiny("giou"), "siou")
    model.head.compute_loss = lambda _, outputs, *__: {"bbox_regression": outputs["bbox_regression"].sum()}
    with pytest.raises(RuntimeError, match=r"does not call.*siou"):
        model(*batch())


def test_the_source_of_this_release_is_known_without_an_installers_record(monkeypatch):
    monkeypatch.setattr(source, "TORCHVISION", library := dataclasses.replace(source.TORCHVISION))
    vars(library)["_record"] = ""
    fcos, head = tiny("fcos"), tiny("giou").head
    for owner in (fcos, fcos.head, head.regression_head, head.classification_head):
        assert not source.scan((owner, "compute_loss")).edits


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fcos", "giou"], ids=["fcos", "retinanet"])
def test_on_a_gpu_the_losses_are_stocks(name):
    stock = (uncollapsed(tiny(name)) if name == "fcos" else tiny(name)).cuda()
    images, targets = batch()
    inputs = [image.cuda() for image in images], [{key: x.cuda() for key, x in each.items()} for each in targets]
    with torch.backends.cudnn.flags(enabled=False):  # it rounds the gradients of convolutions to TF32
        assert_twins(stock, patch(copy.deepcopy(stock)), inputs)


@pytest.mark.parametrize("radius", [1.5, 0.6])
def test_fcos_gets_torchvisions_matches(radius):
    model = tiny("fcos")
    model.center_sampling_radius, model.head.compute_loss = radius, lambda *arguments: torch.stack(arguments[-1])
    (target,), _, (anchors,), levels = fcos_matcher.sample_arguments()
    boxes, anchors = target["boxes"], anchors.round()  # whole numbers lie exactly on the limits
    targets = [{"boxes": each} for each in (boxes, boxes.round().repeat(2, 1), boxes.double(), boxes[:0])]
    expected = model.compute_loss(targets, None, [anchors] * 4, levels)
    assert torch.equal(fcos_matcher.compute_loss(model, targets, None, [anchors] * 4, levels), expected)
    assert all((level >= 0).any() and (level < 0).any() for level in expected[0].split(levels))


def test_an_fcos_with_its_own_matching_keeps_it():
    class FirstObjectOnly(torchvision.models.detection.FCOS):
        def compute_loss(self, targets, *others):
            return super().compute_loss([{key: x[:1] for key, x in each.items()} for each in targets], *others)

    stock = uncollapsed(tiny("fcos"))
    assert patch(copy.deepcopy(stock)).compute_loss.ours._has_fcos_matcher()
    stock.__class__ = FirstObjectOnly
    assert_twins(stock, patch(copy.deepcopy(stock)), batch())
