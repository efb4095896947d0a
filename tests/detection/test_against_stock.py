"""Both forms of the criterion against the installed Ultralytics."""

import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Assigner, Head, Labels, assign

from .helpers import SCENES, assert_close_to_largest, assert_same_results, both_forms, every_scene, with_gradients
from .stock import AS_DICT, from_8_4, ours_for, stand_in_model

pytest.importorskip("ultralytics")
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.loss import FocalLoss, VarifocalLoss, v8DetectionLoss


def twins(head, backend, class_weights=None, settings=None, **options):
    """Ultralytics' criterion for this head, and ours."""
    stock, other = (v8DetectionLoss(stand_in_model(head, class_weights), **options) for _ in range(2))
    # In float32, torch's BCE cancels on background logits, and its sum is itself off by more than 1e-5.
    bce = stock.bce
    stock.bce = lambda logits, targets: bce(logits.double(), targets.double())
    return stock, ours_for(other, backend=backend, **settings or {})


def stock_assignment(stock, head, labels):
    """The row in `labels` and the weight of each anchor, and for each image whether a tie could have changed them."""
    seen = {}
    hook = stock.assigner.register_forward_hook(lambda _, inputs, outputs: seen.update(inputs=inputs, outputs=outputs))
    stock(scenes.as_outputs(head, AS_DICT), scenes.as_batch(labels, stock.device))
    hook.remove()
    weight, images = seen["outputs"][2].sum(2).cpu(), len(head.box_logits)
    label = seen["outputs"][4].long().cpu() + torch.searchsorted(labels.image, torch.arange(images).float())[:, None]
    if not len(labels.box):
        return label, weight, torch.zeros(images, dtype=torch.bool)
    scores, predicted, points, classes, boxes, valid = seen["inputs"]
    picked, metric, overlap = stock.assigner.get_pos_mask(scores, predicted, classes, boxes, points, valid)
    # A pick of metric 0 is arbitrary. It matters where it starts a contest that a third object wins.
    worthless, worthy = (picked > 0) & (metric == 0), (picked > 0) & (metric > 0)
    best_picked = worthy.gather(1, overlap.argmax(1, keepdim=True))[:, 0]
    contest = worthless.any(1) & (picked.sum(1) > 1) & (worthy.sum(1) < 2)
    return label, weight, (contest & ~best_picked & (overlap.amax(1) > 0)).any(1).cpu()


def compare(stock, ours, head, labels):
    label, weight, tied = stock_assignment(stock, head, labels)
    assert not tied.any()
    assert ours.fused
    theirs = stock.assigner
    assigner = Assigner(theirs.topk, one_to_one=getattr(theirs, "topk2", 0) == 1)
    found = assign(head, labels, assigner if AS_DICT else assigner._replace(small_sides=None), backend=ours.backend)
    assert torch.equal(found.label.cpu().long().where(found.weight.cpu() > 0, -1), label.where(weight > 0, -1))
    assert_close_to_largest(found.weight, weight)
    batch = scenes.as_batch(labels, stock.device)
    assert_same_results(*(with_gradients(c(scenes.as_outputs(head, AS_DICT), batch)[0], head) for c in (ours, stock)))


@every_scene
@both_forms
def test_assignment_losses_and_gradients_are_stocks(route, name):
    head, labels = scenes.untrained_head(**SCENES[name]["head"], device=route.device), SCENES[name]["labels"]
    if name == "thousand":  # so many small objects would have ties
        labels = labels._replace(box=torch.cat((labels.box[:, :2] * 0.6 + 0.2, labels.box[:, 2:] / 3 + 0.2), 1))
    compare(*twins(head, route.backend), head, labels)


