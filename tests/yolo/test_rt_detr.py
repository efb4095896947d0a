"""Ultralytics' RT-DETR."""

import copy
import json
import pkgutil
import zipfile
from pathlib import Path

import pytest
import torch

from smoothciou_kernels import box_loss, kinds

from ..detection.helpers import assert_close_to_largest
from ..routes import GPU, only_routes
from .helpers import TINY, as_words, interrupt, logged

pytest.importorskip("ultralytics")
import ultralytics
from ultralytics import RTDETR, YOLO
from ultralytics.cfg import get_cfg
from ultralytics.models.utils import loss, ops
from ultralytics.nn.tasks import RTDETRDetectionModel

from smoothciou_kernels._adapters.scanner import Library
from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import make_criterion, patch
from smoothciou_kernels.yolo.criterion import detr
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.patching import keep_stock
from smoothciou_kernels.yolo.training.record import read_record

DETR = str(Path(TINY).with_name("tiny-rtdetr.yaml"))


@pytest.fixture
def network():
    torch.manual_seed(0)
    model = RTDETRDetectionModel(DETR, nc=3, verbose=False)
    model.args, model.nc = get_cfg(overrides={"imgsz": 64}), 3
    return model


def inputs_of(network, counts, size=1.0, device="cpu"):
    """What the network passes to its criterion. The predictions are leaves, with noise so that they do not tie."""
    images = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    boxes = (0.2 + 0.4 * torch.rand(len(images), 4)) * torch.tensor([1, 1, size, size])
    batch = {"batch_idx": images, "cls": torch.arange(len(images)) % 3, "bboxes": boxes}
    found, recorder = [], copy.copy(network)
    vars(recorder)["criterion"] = lambda *given, **named: found.append((*given, named)) or 1 / 0
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        recorder.loss(batch | {"img": torch.rand(len(counts), 3, 64, 64)})
    (preds, targets, named), leaves = found[0], []

    def leaf(values):
        leaves.append((values * torch.empty_like(values).uniform_(0.7, 1.3)).to(device).requires_grad_())
        return leaves[-1]

    preds = tuple(map(leaf, preds))
    named = {name: leaf(value) if torch.is_tensor(value) else value for name, value in named.items()}
    return preds, {name: v.to(device) if torch.is_tensor(v) else v for name, v in targets.items()}, named, leaves


def results(criterion, inputs):
    preds, targets, named, leaves = inputs
    losses = criterion(preds, targets, **named)
    return losses, torch.autograd.grad(sum(losses.values()), leaves, materialize_grads=True)


