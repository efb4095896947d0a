"""`detr.patch` against the stored results of the original criteria. record.py names their commits."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch

from bench.counting import count
from smoothciou_kernels import detr, kinds
from smoothciou_kernels.detection import SetCriterion
from smoothciou_kernels.detr import patching

from ..adapters.helpers import reopened_without_us, through_a_file
from ..routes import only_routes
from . import stand_ins
from .cases import BATCHES, CASES, FILE, RANKS, SHIPPED, inputs, results
from .stand_ins import STOCK, stand_in

pytestmark = pytest.mark.filterwarnings("error:The loss of this")


@pytest.fixture(autouse=True)
def _known(monkeypatch):
    monkeypatch.setattr(patching, "REPOSITORIES", stand_ins.library())


def assert_stored(case, found, tolerance=1e-5):
    with np.load(FILE) as stored:
        keys, losses, grads = (stored[f"{case}: {part}"] for part in found)
    assert found["keys"] == keys
    np.testing.assert_allclose(found["losses"], losses, rtol=tolerance, atol=1e-7)
    np.testing.assert_allclose(found["gradients"], grads, rtol=0, atol=tolerance * np.nanmax(np.abs(grads)))


def step(criterion, decoder="d_fine", counts=BATCHES["usual"]):
    return criterion(*inputs(decoder, counts)[:2], epoch=0)


@pytest.mark.parametrize("case", CASES)
@only_routes("native", "triton-gpu")
def test_the_results_are_the_originals(route, case):
    config, counts, changes, twist = CASES[case]
    criterion = detr.patch(stand_in(config, **changes), backend=route.backend)
    # We raise a width of 0 to 1e-4 of the target's longer side.
    assert_stored(case, results(criterion, config, counts, twist, route.device), 1e-3 if "inverted" in case else 1e-5)


@only_routes("native", "triton-gpu")
def test_in_deterministic_mode(route, request):
    request.addfinalizer(partial(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()))
    torch.use_deterministic_algorithms(True)
    assert_stored("DEIM: usual", results(detr.patch(stand_in("DEIM")), "DEIM", BATCHES["usual"], None, route.device))
    for name in ("softmax", "iou_aware"):
        outputs, targets, _ = inputs("v2", BATCHES["usual"], "agnostic", route.device)
        sum(SetCriterion(name)(outputs, targets).values()).backward()


def check_rank(rank, meeting):
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    patching.REPOSITORIES = stand_ins.library()
    for config in SHIPPED:
        assert_stored(f"{config}: rank {rank}", results(detr.patch(stand_in(config)), config, RANKS[rank]))
    # SetCriterion divides as RT-DETR does.
    outputs, targets, _ = inputs("v2", RANKS[rank])
    found = SetCriterion("varifocal", gains=(1, 5, 2))(outputs, targets)
    expected = detr.patch(stand_in("RT-DETRv2"))(outputs, targets)
    torch.testing.assert_close({key.replace("class", "vfl"): value for key, value in found.items()}, expected)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(check_rank, ((tmp_path / "meeting").as_uri(),), 2)


@pytest.mark.parametrize(("config", "stock_launches"), [("DEIM", 4637), ("RT-DETRv2", 2520)])
def test_a_fifteenth_of_the_launches_and_one_sync(emulator, config, stock_launches):
    """Stock's are those of the S models, which have as many layers, at batch 16."""
    criterion, (outputs, targets, leaves) = (
        detr.patch(stand_in(config)),
        inputs(SHIPPED[config][2], (3, 0, 2), None, "cuda"),
    )
    found = count(lambda: torch.autograd.grad(sum(criterion(outputs, targets).values()), leaves, allow_unused=True))
    assert 15 * found.launches <= stock_launches and found.syncs == 1


def test_kind_and_match_with():
    plain = step(detr.patch(stand_in("DEIM")))
    tripled = step(detr.patch(stand_in("DEIM"), lambda pair: 3 * kinds.giou(pair), match_with="giou"))
    torch.testing.assert_close(tripled, {key: loss * (3 if "giou" in key else 1) for key, loss in plain.items()})
    for options in ({"kind": "nwd"}, {"match_with": "nwd"}):
        with pytest.raises(ValueError, match=r"nwd .* image_size="):
            detr.patch(stand_in("DEIM"), **options)
    options = {"kind": "nwd", "match_with": "mpdiou", "image_size": (320, 640), "constant": (10, 50)}
    ours, module = detr.patch(stand_in("RT-DETRv2"), **options), SetCriterion("varifocal", gains=(1, 5, 2), **options)
    with pytest.raises(RuntimeError, match="set_progress"):
        step(ours, "v2")
    detr.set_progress(ours, 0.25), module.set_progress(0.25)
    found, expected = step(ours, "v2"), module(*inputs("v2", BATCHES["usual"])[:2])
    torch.testing.assert_close({key.replace("vfl", "class"): value for key, value in found.items()}, expected)


