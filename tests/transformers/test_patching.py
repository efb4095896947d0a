# ruff: noqa: E402
import copy
import math
import subprocess
import sys
from functools import partial, wraps

import pytest
import torch

transformers = pytest.importorskip("transformers")

from scipy.optimize import linear_sum_assignment
from transformers.loss import loss_for_object_detection as theirs
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher
from transformers.loss.loss_for_object_detection import HungarianMatcher
from transformers.loss.loss_utils import LOSS_MAPPING

from bench import frameworks
from bench.counting import count
from smoothciou_kernels import kinds
from smoothciou_kernels._adapters.scanner import Library
from smoothciou_kernels.detection.queries.families import FAMILIES
from smoothciou_kernels.detection.queries.matcher import Costs, match
from smoothciou_kernels.detection.queries.objects import gather_objects
from smoothciou_kernels.transformers import ScheduleCallback, patch, patching, set_progress

from ..adapters.helpers import assert_near, eager_rows, gradients, reopened_without_us, through_a_file
from .helpers import NAMES, batch, run, tiny

# A model that kept its stock loss would pass every comparison with its twin.
pytestmark = pytest.mark.filterwarnings("error:The loss of this")


def assert_twins(stock, ours, inputs, tolerance=1e-5, gradient_tolerance=1e-4):
    expected, found = run(stock, inputs), run(ours, inputs)
    # In half precision D-FINE's own backward pass magnifies a last bit, by a factor that depends on the CPU.
    stops_early = torch.is_autocast_enabled("cpu") and stock.config.model_type in ("d_fine", "deimv2")
    assert list(found.loss_dict) == list(expected.loss_dict)
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=1e-6, check_dtype=False)
    close(found.loss_dict, expected.loss_dict)
    close(found.loss, expected.loss)
    close(found.auxiliary_outputs, expected.auxiliary_outputs)
    with torch.autocast("cpu", enabled=False):
        if not stops_early:
            assert_near(gradients(ours, found.loss), gradients(stock, expected.loss), gradient_tolerance)
            return
        for name in ("intermediate_logits", "intermediate_reference_points", "enc_topk_logits", "enc_topk_bboxes"):
            grads = (torch.autograd.grad(x.loss, x[name], retain_graph=True)[0] for x in (found, expected))
            assert_near(*grads, gradient_tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_losses_and_gradients_are_stocks(name):
    stock, ours = tiny(name), patch(tiny(name))
    for counts in ((3, 0, 14, 1), (0, 0)):
        assert_twins(stock, ours, batch(counts))
    assert_twins(stock.eval(), ours.eval(), batch((2, 10)))
    for model in (stock.train(), ours.train()):
        # On a CPU stock computes D-FINE's two terms in bfloat16. test_families.py compares ours with float32.
        model.config.update({"weight_loss_fgl": 0.0, "weight_loss_ddf": 0.0})
    with torch.autocast("cpu", torch.bfloat16):  # stock rounds its class loss on the way, and ours does not
        # LW-DETR's also takes the logarithm of a rounded 1 - p
        assert_twins(
            stock, ours, batch(), 2e-2 if name in ("lw_detr", "rf_detr") else 4e-3, 4e-2 if name == "d_fine" else 2e-2
        )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("detr", {"auxiliary_loss": False, "eos_coefficient": 0.4, "giou_loss_coefficient": 7, "class_cost": 9}),
        ("deformable_detr", {"focal_alpha": -1.0, "bbox_loss_coefficient": 1, "bbox_cost": 0}),
        ("rt_detr", {"auxiliary_loss": False, "use_focal_loss": False, "weight_loss_vfl": 3.0}),
        ("rt_detr", {"matcher_alpha": 0.6, "matcher_gamma": 1.0, "focal_loss_gamma": 1.5, "focal_loss_alpha": 0.3}),
        ("lw_detr", {"auxiliary_loss": False, "class_loss_coefficient": 3, "focal_alpha": 0.6}),
        ("d_fine", {"auxiliary_loss": False}),
        ("d_fine", {"up": 0.1, "reg_scale": 8.0, "weight_loss_fgl": 2.0, "weight_loss_ddf": 0.3}),
        ("deimv2", {"use_dense_one_to_one": False, "mal_alpha": 0.4, "focal_loss_gamma": 1.5}),
        ("deimv2", {"auxiliary_loss": False}),
    ],
)
def test_the_config_is_read_at_every_step(name, changes):
    stock, ours = tiny(name), patch(tiny(name))
    for model in (stock, ours):
        model.config.update(changes)
    assert_twins(stock, ours, batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("focal", [None, (0.25, 2.0)])
def test_the_matches_are_stocks(focal, dtype):
    labels, (layers, queries) = batch((7, 0, 130, 100, 1))["labels"], (2, 100)
    labels[0] = {name: values[[0, 0, 1, 2]] for name, values in labels[0].items()}  # a tie
    logits = (3 * torch.randn(layers, len(labels), queries, 4)).to(dtype)
    boxes = (0.05 + 0.6 * torch.rand(layers, len(labels), queries, 4)).to(dtype)
    logits[0, 0, 0] = math.nan
    matcher = (DeformableDetrHungarianMatcher if focal else HungarianMatcher)(2, 5, 3)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        objects = gather_objects(labels, "class_labels", logits[0])
        found = match(logits, boxes, objects, Costs(2, 5, 3, focal), FAMILIES["ForObjectDetectionLoss"], "auto")
        for layer in range(layers):
            expected = matcher({"logits": logits[layer], "pred_boxes": boxes[layer]}, labels)
            for owners, first, (rows, own) in zip(found[layer], objects.starts, expected, strict=True):
                assert torch.equal(owners, torch.full_like(owners, -1).index_put((rows,), own + first))


@pytest.mark.parametrize(
    ("options", "autocast"), [({}, False), ({}, True), ({"kind": "wiou_v3", "match_with": "nwd"}, False)]
)
def test_on_a_gpu_detr_takes_few_launches_and_one_sync(emulator, options, autocast):
    model = patch(tiny("detr", decoder_layers=6), **options).cuda()
    stock, ours = model.loss_function.stock, model.loss_function
    labels = [label | {"size": torch.tensor([64, 96])} for label in batch((3, 0, 14, 1) * 4)["labels"]]
    labels = [{name: value.cuda() for name, value in label.items()} for label in labels]
    dtype = torch.bfloat16 if autocast else torch.float32
    given = [
        torch.rand(*layers, 16, 10, 4).add(0.1).to("cuda", dtype).requires_grad_() for layers in ((), (), (6,), (6,))
    ]

    def step(loss):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            total = loss(given[0], labels, given[0].device, given[1], model.config, *given[2:])[0]
        return total.detach(), *torch.autograd.grad(total, given)

    before = emulator.launches
    launches, syncs, *_ = count(partial(step, ours))
    assert launches <= 150 and syncs == 1 and emulator.launches > before
    if not options:
        for found, expected in zip(step(ours), step(stock), strict=True):
            assert_near(found, expected, 2e-2 if autocast else 1e-5)


def matched_rows(outputs, labels):
    """The last layer's pairs, by stock's matcher."""
    matches = HungarianMatcher(1, 5, 2)({"logits": outputs.logits, "pred_boxes": outputs.pred_boxes}, labels)
    return [(outputs.pred_boxes[i, rows], labels[i]["boxes"][own]) for i, (rows, own) in enumerate(matches)]


def expected_loss(outputs, labels, sizes, kind, **settings):
    scales = [torch.tensor([width, height] * 2) for height, width in sizes]
    pairs = zip(matched_rows(outputs, labels), scales, strict=True)
    rows = torch.cat([eager_rows(pred * s, target * s, kind, "cxcywh", **settings) for (pred, target), s in pairs])
    return rows, rows.sum().float() / sum(len(label["boxes"]) for label in labels)


def wider(pair, image_diagonal, gain=1.0):
    return kinds.diou(pair) + gain * (pair.w - pair.target_w) ** 2 / image_diagonal**2


def test_every_kind_gets_pixels_and_changes_only_its_term():
    model, inputs, sizes = tiny("detr", auxiliary_loss=False), batch(), [(64, 96)] * 4
    stock = run(model, inputs)
    mean = 0.99 + 0.01 * expected_loss(stock, inputs["labels"], sizes, "iou")[0].mean().item()
    filled = {
        "smooth_ciou": {"diagonal": "enclosing"},
        "mpdiou": {"image_diagonal": math.hypot(64, 96)},
        "wiou_v3": {"running_mean": mean},
    }
    for kind in kinds.KINDS:
        found = run(patch(model, kind.upper()), inputs)
        _, expected = expected_loss(found, inputs["labels"], sizes, kind, **filled.get(kind, {}))
        torch.testing.assert_close(found.loss_dict, stock.loss_dict | {"loss_giou": expected}, msg=kind)
        torch.testing.assert_close(
            *(torch.autograd.grad(x, found.pred_boxes)[0] for x in (found.loss_dict["loss_giou"], expected)), msg=kind
        )
    own, diou = (run(patch(model, **how), inputs).loss for how in ({"kind": wider, "gain": 2}, {"kind": "diou"}))
    gaps = torch.cat([96 * (pred - target)[:, 2] for pred, target in matched_rows(stock, inputs["labels"])])
    torch.testing.assert_close(own - diou, 2 * 2 * gaps.square().sum() / (64**2 + 96**2) / 18)
    torch.testing.assert_close(run(patch(model), inputs).loss, stock.loss)


@pytest.mark.parametrize("told_by", ["pixel_mask", "size"])
def test_a_padded_image_has_its_own_size(told_by):
    inputs, sizes = batch((2, 3)), [(64, 40), (30, 96)]
    inputs["pixel_mask"] = torch.ones(2, 64, 96, dtype=torch.int64)
    for mask, label, (height, width) in zip(inputs["pixel_mask"], inputs["labels"], sizes, strict=True):
        if told_by == "size":
            label["size"] = torch.tensor([height, width])
        else:
            mask[height:], mask[:, width:] = 0, 0
    found = patch(tiny("detr"), "nwd", constant=30).forward(**inputs)
    _, expected = expected_loss(found, inputs["labels"], sizes, "nwd", constant=30)
    torch.testing.assert_close(found.loss_dict["loss_giou"], expected)


def mean_of(model):
    return model.loss_function.ours.term.running_mean.item()


def test_the_running_mean_moves_only_in_training_and_is_saved_outside_the_weights(tmp_path):
    model = patch(tiny("detr"), "wiou_v3")
    (run(model, batch()).loss + run(model, batch(seed=1)).loss).backward()
    moved = mean_of(model)
    run(model, batch((0, 0)))
    run(model.eval(), batch())
    assert mean_of(model) == mean_of(patch(model, "wiou_v3", alpha=1.7)) == moved < 1

    weights, resumed = through_a_file(model.state_dict()), patch(tiny("detr"), "wiou_v3")
    tiny("detr").load_state_dict(weights, strict=True)
    resumed.load_state_dict(weights)
    assert mean_of(resumed) == moved
    with pytest.warns(UserWarning, match="no running mean"):
        resumed.load_state_dict(dict(weights))

    model.save_pretrained(tmp_path)
    reopened = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path)
    torch.testing.assert_close(reopened.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert mean_of(patch(reopened, "wiou_v3")) == moved
    assert mean_of(patch(reopened, "wiou_v3", running_mean=0.5)) == 0.5


def train(model, folder, resume=None, callbacks=None):
    inputs = batch((3, 0, 14, 1, 2, 5, 4, 1))
    data = [{"pixel_values": x, "labels": y} for x, y in zip(*inputs.values(), strict=True)]

    def collate(rows):
        return {"pixel_values": torch.stack([r["pixel_values"] for r in rows]), "labels": [r["labels"] for r in rows]}

    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=4, save_steps=2, logging_steps=1, optim="sgd",
        learning_rate=0.01, use_cpu=True, disable_tqdm=True, prediction_loss_only=True, eval_strategy="steps",
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, collate, data, data[:2], callbacks=callbacks)
    trainer.train(resume)
    return [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history[:-1]]


