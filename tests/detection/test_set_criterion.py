import copy
import math
import threading

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy

from bench.counting import count
from smoothciou_kernels import kinds
from smoothciou_kernels.detection import SetCriterion
from smoothciou_kernels.detection.queries.terms import CLASS_LOSSES

from ..adapters.helpers import assert_near, eager_rows
from ..routes import BACKENDS, only_routes

COUNTS, SIZE = (3, 0, 14), (60, 100)


def layer(queries=12, classes=4, device="cpu"):
    logits, boxes = 2 * torch.randn(len(COUNTS), queries, classes), 0.1 + 0.5 * torch.rand(len(COUNTS), queries, 4)
    return {"pred_logits": logits.to(device).requires_grad_(), "pred_boxes": boxes.to(device).requires_grad_()}


def targets_of(counts=COUNTS, device="cpu"):
    return [
        {"labels": torch.randint(3, (n,)).to(device), "boxes": (0.1 + 0.5 * torch.rand(n, 4)).to(device)}
        for n in counts
    ]


def plain_class_loss(name, logits, classes, iou):
    """Of one layer's queries. `classes` has -1 for the background."""
    if name == "softmax":
        return cross_entropy(logits, classes % 4, torch.tensor([1, 1, 1, 0.1]).double())
    hot, p, iou = classes[:, None] == torch.arange(4), logits.sigmoid(), iou[:, None]
    target, positive, negative = {
        "bce": (1, 1, 1),
        "focal": (1, 0.25 * (1 - p) ** 2, 0.75 * p**2),
        "varifocal": (iou, iou, 0.75 * p.detach() ** 2),
        "matchability_aware": (iou**1.5, 1, p.detach() ** 1.5),
        "iou_aware": ((p.detach() ** 0.25 * iou**0.75).clamp(min=0.01), 1, p**2),
    }[name]
    return (bce(logits, (hot * target).double(), reduction="none") * (hot * positive + ~hot * negative)).sum()


def plain(outputs, targets, class_loss="focal", kind="giou", match_with="giou", groups=1, given=None, **settings):
    """One layer's terms, image by image and in float64. `given` holds each image's matches."""
    logits, boxes = (outputs[key].cpu().double() for key in ("pred_logits", "pred_boxes"))
    classes, iou, l1, box = torch.full(logits.shape[:2], -1), torch.zeros(logits.shape[:2]).double(), 0, 0
    scale = torch.tensor([*SIZE[::-1]] * 2)
    for image, target in enumerate(targets):
        labels, truth, p = target["labels"].cpu(), target["boxes"].cpu().double(), logits[image].sigmoid()
        focal = 0.75 * p**2 * (1 - p).log() - 0.25 * (1 - p) ** 2 * p.log()
        cost = 2 * (-logits[image].softmax(1) if class_loss == "softmax" else focal)[:, labels]
        every = torch.broadcast_tensors(boxes[image, :, None] * scale, truth * scale)
        cost = cost + 5 * (boxes[image, :, None] - truth).abs().sum(2) + 2 * eager_rows(*every, match_with, "cxcywh")
        for group, part in enumerate(cost.detach().chunk(1 if given else groups)):
            rows, columns = given[image] if given else map(torch.tensor, linear_sum_assignment(part))
            rows = rows + group * len(part)
            pair = boxes[image, rows] * scale, truth[columns] * scale
            classes[image, rows], iou[image, rows] = labels[columns], 1 - eager_rows(*pair, "iou", "cxcywh").detach()
            l1 += (boxes[image, rows] - truth[columns]).abs().sum()
            box += eager_rows(*pair, kind, "cxcywh", **settings).sum()
    divisor = max(groups * sum(len(target["labels"]) for target in targets), 1)
    scores = plain_class_loss(class_loss, logits.flatten(0, 1), classes.flatten(), iou.flatten())
    scores = scores if class_loss == "softmax" else scores / divisor
    return {"loss_class": 2 * scores, "loss_bbox": 5 * l1 / divisor, "loss_giou": 2 * box / divisor}


