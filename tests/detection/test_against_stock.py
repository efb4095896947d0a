"""Both forms of the criterion against the installed Ultralytics."""

from types import SimpleNamespace

import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Head, Labels, assign

from .helpers import SCENES, assert_close_to_largest, assert_same_results, both_forms, every_scene, with_gradients

pytest.importorskip("ultralytics")
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.loss import v8DetectionLoss

from smoothciou_kernels.yolo.branches import LiveLoss
from smoothciou_kernels.yolo.probe import matching_branch
from smoothciou_kernels.yolo.settings import LossSettings

AS_DICT = hasattr(v8DetectionLoss, "parse_output")


def twins(head, backend, class_weights=None, **options):
    """Ultralytics' criterion for this head, and ours."""
    layer = SimpleNamespace(stride=torch.tensor(head.strides).float(), nc=head.class_logits.shape[1], reg_max=head.bins)
    model = SimpleNamespace(args=get_cfg(), model=[layer], parameters=lambda: iter(head), class_weights=class_weights)
    stock = v8DetectionLoss(model, **options)
    ours = matching_branch(stock, LiveLoss(LossSettings(kind="ciou", backend="reference"), 3.0))
    ours.live.settings = LossSettings(kind="ciou", backend=backend)
    # In float32, torch's BCE cancels on background logits, and its sum is itself off by more than 1e-5.
    bce = stock.bce
    stock.bce = lambda logits, targets: bce(logits.double(), targets.double())
    return stock, ours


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
    found = assign(head, labels, ours.assigner, backend=ours.live.settings.backend)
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


@pytest.mark.skipif(not AS_DICT, reason="Ultralytics 8.3 has no L1 term, second top-k or class weights")
@pytest.mark.parametrize("options", [{"tal_topk": 10}, {"tal_topk": 7, "tal_topk2": 1}])
@both_forms
def test_yolo26s_branches_with_class_weights(route, options):
    head = scenes.untrained_head(2, 3, (96, 160), bins=1, device=route.device)
    compare(*twins(head, route.backend, torch.tensor([0.5, 1.0, 2.0]), **options), head, scenes.random_labels(2, 5, 3))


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