@both_forms
def test_weights_keep_their_digits_where_every_overlap_is_small(route):
    head = scenes.untrained_head(1, 3, (96, 96), device=route.device)
    head.box_logits.data -= route.tensor(torch.arange(16.0).repeat(4)[:, None]) * 2.5
    stock, ours = twins(head, route.backend)
    labels = scenes.random_labels(1, 1, 3)._replace(box=torch.tensor([[0.49, 0.51, 0.9, 0.9]]))
    weight, found = stock_assignment(stock, head, labels)[1], assign(head, labels, backend=ours.backend).weight
    assert 0 < weight.max() < 1e-3
    assert_close_to_largest(found, weight)


@from_8_4
@pytest.mark.parametrize("options", [{"tal_topk": 10}, {"tal_topk": 7, "tal_topk2": 1}])
@both_forms
def test_yolo26s_branches_with_class_weights(route, options):
    head = scenes.untrained_head(2, 3, (96, 160), bins=1, device=route.device)
    compare(*twins(head, route.backend, torch.tensor([0.5, 1.0, 2.0]), **options), head, scenes.random_labels(2, 5, 3))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("focal", {}),
        ("focal", {"gamma": 0.5, "alpha": 0.0}),
        ("focal", {"gamma": 0.0, "alpha": 1.0}),
        ("varifocal", {}),
        ("varifocal", {"gamma": 0.7, "alpha": 0.4}),
    ],
)
@both_forms
def test_class_losses_are_ultralytics_own(route, name, given):
    head, labels = scenes.untrained_head(2, 3, (64, 96), device=route.device), SCENES["not square"]["labels"]
    head.class_logits.data += 3
    settings = {"class_loss": name} | {f"class_{key}": value for key, value in given.items()}
    stock, ours = twins(head, route.backend, settings=settings)

    def theirs(logits, targets):  # their mean over the anchors, as the sum that takes BCE's place
        if name == "focal":
            return FocalLoss(**given)(logits.double(), targets.double()) * logits.shape[1]
        return VarifocalLoss(**given)(logits, targets, (targets > 0).float()) * logits.shape[1]

    stock.bce = theirs
    compare(stock, ours, head, labels)
    if route.backend != "triton":
        ours.scope, batch = "box", scenes.as_batch(labels, stock.device)
        results = (with_gradients(c(scenes.as_outputs(head, AS_DICT), batch)[0], head) for c in (ours, stock))
        assert_same_results(*results)


@both_forms
def test_minus_infinity_in_an_unused_bin_is_harmless(route):
    head = scenes.untrained_head(2, 3, (96, 96), device=route.device)
    head.box_logits.data[:, 15::16] = -torch.inf
    compare(*twins(head, route.backend), head, SCENES["duplicate and nested"]["labels"])


@pytest.fixture(scope="module")
def stock_run():
    """The head's outputs and the labels at 20 steps of a run under Ultralytics' own criterion."""
    torch.manual_seed(0)
    model, steps = DetectionModel("yolo11n.yaml", nc=3, verbose=False), []
    model.args = get_cfg()
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(20):
        labels = scenes.random_labels(2, 3, 3, seed=step)
        outputs = model(torch.rand(2, 3, 128, 128))
        joined = (
            torch.cat([outputs["boxes"], outputs["scores"]], 1)
            if AS_DICT
            else torch.cat([x.flatten(2) for x in outputs], 2)
        )
        steps.append((joined.detach(), labels))
        optimiser.zero_grad()
        model.loss(scenes.as_batch(labels), outputs)[0].sum().backward()
        optimiser.step()
    return steps


@pytest.mark.slow
@both_forms
def test_twenty_steps_of_a_stock_run(route, stock_run):
    def head_of(logits):
        return Head(*(route.tensor(part, grad=True) for part in logits.split((64, 3), 1)), (128, 128), (8, 16, 32))

    stock, ours = twins(head_of(stock_run[0][0]), route.backend)
    left_out = 0
    for logits, labels in stock_run:
        tied = stock_assignment(stock, head_of(logits), labels)[2]
        left_out += int(tied.sum())
        compare(stock, ours, head_of(logits), Labels(*(part[~tied[labels.image.long()]] for part in labels)))
    print(f"{left_out} of 40 images had ties and were left out")
    assert left_out <= 4