def assert_same(found, expected, layers):
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_dtype=False, check_device=False)
    leaves = [part[key] for part in layers for key in ("pred_logits", "pred_boxes")]
    for pair in zip(*(torch.autograd.grad(sum(losses.values()), leaves) for losses in (found, expected)), strict=True):
        assert_near(*pair, 1e-5)


OPTIONS = {name: {"class_loss": name} for name in CLASS_LOSSES}
OPTIONS |= {"groups": {"groups": 3}, "kinds": {"kind": "nwd", "constant": 20, "match_with": "diou"}}


@pytest.mark.parametrize("name", OPTIONS)
@only_routes(*BACKENDS)
def test_it_equals_the_plain_form(route, name):
    layers = {suffix: layer(n, device=route.device) for suffix, n in (("", 12), ("_aux_0", 12), ("_enc_0", 21))}
    outputs = layers[""] | {"aux_outputs": [layers["_aux_0"]], "enc_aux_outputs": [layers["_enc_0"]]}
    criterion = SetCriterion(**OPTIONS[name], image_size=SIZE, backend=route.backend)
    for counts in (COUNTS, (0, 0, 0)):
        targets = targets_of(counts, route.device)
        expected = {
            k + suffix: v for suffix in layers for k, v in plain(layers[suffix], targets, **OPTIONS[name]).items()
        }
        assert_same(criterion(outputs, targets), expected, layers.values())


@only_routes("native", "triton-gpu")
def test_denoising_queries(route):
    last, noisy, targets = layer(device=route.device), layer(40, device=route.device), targets_of(device=route.device)
    given = [(torch.randperm(40)[: 2 * n], torch.arange(n).repeat(2)) for n in COUNTS]
    meta = {"dn_positive_idx": [rows.to(route.device) for rows, _ in given], "dn_num_group": 2}
    outputs = last | {"dn_outputs": [noisy], "dn_meta": meta}
    expected = plain(last, targets) | {f"{k}_dn_0": v for k, v in plain(noisy, targets, groups=2, given=given).items()}
    assert_same(SetCriterion()(outputs, targets), expected, [last, noisy])
    meta["dn_num_group"] = 3
    with pytest.raises(ValueError, match="each of the 3 groups"):
        SetCriterion()(outputs, targets)


@only_routes("native", "triton-gpu")
def test_schedules_sizes_and_the_running_mean(route):
    outputs, targets = layer(device=route.device), targets_of(device=route.device)
    scheduled = SetCriterion(kind="nwd", constant=(10, 50))
    with pytest.raises(RuntimeError, match="constant needs set_progress"):
        scheduled(outputs, targets, SIZE)
    scheduled.set_progress(0.25)
    with pytest.raises(ValueError, match=r"nwd .* image_size="):
        scheduled(outputs, targets)
    for size in (SIZE, torch.tensor([SIZE] * 3, device=route.device)):
        assert_same(scheduled(outputs, targets, size), plain(outputs, targets, kind="nwd", constant=20), [outputs])
    expected = plain(outputs, targets, kind="mpdiou", image_diagonal=math.hypot(*SIZE))
    assert_same(SetCriterion(kind="mpdiou")(outputs, targets, SIZE), expected, [outputs])

    wise, resumed = SetCriterion(kind="wiou_v3"), SetCriterion(kind="wiou_v3")
    wise(outputs, targets)
    mean = 0.99 + 0.01 * plain(outputs, targets, kind="iou")["loss_giou"].item() / 2 * 17 / 15  # 15 objects are matched
    wise.eval()(outputs, targets)
    resumed.load_state_dict(copy.deepcopy(wise).state_dict())
    assert resumed.running_mean.item() == pytest.approx(mean, abs=1e-6) and not SetCriterion().state_dict()


@only_routes("native", "triton-gpu")
@pytest.mark.filterwarnings("ignore:.*plain PyTorch")
def test_a_statistic_of_the_batch_sees_only_the_matched_queries(route):
    outputs, targets = layer(device=route.device), targets_of(device=route.device)
    found = SetCriterion(kind=lambda pair: kinds.iou(pair) * kinds.iou(pair).detach().mean())(outputs, targets)
    total = plain(outputs, targets, kind="iou")["loss_giou"].item()
    assert found["loss_giou"].item() == pytest.approx(total * total / 2 * 17 / 15, rel=1e-5)


