import json
from pathlib import Path

import pytest
import torch

pytest.importorskip("ultralytics")
from ultralytics import YOLO

from smoothciou_kernels import kinds
from smoothciou_kernels.core.roles import ASSIGN
from smoothciou_kernels.yolo import make_criterion, patch
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.training.record import Record
from smoothciou_kernels.yolo.training.resume import settings_to_resume

from .helpers import TINY, tilted


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_number_of_every_kind_can_be_scheduled_and_stored(kind):
    defaults = {name: value for name, value in kinds.resolve(kind).defaults.items() if value is not kinds.REQUIRED}
    assert LossSettings(kind.upper()).terms_at(0, 1)[0].settings == defaults
    numbers = {name: defaults[name] for name in kinds.resolve(kind).numbers if name in defaults}
    settings = LossSettings(kind, **{name: (value, value + 0.04) for name, value in numbers.items()})
    assert settings.terms_at(1, 3)[0].settings == pytest.approx(
        defaults | {name: value + 0.02 for name, value in numbers.items()}
    )
    assert LossSettings(**json.loads(json.dumps(settings.options()))) == settings
    assert (settings == LossSettings(kind)) == (not numbers)


def test_a_schedule_is_linear_and_stays_at_its_end():
    schedule = LossSettings(lambda_dist=(5, 2))
    assert [schedule.terms_at(epoch, 4)[0].settings["lambda_dist"] for epoch in range(5)] == pytest.approx(
        [5, 4, 3, 2, 2]
    )
    assert schedule.terms_at(0, 1)[0].settings["lambda_dist"] == 5


def test_the_contrast_rule_gives_each_kind_its_settings():
    both = LossSettings(contrast_below=0.15, otherwise="Smooth_EIoU", lambda_dist=2, otherwise_eps_shape=(0.2, 0.4))
    assert both.terms_at(1, 2)[0].settings == {"lambda_dist": 2, "eps_shape": 0.1, "diagonal": "max"}
    assert both.terms_at(1, 2)[1].settings == {"lambda_dist": 2, "eps_shape": 0.4}
    assert LossSettings(**both.options()) == both
    assert both.replace(contrast_below=None) == LossSettings(lambda_dist=2)
    other = LossSettings(contrast_below=0.15, otherwise="inner_ciou", ratio=0.8)
    assert other.differences() == {"contrast_below": 0.15, "otherwise": "inner_ciou", "otherwise_ratio": 0.8}
    assert other.replace(ratio=0.9).terms_at(0, 1)[1].settings == {"ratio": 0.9}


def test_the_class_loss_has_ultralytics_defaults_and_its_own_alpha():
    from ultralytics.utils.loss import FocalLoss, VarifocalLoss

    for name, theirs in (("Focal", FocalLoss()), ("varifocal", VarifocalLoss())):
        ours = LossSettings("wiou_v3", alpha=1.7, class_loss=name)
        assert (ours.class_gamma, ours.class_alpha, ours.terms_at(0, 1)[0].settings["alpha"]) == (
            theirs.gamma,
            theirs.alpha,
            1.7,
        )
        assert ours.replace(kind="ciou", class_loss="bce").is_stock("ciou") and not ours.replace(kind="ciou").is_stock(
            "ciou"
        )


