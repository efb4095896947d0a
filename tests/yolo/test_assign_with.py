import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("ultralytics")
from bench import scenes
from bench.criterion import criterion_step, network
from smoothciou_kernels import box_loss
from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import make_criterion
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.training.record import read_record

from ..detection.stock import AS_DICT, from_8_4
from .helpers import TINY

HEAD = scenes.untrained_head(2, 3, (128, 128))
LABELS = scenes.random_labels(2, 2, 3)._replace(box=torch.tensor([[0.3, 0.3, 0.4, 0.5], [0.75, 0.7, 0.4, 0.3]] * 2))


@pytest.fixture(scope="module")
def model():
    return network("yolo11n", 3, torch.device("cpu"))[0]


def step(criterion):
    return criterion_step(criterion, HEAD, LABELS, AS_DICT)()


def test_it_is_stock_with_that_iou_and_those_numbers_in_its_assigner(model):
    def nwd(target, pred):
        return 1 - box_loss(pred, target, box_format="xyxy", kind="nwd", constant=30.0, reduction="none")

    stock = model.init_criterion()
    vars(stock.assigner).update(iou_calculation=nwd, topk=13, topk2=13, alpha=1.0, beta=4.0)
    numbers = {"assign_top_k": 13, "assign_alpha": 1.0, "assign_beta": 4}
    ours = make_criterion(model, kind="ciou", assign_with="nwd", assign_constant=30, **numbers)
    assert_close(step(ours), step(stock), rtol=1e-4, atol=1e-5)
    assert ours.fused and ours.assign_constant == 30 and not ours.state_dict()["edits"]
    for name in ("assign_with", *numbers):
        setattr(ours, name, None)
    assert_close(step(ours), step(make_criterion(model, kind="ciou", assign_with="ciou")), rtol=0, atol=0)


@from_8_4
def test_a_one_to_one_branch_keeps_its_top_k():
    ours = make_criterion(network("yolo26n", 3, torch.device("cpu"))[0], assign_top_k=4, assign_beta=3)
    many, one = ours.one2many.assigner, ours.one2one.assigner
    assert (many.topk, many.topk2, many.beta, one.topk, one.topk2, one.beta) == (4, 4, 3, 7, 1, 3) and ours.fused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assign_with": "wiou"}, "no score"),
        ({"assign_constant": 3}, "assign_with, which has not been given"),
        ({"assign_with": "giou", "assign_constant": 3}, "giou has no setting constant"),
        ({"assign_top_k": 2.5}, "whole number"),
        ({"assign_beta": 0}, "above 0"),
        ({"assign_with": "nwd", "scope": "box"}, "needs our assigner"),
        ({"match_with": "siou"}, "use assign_with"),
    ],
)
def test_an_option_that_would_not_be_used_is_refused(model, options, message):
    with pytest.raises((ValueError, UnsupportedError), match=message):
        make_criterion(model, **options)


def test_a_shared_setting_of_a_sum_is_stored_for_each_part():
    settings = LossSettings("inner_ciou+inner_siou", ratio=(0.7, 0.9), ratio_2=0.5)
    assert (settings.options()["ratio_1"], settings.options()["ratio_2"]) == ([0.7, 0.9], 0.5)
    assert settings.replace(ratio=0.8).term.settings == {"ratio_1": 0.8, "ratio_2": 0.8}
    assert not LossSettings("ciou", assign_top_k=5).is_stock("ciou")


@pytest.mark.slow
def test_the_command_trains_with_a_composed_kind_and_records_it(arguments, tmp_path):
    loss = {"kind": "0.5*wise_inner_mpdiou+0.5*inner_siou", "ratio_2": 0.9, "assign_with": "nwd", "assign_top_k": 5}
    given = arguments | loss | {"model": TINY, "epochs": 1, "assign_constant": "20,10"}
    main(["train", *(f"{name}={value}" for name, value in given.items())])
    record = read_record(tmp_path / "run" / "weights" / "last.pt")
    assert loss.items() <= record.loss.items() and record.loss["assign_constant"] == [20, 10] and not record.edits
    assert record.state["running_means"][0] < 1