def test_mistakes_are_named():
    for options, cause in [
        ({"class_loss": "vfl"}, "class_loss must be"),
        ({"class_loss": "softmax", "class_gamma": 2}, "no class_gamma"),
        ({"class_loss": "bce", "class_alpha": 0.5}, "class_alpha"),
        ({"class_alpha": 2}, "class_alpha must be"),
        ({"gains": (1, 2)}, "gains must be three"),
        ({"costs": (1, math.nan, 2)}, "each of costs"),
        ({"groups": 0}, "groups must be"),
        ({"constant": 3}, "giou has no setting constant"),
        ({"match_with": "wiou_v3"}, "no score"),
        ({"image_size": (0, 4)}, "image_size must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            SetCriterion(**options)
    with pytest.raises(AttributeError, match="constant cannot be assigned"):
        SetCriterion(kind="nwd").constant = 3
    targets = targets_of()
    targets[2]["labels"][5] = 3
    for options, more, cause in [
        ({}, {"interm_outputs": layer()}, "'interm_outputs' would not be scored"),
        ({}, {"aux_outputs": [layer(classes=5)]}, "'_aux_0' has pred_logits of shape"),
        ({"groups": 5}, {}, "12 queries .* 5 groups"),
        ({"class_loss": "softmax"}, {}, "image 2 .* class 3: .* 0 to 2"),
    ]:
        with pytest.raises(ValueError, match=cause):
            SetCriterion(**options)(layer() | more, targets)


@pytest.mark.parametrize("options", [{}, {"class_loss": "softmax"}, {"match_with": "nwd", "image_size": 640}])
def test_on_a_gpu_it_syncs_once_and_neither_sorts_nor_scatters(emulator, options):
    outputs, targets, criterion = layer(device="cuda"), targets_of(device="cuda"), SetCriterion(**options)
    other = layer(21, device="cuda")

    def step():
        sum(criterion(outputs | {"aux_outputs": [outputs, other]}, targets).values()).backward()

    assert count(step).syncs == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = {event.name for event in profile.events()}
    assert "aten::index" in names
    assert not [name for name in names for word in ("put", "index_add", "scatter", "sort", "cdist") if word in name]


@pytest.mark.gpu
def test_wrong_costs_are_not_used(monkeypatch, untried):
    from smoothciou_kernels.detection.queries import kernels

    right, outputs, targets = kernels.costs_of, layer(device="cuda"), targets_of(device="cuda")
    monkeypatch.setattr(kernels, "costs_of", lambda logits, *others: right(-logits, *others))
    with pytest.warns(RuntimeWarning, match="matching costs"):
        assert_same(SetCriterion()(outputs, targets), plain(outputs, targets), [outputs])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("class_loss", "half"), [("softmax", "pred_logits"), ("varifocal", "pred_boxes"), ("varifocal", "boxes")]
)
def test_in_mixed_precision_only_verified_variants_run(class_loss, half, monkeypatch, untried):
    from smoothciou_kernels.core.backends.triton.launcher import Launcher

    launch, dtypes = Launcher.launch, {True: set(), False: set()}

    def spy(self, index, blocks, warps, tensors, *others):
        if self.function.__name__.startswith(("cost", "focal", "assignment")):
            key = self, *(getattr(tensor, "dtype", None) for tensor in tensors)
            dtypes[threading.current_thread().name == "smoothciou verification"].add(key)
        return launch(self, index, blocks, warps, tensors, *others)

    monkeypatch.setattr(Launcher, "launch", spy)
    outputs, targets = layer(device="cuda"), targets_of(device="cuda")
    for part in (outputs, *targets):
        part |= {half: part[half].half()} if half in part else {}
    with torch.autocast("cuda"):
        found = SetCriterion(class_loss, backend="triton")(outputs, targets)
    torch.testing.assert_close(
        found, plain(outputs, targets, class_loss), rtol=2e-3, atol=0, check_dtype=False, check_device=False
    )
    assert dtypes[False] and dtypes[False] <= dtypes[True]