def test_a_function_is_stored_by_name_and_known_by_what_it_computes():
    by_name = LossSettings("tests.yolo.helpers:tilted", gain=0.3)
    assert by_name == LossSettings(tilted, gain=0.3) and by_name.options()["kind"] == "tests.yolo.helpers:tilted"
    assert LossSettings(lambda pair, gain=0.3: tilted(pair, gain)).has_identity(by_name.identity())
    same_values = LossSettings(lambda pair, gain=0.3: (tilted(pair, gain) + tilted(pair, gain).detach()) / 2)
    assert not same_values.has_identity(by_name.identity())
    assert LossSettings(contrast_below=0.1, otherwise=tilted).identity() == by_name.identity()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "ciou", "lambda_dist": 5}, "ciou has no setting lambda_dist"),
        ({"lambda_dist": (3, -1)}, "lambda_dist must be"),
        ({"kind": "focaler_ciou", "low": (0, 0.99)}, "high must be"),
        ({"diagonal": ("max", "enclosing")}, "diagonal must be one of"),
        ({"kind": "wiou_v3", "running_mean": 1}, "the criterion keeps it"),
        ({"otherwise": "giou"}, "need contrast_below"),
        ({"contrast_below": 0.15, "ratio": 0.8}, "has no setting ratio"),
        ({"contrast_below": 15}, "from 0 to 1"),
        ({"class_gamma": 2}, "need class_loss"),
        ({"class_loss": "focal", "class_alpha": 2}, "from 0 to 1"),
        ({"clas_loss": "focal"}, "no option clas_loss. Did you mean 'class_loss'"),
        ({"lamda_dist": 2}, "Did you mean 'lambda_dist'"),
        ({"assign_topk": 2}, "no option assign_topk. Did you mean 'assign_top_k'"),
        ({"match_with": "nwd", "match_constnt": 2}, "Did you mean 'match_constant'"),
        ({"kind": lambda pair, assign_constant=1: pair.iou, "assign_with": "nwd"}, "rename it"),
        ({"kind": lambda pair, scope=1: pair.iou}, "rename it"),
        ({"kind": lambda pair, shape=None: pair.iou, "shape": abs}, "so that the run can record it"),
    ],
)
def test_a_setting_that_would_not_be_used_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LossSettings(**options)


@kinds.ranks
def score(pair, beta=0.1):
    return tilted(pair, beta)


def test_a_ranking_functions_beta_is_not_the_assigners():
    settings = LossSettings(assign_with=score)
    assert settings.options()["assign_with_beta"] == 0.1 and LossSettings(**settings.options()).assign_beta is None
    both = settings.replace(assign_beta=4, assign_with_beta=0.2)
    assert (both.assign_beta, both.rankings[ASSIGN].settings) == (4, {"beta": 0.2})
    assert Record().of(both).settings() == both
    stored = {name.replace("with_beta", "beta"): value for name, value in settings.options().items()}  # as by 0.3.0
    record = Record(stored, settings.identity())
    assert record.matches(settings) and settings_to_resume(record, {}, Path("last.pt")) == settings


@pytest.mark.parametrize("option", ["kind", "otherwise", "assign_with", "match_with"])
def test_a_local_function_resumes_when_it_is_given_again(option):
    first, again = (kinds.ranks(lambda pair: tilted(pair)) for _ in range(2))
    record = Record().of(LossSettings(contrast_below=0.1, **{option: first}))
    with pytest.raises(ValueError, match=f"Give the function again, as {option}="):
        settings_to_resume(record, {}, Path("last.pt"))
    assert getattr(settings_to_resume(record, {option: again}, Path("last.pt")), option) is again


@pytest.mark.parametrize(
    ("own_kind", "options", "name", "default", "earlier"),
    [
        ("giou", {}, "diagonal", "enclosing", "max"),
        ("probiou", {"contrast_below": 0.1}, "otherwise", "probiou", "ciou"),
    ],
)
def test_a_default_may_be_the_models_but_a_stored_run_keeps_its_own(own_kind, options, name, default, earlier):
    assert LossSettings.for_model(own_kind, options).options()[name] == default
    assert LossSettings("nwd").replace(own_kind, kind="smooth_ciou", **options).options()[name] == default
    assert LossSettings.for_model(own_kind, options | {name: earlier}) == LossSettings.for_model("ciou", options)
    record = Record().of(LossSettings(**options))
    assert settings_to_resume(record, options | {"kind": "smooth_ciou"}, Path("last.pt")).options()[name] == earlier


def test_another_network_is_told_what_to_call():
    for start in (patch, make_criterion):
        with pytest.raises((TypeError, RuntimeError), match=r"smoothciou_kernels\.detection"):
            start(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="use make_criterion"):
        patch(YOLO(TINY).model)


def similarity(pair):
    return pair.iou


@pytest.mark.parametrize(
    "options",
    [
        {"kind": similarity},
        {"kind": tilted, "gain": (0.5, -5)},
        {"kind": tilted, "gain": (-5, 0.5)},
        {"contrast_below": 0.15, "otherwise": similarity},
        {"contrast_below": 0.15, "otherwise": tilted, "otherwise_gain": (0.5, -5)},
    ],
)
def test_a_function_that_prefers_a_wrong_box_is_refused(options):
    model = YOLO(TINY)
    for start in (lambda: patch(model, **options), lambda: make_criterion(model.model, **options)):
        with pytest.raises(ValueError, match="scores a wrong box below a perfect one"):
            start()