def test_checkpoints_are_stocks_and_keep_the_running_mean():
    ours, resumed = (detr.patch(stand_in("D-FINE"), "wiou_v3") for _ in range(2))
    step(ours)
    weights = through_a_file({"criterion": ours.state_dict()})["criterion"]
    stand_in("D-FINE").load_state_dict(weights, strict=True)
    resumed.load_state_dict(weights)
    assert resumed.forward.ours.term.running_mean < 1
    torch.testing.assert_close(step(resumed), step(copy.deepcopy(ours)), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="stock loss"):
        assert step(reopened_without_us(ours)) == STOCK
    again = detr.patch(pickle.loads(pickle.dumps(detr.patch(ours))))
    torch.testing.assert_close(step(again), step(ours))


def test_numbers_are_read_at_every_step():
    ours = detr.patch(stand_in("D-FINE"))
    before = step(ours)
    ours.weight_dict = ours.weight_dict | {"loss_fgl": 0.3}
    torch.testing.assert_close(step(ours)["loss_fgl"], 2 * before["loss_fgl"])
    ours.matcher.cost_bbox = ours.matcher.cost_giou = 0
    assert step(ours)["loss_bbox"] > before["loss_bbox"]


class Subclass(stand_ins.HungarianMatcher):
    def forward(self):
        return None


EDITS = {
    "a method": lambda patcher, _: patcher.setattr(stand_ins.Criterion, "loss_labels_mal", lambda _: None),
    "forward": lambda patcher, _: patcher.setattr(stand_ins.Criterion, "forward", lambda *_, **__: STOCK),
    "a helper": lambda patcher, _: patcher.setattr(stand_ins, "box_iou", lambda: STOCK),
    "an assigned method": lambda _, criterion: setattr(criterion, "loss_labels_vfl", lambda: STOCK),
    "another matcher": lambda _, criterion: setattr(criterion, "matcher", Subclass()),
    "a hook": lambda _, criterion: criterion.matcher.register_forward_hook(print),
    "another loss": lambda _, criterion: setattr(criterion, "losses", ["vfl", "masks"]),
    "own matches for local": lambda _, criterion: setattr(criterion, "use_uni_set", False),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_used_or_refused_before_and_after_patch(name, monkeypatch):
    kept, refused, fresh = detr.patch(stand_in("DEIM")), detr.patch(stand_in("DEIM"), "ciou"), stand_in("DEIM")
    for criterion in (kept, refused, fresh):
        EDITS[name](monkeypatch, criterion)
    with pytest.warns(UserWarning, match="keeps its own loss"):
        assert step(kept) == STOCK
    for attempt in (partial(step, refused), partial(detr.patch, fresh, "ciou", trust_source=name != "another matcher")):
        with pytest.raises(RuntimeError, match="cannot train with ciou"):
            attempt()


def test_unknown_source_needs_trust_and_must_agree(monkeypatch):
    known = detr.patch(stand_in("DEIM"))
    expected, its_loss = step(known), partial(patching._losses, known, known.forward.ours.family)
    monkeypatch.setattr(patching, "REPOSITORIES", stand_ins.Library())
    with pytest.warns(UserWarning, match=r"Criterion.forward.*trust_source=True"):
        assert step(detr.patch(stand_in("DEIM"))) == STOCK

    class DEIMCriterion(stand_ins.Criterion):
        def forward(self, outputs, targets, **_):
            losses = its_loss((patching.Overlap(), patching.Overlap(), "auto"), outputs, targets)
            return {key: self.gain * value for key, value in losses.items()}

    def trusted(gain):
        return detr.patch(DEIMCriterion(SHIPPED["DEIM"][1] | {"gain": gain}), "giou", trust_source=True)

    torch.testing.assert_close(step(trusted(1)), expected)
    with pytest.raises(RuntimeError, match="loss_mal is"):
        step(trusted(2))


@only_routes("native", "triton-gpu")
def test_a_bad_label_or_prediction_gets_its_error(route):
    criterion = detr.patch(stand_in("RT-DETRv2"))
    for key, at, value, cause in [
        ("labels", 1, 3, "image 2 .* class 3: .* from 0 to 2"),
        ("labels", 0, -1, "image 2 .* class -1"),
        ("boxes", (0, 2), -0.1, "image 2 .* negative"),
        ("boxes", (1, 0), math.nan, "image 2 .*nan"),
        ("pred_boxes", (1, 7, 3), math.nan, "predicted a NaN"),
        ("pred_logits", (0, 2), math.nan, "predicted a NaN"),
    ]:
        outputs, targets, _ = inputs("v2", BATCHES["usual"], None, route.device)
        (targets[2] | outputs["aux_outputs"][1])[key].data[at] = value
        with pytest.raises(ValueError, match=cause):
            criterion(outputs, targets)


def test_a_refusal_says_what_to_do_instead():
    for thing in (torch.nn.Linear(1, 1), SetCriterion()):
        with pytest.raises(TypeError, match=r"\n.*detr.patch\(criterion\) takes the criterion(.|\n)*SetCriterion"):
            detr.patch(thing)
    patch = pytest.importorskip("smoothciou_kernels.transformers").patch
    with pytest.raises(TypeError, match=r"DFINECriterion.*\n.*detr.patch\(criterion\)"):
        patch(stand_in("D-FINE"))
    for changes, cause in (({"num_classes": 4}, "3 classes"), ({"reg_max": 16}, "reg_max")):
        with pytest.raises(ValueError, match=cause):
            step(detr.patch(stand_in("D-FINE", **changes)))