def test_twins_stay_together_in_trainer(tmp_path):
    pytest.importorskip("accelerate")
    stock, ours = tiny("detr"), patch(tiny("detr"))
    expected = train(stock, tmp_path / "stock")
    assert len(expected) == 8 and train(ours, tmp_path / "ours") == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    for file in ("config.json", "model.safetensors"):
        assert len({(tmp_path / twin / "checkpoint-4" / file).stat().st_size for twin in ("stock", "ours")}) == 1


def test_trainer_resumes_the_running_mean(tmp_path):
    pytest.importorskip("accelerate")
    whole, resumed = patch(tiny("detr"), "wiou_v3"), patch(tiny("detr"), "wiou_v3")
    train(whole, tmp_path / "whole")
    train(resumed, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert mean_of(resumed) == pytest.approx(mean_of(whole), abs=1e-6) and mean_of(whole) < 0.999


RANK = """
import sys, torch, accelerate
from smoothciou_kernels.transformers import patch
from tests.transformers.helpers import batch, run, tiny

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
assert accelerate.PartialState(cpu=True).num_processes == 2
inputs = batch([(9, 4), (0, 0)][rank])
expected, found = (run(model, inputs).loss_dict for model in (tiny("detr"), patch(tiny("detr"), "giou")))
torch.testing.assert_close(found, expected)
expected, found = (run(model, inputs).loss_dict for model in (tiny("lw_detr"), patch(tiny("lw_detr"), "giou")))
torch.testing.assert_close(found, expected)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_several_processes_share_stocks_divisor(tmp_path, monkeypatch, request):
    pytest.importorskip("accelerate")
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    ranks = []
    for rank in "01":
        for name in ("RANK", "LOCAL_RANK"):
            monkeypatch.setenv(name, rank)
        command = [sys.executable, "-c", RANK, rank, (tmp_path / "meeting").as_uri()]
        ranks.append(subprocess.Popen(command, cwd=request.config.rootpath))
        request.addfinalizer(ranks[-1].kill)
    assert [rank.wait(300) for rank in ranks] == [0, 0]


def test_only_this_model_changes_and_its_pickle_is_stock():
    before = run(tiny("detr"), batch()).loss
    model, other = tiny("detr"), tiny("detr")
    state = torch.get_rng_state()
    assert patch(model, "siou") is model and torch.equal(state, torch.get_rng_state())
    twin, ours = copy.deepcopy(model), run(model, batch()).loss
    assert run(other, batch()).loss == before != ours
    with pytest.warns(UserWarning, match=r"stock.*siou"):
        assert run(reopened_without_us(model), batch()).loss == before
    patch(model, "iou")
    assert run(twin, batch()).loss == ours


def test_another_loss_than_ours_is_kept_or_refused():
    model = tiny("detr")
    stock = model.loss_function

    def doubled(*arguments):
        total, *others = stock(*arguments)
        return 2 * total, *others

    model.loss_function = doubled
    with pytest.raises(RuntimeError, match=r"differs.*ciou"):
        patch(model, "ciou")
    assert model.loss_function is doubled
    with pytest.warns(UserWarning, match="differs"):
        patch(model)
    assert run(model, batch()).loss == 2 * run(tiny("detr"), batch()).loss


def test_mistakes_are_named():
    model = tiny("detr")
    for other in (model.model, transformers.DetrForSegmentation.__new__(transformers.DetrForSegmentation)):
        with pytest.raises(TypeError, match=f"cannot patch {type(other).__name__}"):
            patch(other)
    for options, cause in [
        ({"lambda_dist": 2}, "giou has no setting lambda_dist"),
        ({"kind": "nwd", "constant": -1}, "constant must be"),
        ({"kind": "wiou_v3", "running_mean": 0}, "running_mean must be"),
        ({"kind": "none"}, "kind must be"),
        ({"match_with": "wiou_v3"}, "wiou_v3.*score.*nwd"),
        ({"match_with": "nwd", "match_constant": -1}, "constant must be"),
        ({"match_with": "nwd", "constant": 9}, "giou has no setting constant"),
        ({"match_constant": 9}, "match_constant is a setting of match_with"),
        ({"kind": "nwd", "constant": (1, 2, 3)}, "pair"),
        ({"backend": "gpu"}, "backend must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            patch(model, **options)
    patch(model)
    inverted, short, diverged, unlabelled = (batch() for _ in range(4))
    inverted["labels"][2]["boxes"][0, 3] = -0.1
    short["labels"][0]["boxes"] = short["labels"][0]["boxes"][:2]
    diverged["pixel_values"][1] = math.nan
    del unlabelled["labels"][0]
    for inputs, cause in [
        (inverted, "image 2 .* negative"),
        (short, "image 0 .* shape"),
        (diverged, "NaN"),
        (unlabelled, "labels for 3"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(model, inputs)


@pytest.mark.parametrize("value", [-1, 3])
def test_a_class_out_of_range_is_named(value):
    inputs = batch()
    inputs["labels"][3]["class_labels"][0] = value
    with pytest.raises(ValueError, match=f"image 3 .* of class {value}: .* from 0 to 2"):
        run(patch(tiny("deformable_detr")), inputs)


def tripled_for_small_objects(loss):
    """The sample batch has none."""

    @wraps(loss)
    def edited(logits, labels, *rest, **named):
        total, *others = loss(logits, labels, *rest, **named)
        return total * (3 if any((label["boxes"] < 0.15).any() for label in labels) else 1), *others

    return edited


def with_a_weight(self, *arguments, plain=theirs.ImageLoss.__init__, **options):
    plain(self, *arguments, **options)
    self.empty_weight[1] = 20.0


EDITS = {
    "mapping": lambda patcher, model: patcher.setitem(
        LOSS_MAPPING, model.loss_type, tripled_for_small_objects(theirs.ForObjectDetectionLoss)
    ),
    "constructor": lambda patcher, _: patcher.setattr(theirs.ImageLoss, "__init__", with_a_weight),
    "helper": lambda patcher, _: patcher.setattr(theirs, "generalized_box_iou", lambda *x: theirs.box_iou(*x)[0]),
    "solver": lambda patcher, _: patcher.setattr(
        theirs, "linear_sum_assignment", partial(linear_sum_assignment, maximize=True)
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_used_or_refused_before_and_after_patch(name, monkeypatch):
    stock, kept, refused = tiny("yolos"), patch(tiny("yolos")), patch(tiny("yolos"), "ciou")
    before = run(kept, batch()).loss
    EDITS[name](monkeypatch, stock)
    for make in (lambda: kept, lambda: patch(tiny("yolos"))):
        with pytest.warns(UserWarning, match="keeps its own loss"):
            assert run(make(), batch()).loss == run(stock, batch()).loss != before
    for attempt in (partial(run, refused, batch()), partial(patch, stock, "ciou", trust_source=True)):
        with pytest.raises(RuntimeError, match="cannot train with ciou"):
            attempt()
    monkeypatch.undo()
    assert run(kept, batch()).loss == before and run(refused, batch()).loss != before


def test_source_that_is_not_a_release_needs_trust(monkeypatch):
    monkeypatch.setattr(patching, "_TRANSFORMERS", Library("transformers", releases={transformers.__version__: ()}))
    with pytest.raises(RuntimeError, match=r"ImageLoss\.forward.*trust_source=True"):
        patch(tiny("yolos"), "ciou")
    assert run(patch(tiny("yolos"), "ciou", trust_source=True), batch()).loss != run(tiny("yolos"), batch()).loss


@pytest.mark.filterwarnings("error:These weights have no running mean")
def test_a_peft_checkpoint_keeps_the_running_mean(tmp_path):
    peft = pytest.importorskip("peft")

    def wrapped(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["fc1"], modules_to_save=["bbox_predictor"]))

    whole, resumed, reopened = (patch(tiny("detr"), "wiou_v3") for _ in range(3))
    train(trained := wrapped(whole), tmp_path)
    train(wrapped(resumed), tmp_path / "resumed", str(tmp_path / "checkpoint-2"))
    peft.PeftModel.from_pretrained(reopened, tmp_path / "checkpoint-4")
    assert mean_of(resumed) == pytest.approx(mean_of(whole), abs=1e-6) and mean_of(reopened) == mean_of(whole) < 0.999
    loaded = patch(tiny("detr"), "wiou_v3")
    loaded.load_adapter(str(tmp_path / "checkpoint-4"))  # transformers' own way
    loaded.save_pretrained(tmp_path / "again")
    (last := patch(tiny("detr"), "wiou_v3")).load_adapter(str(tmp_path / "again"))
    assert mean_of(last) == mean_of(whole)
    # Both still load into a stock model.
    stock = peft.PeftModel.from_pretrained(tiny("detr"), tmp_path / "checkpoint-4")
    torch.testing.assert_close(stock.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_the_benchmark_measures_the_loss_its_memory_and_a_step(capsys, monkeypatch):
    model = tiny("detr", num_labels=frameworks.CLASSES)
    monkeypatch.setattr(transformers.AutoModelForObjectDetection, "from_config", lambda _: model)
    frameworks.main(["detr", "--batch", "2", "--imgsz", "32", "--seconds", "0.01", "--step", "--device", "cpu"])
    assert capsys.readouterr().out.count("patched") == 3


def test_a_new_inner_detr_model_is_refused_until_it_is_patched():
    model, inputs = patch(tiny("detr"), "mpdiou"), batch()
    expected = run(model, inputs).loss
    run(model, inputs | {"pixel_values": inputs["pixel_values"][..., :32]})
    twin = copy.deepcopy(model)
    model.model, twin.model = tiny("detr").model, tiny("detr").model
    with pytest.raises(ValueError, match="patch again"):
        run(model, inputs)
    assert run(patch(twin, "mpdiou"), inputs).loss == expected


def test_a_kind_without_a_running_mean_saves_none(tmp_path):
    model = patch(tiny("yolos"), "wiou_v3", running_mean=0.3)
    model.save_pretrained(tmp_path)
    patch(model, "siou").save_pretrained(tmp_path)
    assert mean_of(patch(type(model).from_pretrained(tmp_path), "wiou_v3")) == 1


@pytest.mark.parametrize(
    ("kind", "given", "filled"), [("nwd", {"constant": 9}, {}), ("mpdiou", {}, {"image_diagonal": math.hypot(64, 96)})]
)
def test_match_with_ranks_by_its_kind_in_pixels_and_keeps_the_loss(kind, given, filled):
    model, inputs = tiny("detr", auxiliary_loss=False, giou_cost=30), batch((3, 0, 7, 5))
    stock = run(model, inputs)
    found = run(patch(model, match_with=kind, **{f"match_{name}": x for name, x in given.items()}), inputs)
    pairs, scale = [], torch.tensor([96, 64, 96, 64])
    for logits, boxes, label in zip(stock.logits.detach(), stock.pred_boxes.detach(), inputs["labels"], strict=True):
        every_pair = torch.broadcast_tensors(boxes[:, None] * scale, label["boxes"] * scale)
        cost = 30 * eager_rows(*every_pair, kind, "cxcywh", **given, **filled)
        cost += 5 * torch.cdist(boxes, label["boxes"], p=1) - logits.softmax(1)[:, label["class_labels"]]
        rows, columns = linear_sum_assignment(cost)
        pairs.append((boxes[rows], label["boxes"][columns]))
    pred, target = map(torch.cat, zip(*pairs, strict=True))
    assert found.loss_dict["loss_bbox"].item() != pytest.approx(stock.loss_dict["loss_bbox"].item())
    torch.testing.assert_close(found.loss_dict["loss_bbox"], (pred - target).abs().sum() / 15)
    torch.testing.assert_close(found.loss_dict["loss_giou"], eager_rows(pred, target, "giou", "cxcywh").mean().float())
    assert run(model, batch((0, 0))).loss.isfinite()
    with pytest.warns(UserWarning, match=f"match_with={kind}"):
        reopened_without_us(model)
    torch.testing.assert_close(run(patch(model), inputs).loss, stock.loss)


@pytest.mark.parametrize("name", ["dab-detr", "rf_detr", "rt_detr", "d_fine", "deimv2"])
def test_kind_and_match_with_reach_every_family(name):
    stock, model = run(tiny(name), batch()).loss_dict, tiny(name)
    found = run(patch(model, lambda pair: 3 * kinds.giou(pair), match_with="giou"), batch()).loss_dict
    torch.testing.assert_close(found, {key: loss * (3 if "giou" in key else 1) for key, loss in stock.items()})
    assert run(patch(model, match_with="nwd"), batch()).loss.item() != pytest.approx(
        run(tiny(name), batch()).loss.item()
    )


def test_a_schedule_follows_trainer_also_when_it_resumes(tmp_path):
    pytest.importorskip("accelerate")

    class ByHand(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            patch(model, "smooth_ciou", lambda_dist=5 - state.global_step)

    def scheduled():
        return patch(tiny("yolos"), "smooth_ciou", lambda_dist=(5, 2))

    expected = train(tiny("yolos"), tmp_path / "by hand", callbacks=[ByHand()])
    assert train(scheduled(), tmp_path, callbacks=[ScheduleCallback()]) == pytest.approx(expected, rel=1e-6)
    resumed = train(scheduled(), tmp_path / "resumed", str(tmp_path / "checkpoint-2"), [ScheduleCallback()])
    assert resumed == pytest.approx(expected, rel=1e-5)
    with pytest.raises(RuntimeError, match=r"lambda_dist.*ScheduleCallback"):
        train(scheduled(), tmp_path / "forgotten")


def test_a_schedule_in_ones_own_loop():
    model = patch(tiny("yolos"), "wise_inner_ciou", ratio=(0.6, 1.4), match_with="nwd", match_constant=(2, 42))
    set_progress(torch.nn.Sequential(model), 0.25)
    fixed = patch(tiny("yolos"), "wise_inner_ciou", ratio=0.8, match_with="nwd", match_constant=12)
    torch.testing.assert_close(run(model, batch()).loss, run(fixed, batch()).loss)
    assert mean_of(model) == pytest.approx(mean_of(fixed)) and mean_of(model) < 1
    for wrong, progress, cause in ((model, 2, "0 to 1"), (tiny("yolos"), 0, "not patched")):
        with pytest.raises(ValueError, match=cause):
            set_progress(wrong, progress)
