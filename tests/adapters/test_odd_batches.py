"""On every batch that stock takes or refuses, a patched model gives stock's result, or an error."""

import copy
import math
from functools import partial

import pytest
import torch

from bench import scenes

from .helpers import gradients
from .odd_batches import ODD, USUAL, odd_batches, outcome, violation

# A model that kept its stock loss would pass every comparison with its twin.
pytestmark = pytest.mark.filterwarnings("error:The loss of this")
NOT_FINITE = ("nan at 0", "nan at 2", "inf at 0", "inf at 2", "-inf at 2")


def assert_rule_holds(step, stock, ours, batches, must_train=()):
    found = []
    for plan, labels in batches:
        outcomes = (outcome(partial(step, model, copy.deepcopy(labels))) for model in (stock, ours))
        tolerance = 1e-3 if "0 at 2" in plan else 1e-4  # we raise a width of 0 to 1e-4 of the height
        if problem := violation(*outcomes, set(plan) <= {*USUAL, *must_train}, tolerance):
            found.append(f"{plan}: {problem[:200]}")
    assert not found, "\n".join(found)


@pytest.fixture
def vision():
    pytest.importorskip("torchvision")
    from ..torchvision import helpers

    return helpers


@pytest.fixture
def detr():
    pytest.importorskip("transformers")
    from ..transformers import helpers

    return helpers


@pytest.mark.parametrize("name", ["fcos", "ciou"], ids=["fcos", "retinanet"])
def test_torchvision(vision, name):
    from smoothciou_kernels.torchvision import patch

    def make(counts, seed):
        return [(target["labels"].flip(0), target["boxes"]) for target in vision.batch(counts, seed)[1]]

    def step(model, labels):
        targets = [{"labels": classes, "boxes": boxes} for classes, boxes in labels]
        losses = torch.stack(list(model(vision.batch([0] * len(labels))[0], targets).values()))
        return losses, gradients(model, losses.sum())

    stock = vision.uncollapsed(vision.tiny(name)) if name == "fcos" else vision.tiny(name)
    must_train = ("a class too many", "no boxes", "an empty column", "torch.int32 classes", "class -1")
    assert_rule_holds(step, stock, patch(copy.deepcopy(stock)), odd_batches(make), must_train)


@pytest.mark.parametrize("name", ["detr", "deformable_detr", "rt_detr", "lw_detr", "deimv2"])
def test_transformers(detr, name):
    from smoothciou_kernels.transformers import patch

    def make(counts, seed):
        return [(label["class_labels"], label["boxes"]) for label in detr.batch(counts, seed)["labels"]]

    def step(model, labels):
        inputs = detr.batch([0] * len(labels))
        inputs["labels"] = [{"class_labels": classes, "boxes": boxes} for classes, boxes in labels]
        outputs = detr.run(model, inputs)
        return torch.stack(list(outputs.loss_dict.values())), *torch.autograd.grad(
            outputs.loss, (outputs.logits, outputs.pred_boxes)
        )

    stock, ours = (detr.tiny(name, decoder_layers=2) for _ in range(2))
    changes = USUAL | ODD
    if name in ("lw_detr", "deimv2"):  # they predict thin boxes, for which our minimum width of a label shows more
        del changes["0 at 2"]
    assert_rule_holds(step, stock, patch(ours), odd_batches(make, changes), ["flat empty boxes", "beyond the image"])


@pytest.mark.parametrize("scope", ["criterion", "box"])
def test_yolo(scope):
    from ..detection import stock

    def make(counts, seed):
        labels = [scenes.random_labels(1, count, 3, 100 * seed + image) for image, count in enumerate(counts)]
        return [(label.category, label.box / 2 + 0.3) for label in labels]

    def step(criterion, labels):
        head, (classes, boxes) = scenes.untrained_head(len(labels), 3, (64, 64)), zip(*labels, strict=True)
        images = torch.cat([torch.full((len(its_boxes),), float(image)) for image, its_boxes in enumerate(boxes)])
        batch = {"batch_idx": images, "cls": torch.cat(classes), "bboxes": torch.cat(boxes)}
        losses = criterion(scenes.as_outputs(head, stock.AS_DICT), batch)[0]
        return losses, *torch.autograd.grad(losses.sum(), head[:2], materialize_grads=True)

    model = stock.stand_in_model(scenes.untrained_head(1, 3, (64, 64)))
    ours = stock.ours_for(stock.loss.v8DetectionLoss(model), scope=scope)
    assert ours.fused == (scope == "criterion")
    changes = USUAL | ODD
    if ours.fused:  # it does not read labels on the host, and converts them to float32
        for name in ("class -1", "class -100", "class 3", "class 4", *NOT_FINITE):
            found = outcome(partial(step, ours, [changes.pop(name)(*make([2], 0)[0])]))
            assert isinstance(found, ValueError), name
        for name in ("torch.float64 boxes", "empty double boxes"):
            classes, boxes = changes.pop(name)(*make([2], 0)[0])
            torch.testing.assert_close(step(ours, [(classes, boxes)]), step(ours, [(classes, boxes.float())]))
    assert_rule_holds(step, stock.loss.v8DetectionLoss(model), ours, odd_batches(make, changes))


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_detr_names_an_infinite_box(detr, column, value):
    from smoothciou_kernels.transformers import patch

    inputs = detr.batch((1, 2))
    inputs["labels"][1]["boxes"][1, column] = value
    with pytest.raises(ValueError, match=r"image 1 .*inf"):
        detr.run(patch(detr.tiny("yolos")), inputs)