def assert_same(ours, stock, inputs):
    (found, found_grads), (expected, expected_grads) = results(ours, inputs), results(stock, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    for pair in zip(found_grads, expected_grads, strict=True):
        assert_close_to_largest(*pair)


BATCHES = {
    "usual": ([2, 3], 1),
    "an empty image": ([0, 3, 0], 1),
    "an empty batch": ([0, 0], 1),
    "more objects than queries": ([15, 1], 1),
    "more objects than denoising queries": ([103, 1], 1),
    "tiny objects": ([2, 3], 0.02),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", BATCHES)
def test_giou_gives_stock_s_losses_and_gradients(name, training, network):
    inputs = inputs_of(network.train(training), *BATCHES[name])
    assert (inputs[2]["dn_meta"] is not None) == (training and name != "an empty batch")
    assert_same(make_criterion(network, kind="giou"), network.init_criterion(), inputs)


@pytest.mark.parametrize("counts", [[2, 0], [0, 0]])
@only_routes(*GPU)
def test_on_a_gpu_too(route, counts, network):
    inputs = inputs_of(network, counts, device=route.device)
    ours = make_criterion(network.to(route.device), kind="giou", backend=route.backend)
    assert_same(ours, network.init_criterion(), inputs)


def test_a_kind_replaces_giou_in_pixels_and_match_with_replaces_the_cost(network, monkeypatch):
    ours = make_criterion(network, kind="nwd", constant=(9, 3), match_with="nwd", match_constant=2.0)
    ours.set_epoch(1, 3)
    inputs, stock, iou = inputs_of(network, [4, 3]), network.init_criterion(), loss.bbox_iou
    found, _ = results(ours, inputs)
    other_matches, _ = results(make_criterion(network, kind="nwd", constant=6), inputs)
    assert found["loss_bbox_aux"] != other_matches["loss_bbox_aux"]

    def similarity(constant):
        def score(pred, target, xywh, GIoU=False):
            options = {"box_format": "cxcywh", "kind": "nwd", "constant": constant, "reduction": "none"}
            return 1 - box_loss(64 * pred, 64 * target, **options)[..., None] if GIoU else iou(pred, target)

        return score

    monkeypatch.setattr(loss, "bbox_iou", similarity(6))
    monkeypatch.setattr(ops, "bbox_iou", similarity(2))
    torch.testing.assert_close(found, results(stock, inputs)[0], rtol=1e-5, atol=1e-6)
    with pytest.raises(UnsupportedError, match="modified"):
        results(ours, inputs)


@pytest.mark.parametrize("kind", ["wiou_v3", "mpdiou"])
def test_a_kind_s_inputs_are_filled_in_and_an_empty_batch_keeps_the_boxes_in_the_graph(kind, network):
    ours = make_criterion(network, kind=kind, match_with="mpdiou")
    preds, targets, named, leaves = inputs_of(network, [0, 0])
    assert all(
        grad.isfinite().all() for grad in torch.autograd.grad(sum(ours(preds, targets, **named).values()), leaves)
    )
    assert ours.running_mean == 1
    inputs = inputs_of(network, [2, 3])
    assert results(ours, inputs)[0]["loss_giou"] > 0
    mean = ours.running_mean.item()
    with torch.no_grad():
        ours(*inputs[:2], **inputs[2])
    assert ours.running_mean == mean and (0.99 <= mean < 1) == (kind == "wiou_v3")


def test_a_nan_reaches_the_loss_so_that_ultralytics_can_recover(network):
    inputs = inputs_of(network, [2, 3])
    inputs[0][0].data[-1] = torch.nan
    assert sum(results(make_criterion(network), inputs)[0].values()).isnan()


EDITS = {
    "loss_gain": lambda criterion: criterion.loss_gain.update(giou=3, bbox=1),
    "aux_loss": lambda criterion: setattr(criterion, "aux_loss", False),
    "matcher.cost_gain": lambda criterion: criterion.matcher.cost_gain.update(bbox=0, giou=0),
    "vfl.gamma": lambda criterion: setattr(criterion.vfl, "gamma", 2.0),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_number_is_used_and_recorded(name, network):
    ours, stock = make_criterion(network, kind="giou"), network.init_criterion()
    EDITS[name](ours), EDITS[name](stock)
    assert_same(ours, stock, inputs_of(network, [2, 3]))
    assert ours.state_dict()["edits"] == [f"{name} is the user's"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda criterion: setattr(criterion, "vfl", None),
        lambda criterion: setattr(criterion, "use_uni_match", True),
        lambda criterion: setattr(criterion, "_get_loss_bbox", lambda *_: {}),
        lambda criterion: criterion.matcher.register_forward_hook(print),
    ],
)
def test_any_other_edit_is_refused(edit, network):
    edit(ours := make_criterion(network))
    with pytest.raises(UnsupportedError, match="modified"):
        results(ours, inputs_of(network, [1, 1]))


@pytest.mark.parametrize("place", ["models.utils.ops.linear_sum_assignment", "utils.ops._assignment_solver"])
def test_a_replaced_solver_is_refused_before_and_after(place, network, monkeypatch):
    if not hasattr(pkgutil.resolve_name(f"ultralytics.{place}".rpartition(".")[0]), name := place.rpartition(".")[2]):
        pytest.skip("this release has no such solver")
    ours, inputs = make_criterion(network), inputs_of(network, [1, 1])
    monkeypatch.setattr(f"ultralytics.{place}", lambda costs: ([0], [0]))
    for attempt in (lambda: results(ours, inputs), lambda: make_criterion(network)):
        with pytest.raises(UnsupportedError, match=f"modified.*{name}"):
            attempt()


@only_routes("native", "triton-gpu")
def test_objects_of_a_few_pixels_get_stock_s_queries(route, network):
    """Stock's epsilon is a tenth of their area."""
    truth = torch.cat((0.1 + 0.8 * torch.rand(40, 2), (1 + 4 * torch.rand(40, 2)) / 640), 1)
    near, (shift, stretch) = truth.view(4, 10, 4).repeat(1, 6, 1), 0.3 * torch.randn(2, 7, 4, 60, 2)
    boxes = torch.cat((near[..., :2] + near[..., 2:] * shift, near[..., 2:] * stretch.exp()), -1)
    boxes, logits = route.tensor(boxes, grad=True), route.tensor(0.1 * torch.randn(7, 4, 60, 3) - 1)
    batch = {"cls": (torch.arange(40) % 3).to(route.device), "bboxes": route.tensor(truth), "gt_groups": [10] * 4}
    criteria = make_criterion(network.to(route.device), kind="giou"), network.init_criterion()
    grads = (torch.autograd.grad(sum(criterion((boxes, logits), batch).values()), boxes)[0] for criterion in criteria)
    assert torch.equal(*(grad.any(-1) for grad in grads))


@only_routes("native", "triton-gpu")
def test_a_class_out_of_range_is_named(route, network):
    inputs = inputs_of(network, [2, 3], device=route.device)
    inputs[1]["cls"][4] = 3
    with pytest.raises(ValueError, match=r"(?=.*image 1 )(?=.*0 to 2)"):
        results(make_criterion(network.to(route.device)), inputs)


def test_a_fork_needs_a_scope_and_must_agree(network, monkeypatch):
    monkeypatch.setattr(Library, "is_published", lambda _, file: not file.endswith("ops.py"))
    monkeypatch.setattr(detr, "ULTRALYTICS", Library("ultralytics"))  # which remembers no verdict
    with pytest.raises(UnsupportedError, match=r"ops\.py.*scope='criterion'"):
        make_criterion(network)
    assert make_criterion(network, scope="criterion").fused
    monkeypatch.setattr(loss.F, "l1_loss", loss.F.mse_loss)
    with pytest.raises(UnsupportedError, match="loss_bbox"):
        make_criterion(network, scope="criterion")


@pytest.mark.parametrize(
    "options",
    [{"class_loss": "focal"}, {"contrast_below": 0.1}, {"scope": "box"}, {"assign_with": "nwd"}, {"assign_top_k": 3}],
)
def test_an_option_for_yolo_is_refused(options):
    with pytest.raises(UnsupportedError, match=f"RT-DETR.*{next(iter(options))}"):
        patch(RTDETR(DETR), **options)


@pytest.mark.slow
def test_giou_trains_as_stock_does_and_resumes_without_us(arguments, tmp_path):
    RTDETR(DETR).train(**arguments | {"name": "stock"})
    last = interrupt(patch(RTDETR(DETR), kind="giou"), **arguments)
    for column in (f"{split}/{term}_loss" for split in ("train", "val") for term in ("giou", "cls", "l1")):
        assert logged(tmp_path / "run", column) == pytest.approx(logged(tmp_path / "stock", column)[:1], rel=1e-3)
    interrupt(keep_stock(RTDETR(last)), resume=True)
    RTDETR(last).train(resume=True)
    assert logged(tmp_path / "run", "epoch") == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ciou", "wiou_v3"])
def test_another_kind_resumes_only_with_us_and_its_checkpoints_open_without_us(kind, arguments, tmp_path):
    last = interrupt(patch(RTDETR(DETR), kind=kind, match_with="diou"), **arguments)
    with zipfile.ZipFile(last) as archive:
        assert not any(b"smoothciou_kernels." in archive.read(name) for name in archive.namelist())
    with pytest.raises((TypeError, FileNotFoundError)):
        RTDETR(last).train(resume=True)
    first = read_record(last).state["running_means"]
    main(["train", f"model={last}", "resume"])
    record = read_record(last)
    assert (record.loss["kind"], record.loss["match_with"], record.resumed_at) == (kind, "diou", [1])
    assert (record.state["running_means"] < first < [1]) == (kind == "wiou_v3")
    assert len(YOLO(last).predict(tmp_path / "data" / "images", conf=0)[0].boxes)


@pytest.mark.slow
def test_a_local_match_with_resumes_when_it_is_passed_again(arguments):
    @kinds.ranks
    def nearer(pair):
        return kinds.diou(pair)

    last = interrupt(patch(RTDETR(DETR), kind="giou", match_with=nearer), **arguments)
    patch(RTDETR(last), kind="giou", match_with=nearer).train(resume=True)
    assert read_record(last).resumed_at == [1]


@pytest.mark.slow
def test_the_commands(arguments, tmp_path, capsys):
    main(["train", f"model={DETR}", "kind=siou", *as_words(arguments | {"epochs": 1})])
    assert read_record(tmp_path / "run" / "weights" / "last.pt").loss["kind"] == "siou"
    main(
        ["bench", f"model={DETR}", f"data={arguments['data']}", "imgsz=64", "batch=4", "nbs=4", "steps=2", "kind=giou"]
    )
    output = capsys.readouterr().out
    assert "ours: giou; whole criterion" in output and "criterion, forward and back" in output


@pytest.mark.slow
@pytest.mark.skipif(ultralytics.__version__.startswith("8.3"), reason="compare needs 8.4")
def test_compare_takes_giou_as_the_baseline(arguments, tmp_path):
    given = as_words({name: value for name, value in arguments.items() if name != "name"} | {"epochs": 1, "seeds": 1})
    with pytest.raises(SystemExit, match="class_loss"):
        main(["compare", f"model={DETR}", "loss=stock", "loss=giou,class_loss=focal", *given])
    assert not list(tmp_path.rglob("*.pt"))
    main(["compare", f"model={DETR}", *given])
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report["slices"][0]["losses"]) == list(report["soft_nms"]) == ["giou", "smooth_ciou,diagonal=enclosing"]


@pytest.mark.skipif(ultralytics.__version__.startswith("8.3"), reason="compare needs 8.4")
def test_compare_applies_soft_nms_to_the_detections():
    from smoothciou_kernels.compare.scoring.detections import _softened

    rows = torch.tensor([[0, 0, 4, 4, 0.9, 0], [0, 0, 4, 2, 0.8, 0], [0, 0, 4, 4, 0.7, 1], [0, 0, 4, 4, 0.3, 0]])
    expected = rows[[0, 2, 1]]
    expected[2, 4] *= torch.tensor(-0.5).exp()
    torch.testing.assert_close(_softened(rows, {"conf": 0.1}), expected)
    assert _softened(rows[:0], {"conf": 0.1}).shape == (0, 6)
