"""A function with a statistic of the batch sees only the rows that count."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from bench import scenes
from smoothciou_kernels import box_loss, box_loss_and_grad, kinds
from smoothciou_kernels.detection import Terms, assign, detection_loss

from ..helpers import differentiate, pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*plain PyTorch")
loss = partial(box_loss, box_format="xyxy")
MASK = torch.arange(12) % 3 > 0


def over_mean(pair):
    return kinds.ciou(pair) ** 2 / kinds.ciou(pair).mean()


def over_largest(pair):
    return kinds.ciou(pair) / torch.max(kinds.ciou(pair)).detach()


def over_count(pair):
    return kinds.ciou(pair) / len(pair.iou)


def wavy(pair):
    return torch.sin(kinds.iou(pair)) + kinds.diou(pair).erf()


def padded_pairs(device="cpu"):
    pred, target = pairs(12)
    return pred.where(MASK[:, None], math.nan).to(device), target.to(device)


def on_the_rows_alone(kind, reduction="mean"):
    return differentiate(lambda p, t: loss(p[MASK], t[MASK], kind=kind, reduction=reduction), *padded_pairs())


@pytest.mark.parametrize("kind", [over_mean, over_largest, over_count])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hidden_row_is_as_if_absent(kind, device):
    boxes, mask, expected = padded_pairs(device), MASK.to(device), on_the_rows_alone(kind)
    close = partial(assert_close, check_device=False)
    close(differentiate(partial(loss, kind=kind, mask=mask), *boxes), expected)
    close(box_loss_and_grad(*boxes, box_format="xyxy", kind=kind, mask=mask), expected[:2])
    close(loss(*(side.view(3, 4, 4) for side in boxes), kind=kind, mask=mask.view(3, 4)), expected[0])
    by_weight = partial(loss, kind=kind, weight=mask.float(), reduction="sum")
    close(differentiate(by_weight, *boxes), on_the_rows_alone(kind, "sum"))
    value, grad, _ = differentiate(partial(loss, kind=kind, mask=torch.zeros_like(mask)), *boxes)
    assert value == 0 and not grad.any()


def test_a_learned_weight_of_0_changes_no_statistic_and_has_its_gradient():
    (pred, target), weight = pairs(12), MASK.float().requires_grad_()
    value = loss(pred, target, kind=over_mean, weight=weight, reduction="sum")
    assert_close(value, loss(pred[MASK], target[MASK], kind=over_mean, reduction="sum"))
    among_all = loss(pred, target, kind=over_mean, reduction="none")
    assert_close(torch.autograd.grad(value, weight)[0][~MASK], among_all[~MASK])


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.slow
def test_compiled_it_is_right_too(fullgraph):
    if fullgraph and torch.__version__ < "2.10":
        pytest.skip("this torch refuses a size that depends on the data")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda p, t, mask: loss(p, t, kind=over_mean, mask=mask), backend="aot_eager", fullgraph=fullgraph
    )
    assert_close(differentiate(partial(compiled, mask=MASK), *padded_pairs()), on_the_rows_alone(over_mean))


def test_a_function_of_single_rows_needs_no_selection():
    """Selecting would wait for the GPU, break a compiled graph, and fail under vmap."""
    (pred, target), quality, graphs = padded_pairs(), torch.rand(12), []
    expected = on_the_rows_alone(wavy)[0]
    batched = torch.vmap(lambda mask: loss(pred, target, kind=wavy, mask=mask))(MASK.expand(2, 12))
    assert_close(batched, expected.expand(2))
    assert_close(
        loss(pred, target, kind=lambda pair: quality * wavy(pair), mask=MASK),
        loss(pred, target, kind=wavy, mask=MASK, weight=quality),
    )

    def noting(graph, _):
        graphs.append(graph.code)
        return graph

    step = torch.compile(lambda mask: loss(pred, target, kind=wavy, mask=mask), backend=noting, fullgraph=True)
    assert_close(step(MASK), expected)
    assert len(graphs) == 1 and "nonzero" not in graphs[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_statistic_that_the_function_keeps_moves_once_a_call(device):
    mean = torch.ones((), device=device)

    def keeping(pair):
        mean.mul_(0.9)
        mean.add_(0.1 * kinds.iou(pair).detach().mean())
        return kinds.iou(pair) / mean

    loss(*padded_pairs(device), kind=keeping, mask=MASK.to(device))
    assert_close(mean.cpu(), 0.9 + 0.1 * on_the_rows_alone("iou")[0])


@pytest.mark.parametrize("with_contrast", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_detection_loss_shows_it_the_positives_alone(with_contrast, device):
    head, labels = scenes.untrained_head(2, 3, (96, 96), device=device), scenes.random_labels(2, 4, 3)
    weight, rule = assign(head, labels).weight, {"contrast_below": 0.5, "contrast": torch.tensor([0.1, 0.9])}
    positives = (weight[0] if with_contrast else weight).count_nonzero().item()

    def box_term(kind):
        return detection_loss(head, labels, terms=Terms(kind=kind, **rule if with_contrast else {}))[0]

    assert_close(box_term(lambda pair: over_count(pair) * positives), box_term("ciou"))


@pytest.mark.parametrize("scope", ["criterion", "box"])
@pytest.mark.parametrize("with_contrast", [False, True])
def test_so_does_yolos_criterion(scope, with_contrast):
    from ..detection import stock

    head, labels = scenes.untrained_head(2, 3, (96, 96)), scenes.random_labels(2, 4, 3)
    batch = scenes.as_batch(labels) | {"img": torch.stack((torch.zeros(3, 96, 96), torch.rand(3, 96, 96)))}
    theirs, weights = stock.loss.v8DetectionLoss(stock.stand_in_model(head)), []
    theirs.assigner.register_forward_hook(lambda _, __, outputs: weights.append(outputs[2].sum(2)))
    theirs(scenes.as_outputs(head, stock.AS_DICT), batch)
    positives = (weights[0][0] if with_contrast else weights[0]).count_nonzero().item()

    def losses(kind):
        options = {"scope": scope, "contrast_below": 0.05 if with_contrast else None}
        criterion = stock.ours_for(stock.loss.v8DetectionLoss(stock.stand_in_model(head)), kind, **options)
        return criterion(scenes.as_outputs(head, stock.AS_DICT), batch)[0]

    assert_close(losses(lambda pair: over_count(pair) * positives), losses("ciou"))
