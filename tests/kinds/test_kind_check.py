"""A function that scores a wrong box below a perfect one is refused, and an honest one is not."""

import contextlib
import functools
import importlib
import itertools
import re

import pytest
import torch

from smoothciou_kernels import BoxLoss, box_loss, kinds
from smoothciou_kernels.core.box_term import BoxTerm
from smoothciou_kernels.core.kind_check import check_kind
from smoothciou_kernels.kinds.formulas import focaler_iou, inner_iou


def focaler(pair, *ends):
    return pair.iou - focaler_iou(pair, *ends)


REFUSAL = "scores a wrong box below a perfect one"
WRONG = {
    "similarity": lambda pair: pair.iou,
    "bbox_iou": lambda pair: 1 - kinds.ciou(pair),
    "logarithm": lambda pair: pair.iou.log(),
    "focaler on wiou_v3": lambda pair: kinds.wiou_v3(pair, 0.3) + focaler(pair),
    "focaler, with a moving mean": lambda pair, running_mean: kinds.wiou_v3(pair, running_mean) + focaler(pair),
    "inner on nwd": lambda pair: kinds.nwd(pair, 1000.0) + pair.iou - inner_iou(pair, 1.5),
    "missing abs": lambda pair: kinds.iou(pair) + pair.dy / pair.target_h,
    "late in training": lambda pair, running_mean: (running_mean - 0.2) * kinds.iou(pair),
}
HONEST = {
    "flat near the target": lambda pair: 1e4 * (kinds.iou(pair) + focaler(pair, 0.0, 0.6)),
    "not 0 when perfect": lambda pair: pair.target_w - pair.iou,
    "infinite when apart": lambda pair: -pair.iou.log(),
    "undefined when perfect": lambda pair: kinds.iou(pair) + pair.dx.abs() / (pair.dx**2 + pair.dy**2).sqrt(),
    "statistic": lambda pair: (kinds.ciou(pair) - kinds.ciou(pair).mean()) / kinds.ciou(pair).std(),
    "random": lambda pair: kinds.ciou(pair) * torch.rand_like(pair.iou),
    "share of the image": lambda pair, image_diagonal: kinds.ciou(pair) * (1 - pair.target_w / image_diagonal),
    "tensor of the batch": lambda pair: kinds.ciou(pair) * torch.ones(7),
}
PIXELS = torch.tensor([[50.0, 50, 120, 140]])


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_function_is_refused(name):
    with pytest.raises(ValueError, match=REFUSAL):
        BoxLoss(WRONG[name], box_format="xyxy")
    with pytest.raises(ValueError, match=REFUSAL):
        check_kind(BoxTerm.checked(WRONG[name], {}))


@pytest.mark.parametrize(("package", "name"), [("torchvision", "fcos"), ("transformers", "yolos")])
def test_a_patch_refuses_it_and_leaves_the_model_alone(package, name):
    pytest.importorskip(package)
    model = importlib.import_module(f"tests.{package}.helpers").tiny(name)
    before = set(vars(model))
    with pytest.raises(ValueError, match=REFUSAL):
        importlib.import_module(f"smoothciou_kernels.{package}").patch(model, WRONG["bbox_iou"])
    assert set(vars(model)) == before


def test_the_error_shows_a_pair_with_its_true_scores():
    function = WRONG["focaler on wiou_v3"]
    with pytest.raises(ValueError, match=REFUSAL) as error:
        check_kind(BoxTerm.checked(function, {}))
    boxes = torch.tensor([[*map(float, box.split(","))] for box in re.findall(r"\(([-\d., ]+)\)", str(error.value))])
    shown = [float(score) for score in re.findall(r"scores (-?\d[\d.]*\d|\d)", str(error.value))]
    scores = box_loss(boxes, boxes[0], box_format="cxcywh", kind=function, reduction="none")
    assert shown == pytest.approx(scores.tolist(), abs=1e-3) and shown[1] < shown[0] == 0


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_function_passes_and_no_random_number_is_drawn(name):
    state = torch.get_rng_state()
    check_kind(BoxTerm.checked(HONEST[name], {}))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")],
)
def test_the_callers_modes_change_nothing(mode):
    with mode():
        check_kind(BoxTerm.checked(HONEST["flat near the target"], {}))
        with pytest.raises(ValueError, match=REFUSAL):
            check_kind(BoxTerm.checked(WRONG["similarity"], {}))


def test_the_given_settings_are_the_ones_checked():
    def scaled(pair, gain=1.0):
        return gain * kinds.iou(pair)

    module = BoxLoss(scaled, box_format="xyxy", gain=torch.nn.Parameter(torch.tensor(2.0)))
    with pytest.raises(ValueError, match=REFUSAL):
        BoxLoss(scaled, box_format="xyxy", gain=-1)
    with pytest.raises(ValueError, match=REFUSAL):
        module.kind = lambda pair, gain=1.0: gain * pair.iou
    assert module.kind is scaled


def test_a_function_for_one_unit_is_refused_only_in_the_other():
    def small_first(pair):
        return kinds.ciou(pair) * (2 - pair.target_w * pair.target_h)

    assert BoxLoss(small_first, box_format="cxcywh")(PIXELS / 600, PIXELS / 640) > 0
    module = BoxLoss(small_first, box_format="cxcywh")
    assert module(PIXELS[:0], PIXELS[:0]) == 0
    with pytest.raises(ValueError, match=REFUSAL):
        module(PIXELS + 1, PIXELS)
    with pytest.raises(ValueError, match=REFUSAL):
        check_kind(BoxTerm.checked(small_first, {}))


def test_a_callable_object_does_not_see_the_sample_boxes():
    class Counting:
        calls = 0

        def __call__(self, pair):
            self.calls += 1
            return kinds.iou(pair)

    assert BoxLoss(Counting(), box_format="xyxy").kind.calls == 0


@pytest.mark.parametrize("name", kinds.KINDS)
def test_built_in_kinds_pass_at_all_allowed_settings(name):
    built_in = kinds.resolve(name)
    as_own = kinds.resolve(functools.partial(built_in.function))
    assert not as_own.built_in
    choices = dict.fromkeys(built_in.numbers, (0, 0.001, 0.5, 1, 3, 1000.0)) | built_in.choices
    allowed = []
    for values in itertools.product(*choices.values()):
        with contextlib.suppress(ValueError):
            allowed.append(built_in.checked(dict(zip(choices, values, strict=True))))
    assert allowed
    for settings in allowed:
        check_kind(BoxTerm(as_own, settings))
