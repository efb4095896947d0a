import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from bench import eager
from bench.counting import count
from smoothciou_kernels import BoxLoss, box_loss, box_loss_and_grad, kinds
from smoothciou_kernels.codegen.identity import identities
from smoothciou_kernels.core.backends.interface import UnusableError
from smoothciou_kernels.kinds.formulas import WITHOUT_IOU

from ..core.ways import planned, summed
from ..helpers import assert_matches, differentiate, oracle, pairs, shortest_side
from ..routes import FUSED, GPU, only_routes

COMPOSED = [
    {"kind": "wise_inner_mpdiou", "running_mean": 0.4, "image_diagonal": 905.0, "ratio": 0.8},
    {"kind": "0.7*ciou+0.3*nwd", "constant": 20.0},
    {"kind": "focaler_inner_wiou", "low": 0.11, "ratio": 1.2},
    {
        "kind": "0.5*focal_inner_smooth_ciou+0.5*inner_smooth_siou",
        "ratio": 0.9,
        "ratio_2": 0.6,
        "diagonal": "enclosing",
    },
]
every_composed = pytest.mark.parametrize("options", COMPOSED, ids=lambda options: options["kind"])
rows = partial(box_loss, box_format="xyxy", reduction="none")


def my_iou(pair, gain=0.5):
    return 1 - pair.iou + gain * torch.log(pair.w / pair.target_w) ** 2


def plain(pred, target, kind, **settings):
    return eager.row_losses(pred.unbind(1), target.unbind(1), kind, "xyxy", **settings)


def scaled(boxes, ratio):
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, ratio * (boxes[:, 2:] - boxes[:, :2]) / 2
    return torch.cat((centre - half, centre + half), 1)


def by_hand(p, t):
    """Each prefix as its paper writes it, on bench/eager.py, which shares no code with the package."""
    iou, inner = 1 - plain(p, t, "iou"), 1 - plain(scaled(p, 0.7), scaled(t, 0.7), "iou")
    beta = (1 - iou).detach() / 0.4
    wise = beta / (3 * 1.9 ** (beta - 3))
    return {
        "inner_siou": plain(p, t, "siou") + iou - inner,
        "inner_smooth_ciou": plain(p, t, "smooth_ciou") + iou - inner,
        "focaler_giou": plain(p, t, "giou") + iou - (iou / 0.95).clamp(0, 1),
        "focaler_inner_ciou": plain(p, t, "ciou") + iou - (inner / 0.95).clamp(0, 1),
        "inner_focaler_ciou": plain(p, t, "ciou") + iou - (inner / 0.95).clamp(0, 1),
        "focal_eiou": iou.detach() ** 0.5 * plain(p, t, "eiou"),
        "wise_inner_diou": wise * (plain(p, t, "diou") + iou - inner),
        "inner_alpha_iou": 1 - inner**3,
        "0.7*CIoU + 0.3*nwd": 0.7 * plain(p, t, "ciou") + 0.3 * plain(p, t, "nwd"),
    }


@pytest.mark.parametrize("name", by_hand(*pairs(1)))
def test_each_prefix_is_its_papers_formula(name, monkeypatch):
    monkeypatch.setattr(eager, "EPS", 0.0)
    pred, target = (boxes.double() + 1e-4 * torch.rand(300, 4) for boxes in pairs(300))
    options = {"kind": name, "reduction": "none"} | ({"running_mean": 0.4} if "wise" in name else {})
    expected = differentiate(lambda p, t: by_hand(p, t)[name], pred, target)
    assert_matches(oracle(pred, target, **options), expected, shortest_side(pred, target), 1e-9, 1e-8)


@every_composed
def test_every_backend_matches_float64(route, options):
    grid = torch.randint(-1, 4, (40, 4)).float(), torch.tensor([0.0, 1, 2, 3]).expand(40, 4)
    pred, target = (torch.cat(parts) for parts in zip(pairs(100), grid, strict=True))
    found = planned(summed, route, route.tensor(pred), route.tensor(target), **options)
    side = shortest_side(pred, target).clamp(min=1e-4)
    assert_matches(found, oracle(pred, target, reduction="none", **options), side)


@only_routes("native", "native-gpu")
def test_the_extension_computes_every_combination_in_float64(route):
    pred, target = (boxes.double() / 3 for boxes in pairs(20))
    for kind in itertools.islice(every_combination(), 0, None, 9 if route.is_emulated else 1):
        options = {"kind": kind, "reduction": "none", **dict.fromkeys(kind.filled, 300.0)}
        found = differentiate(partial(route.loss, **options), *(boxes.to(route.device) for boxes in (pred, target)))
        assert_matches(found, oracle(pred, target, **options), shortest_side(pred, target), 1e-12, 1e-11)


def every_combination():
    for base in sorted(set(kinds.KINDS) - {"inner_ciou", "focaler_ciou", "wiou_v3"}):
        on_iou = () if base in WITHOUT_IOU else ("inner_", "focaler_")
        choices = [("", prefix) for prefix in ("wise_", "focal_", *on_iou)]
        yield from (kinds.resolve("".join(prefixes) + base) for prefixes in itertools.product(*choices))


def test_no_combination_scores_a_wrong_box_below_a_perfect_one():
    pred, target = (boxes.double() for boxes in pairs(2000))
    unusual = {"ratio": 1.5, "low": 0.2, "high": 0.6, "gamma": 2.0, "power": 0.5, "running_mean": 0.05}
    tried = list(every_combination())
    assert len(tried) > 250
    for kind in tried:
        for settings in ({}, {name: value for name, value in unusual.items() if kind.takes(name)}):
            options = {"kind": kind, **dict.fromkeys(kind.filled, 100.0), **settings}
            assert not rows(target, target, **options).any() and rows(pred, target, **options).min() >= 0, kind


def test_the_old_names_are_the_same_kinds():
    assert kinds.resolve("wise_wiou") is kinds.resolve("wiou_v3") and kinds.with_inner("ciou") is kinds.inner_ciou
    for name in ("inner_ciou", "focaler_ciou"):  # a weight makes them go through the steps
        assert_close(rows(*pairs(200), kind=f"2*{name}") / 2, rows(*pairs(200), kind=name), rtol=0, atol=5e-7)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("inner_nwd", "nwd has none"),
        ("focaler_wise_nwd", "nwd has none"),
        ("inner_inner_ciou", "has it already"),
        ("wise_wiou_v3", "has it already"),
        ("outer_ciou", "must be one of.*'outer_ciou'"),
        ("smoth_ciou", "Did you mean 'smooth_ciou'"),
        ("0.5*iner_siou+nwd", "Did you mean 'inner_siou'"),
        *((name, "a number above 0") for name in ("e3*ciou", "1e*ciou", "1e1.5*ciou", "1e15*ciou", "inf*ciou")),
        ("ciou+", "must be one of"),
        *((name, "a number above 0") for name in ("-1*ciou", "0*ciou+nwd", "ciou*2", "*ciou", "nan*ciou", "2*3*ciou")),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        kinds.resolve(name)


@pytest.mark.parametrize("weight", ["1e3", "1E3", "1e+3", "1.e+03", ".1E+4", "10000e-1"])
def test_a_weight_may_have_an_exponent(weight):
    assert kinds.resolve(f"{weight}*ciou + nwd").name == "1000*ciou+nwd"


def test_the_terms_that_suit_only_some_kinds_are_not_public():
    assert not hasattr(kinds, "inner") and not hasattr(kinds, "focaler")


def test_parts_with_a_setting_of_one_name_share_it_or_get_their_own():
    boxes, loss = pairs(50), partial(rows, kind="nwd+0.5*nwd")
    for first, second in ((5.0, 9.0), (6.0, 20.0)):  # the second time through the plan
        expected = rows(*boxes, kind="nwd", constant=first) + rows(*boxes, kind="nwd", constant=second) / 2
        assert_close(loss(*boxes, constant_1=first, constant_2=second), expected)
        assert_close(loss(*boxes, constant_2=second, constant=first), expected)
        assert_close(loss(*boxes, constant=first), 1.5 * rows(*boxes, kind="nwd", constant=first))
    module = BoxLoss("nwd+0.5*nwd", box_format="xyxy", reduction="none", constant_2=3)
    module.constant = 7.0
    assert_close(module(*boxes), loss(*boxes, constant=7.0))
    with pytest.raises(ValueError, match="high_2 must be"):
        rows(*boxes, kind="focaler_ciou+focaler_giou", low_2=0.96)


@only_routes("native", "triton-gpu")
def test_a_prefix_goes_on_a_users_function(route):
    pred, target = pairs(50)
    kind = kinds.with_focal(kinds.with_inner(my_iou))
    iou, inner = 1 - rows(pred, target, kind="iou"), 1 - rows(scaled(pred, 0.8), scaled(target, 0.8), kind="iou")
    expected = iou**0.5 * (rows(pred, target, kind=my_iou, gain=0.2) + iou - inner)
    assert kind.name == "focal_inner_(tests.kinds.test_compose:my_iou)" and kind.importable
    for given in (kind, kind.name, pickle.loads(pickle.dumps(kind))):
        backend = "triton" if route.backend == "triton" else "auto"
        found = rows(route.tensor(pred), route.tensor(target), kind=given, ratio=0.8, gain=0.2, backend=backend)
        assert_close(found.cpu(), expected, rtol=0, atol=2e-4)
    with pytest.raises(ValueError, match="has none"):
        kinds.with_focaler(lambda pair: kinds.nwd(pair))
    with pytest.raises(ValueError, match="ratio twice"):
        kinds.with_inner(lambda pair, ratio=1.0: ratio * kinds.iou(pair))


def test_a_prefix_changes_a_functions_identity():
    wrapped = [kinds.resolve(kind) for kind in (my_iou, kinds.with_inner(my_iou), kinds.with_focaler(my_iou))]
    assert len({next(identities(*kind.bind({}))) for kind in wrapped}) == 3


def test_a_module_stores_the_name_and_keeps_one_running_mean():
    module = BoxLoss("0.5*Wise_inner_SIoU + 0.5*wise_nwd", box_format="xyxy")
    module(*pairs(20))
    assert module.kind == "0.5*wise_inner_siou+0.5*wise_nwd" and list(module.state_dict()) == ["running_mean"]
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.running_mean < 1 and twin.eval()(*pairs(9)) == module.eval()(*pairs(9))


def test_it_compiles_and_exports_as_one_op():
    options = COMPOSED[3] | {"kind": COMPOSED[3]["kind"] + "+2*giou"}  # a name that has not been seen
    compiled = torch.compile(lambda p, t: rows(p, t, **options), fullgraph=True, backend="aot_eager")
    assert_close(differentiate(compiled, *pairs(20)), differentiate(partial(rows, **options), *pairs(20)))
    program = torch.export.export(BoxLoss(box_format="xyxy", **options), pairs(20))
    assert "smoothciou.box_loss" in str(program.graph)
    assert_close(program.module()(*pairs(20, seed=1)), rows(*pairs(20, seed=1), **options).mean())


@only_routes(*GPU)
def test_it_is_one_launch_each_way(route):
    pred, target = (route.tensor(boxes, grad=True) for boxes in pairs(20))
    step = lambda: torch.autograd.grad(route.loss(pred, target.detach(), **COMPOSED[0]), pred, one)  # noqa: E731
    one = route.tensor(1)
    assert count(step)[:2] == (2, 0)


@only_routes(*FUSED)
def test_a_setting_out_of_range_on_the_device_gives_nan(route):
    pred, target = (route.tensor(boxes) for boxes in pairs(5))
    options = COMPOSED[0] | {"box_format": "xyxy", "backend": route.backend, "ratio": route.tensor(torch.nan)}
    assert all(part.isnan().all() for part in box_loss_and_grad(pred, target, **options))


def test_a_sum_too_long_for_the_extension_goes_to_the_reference():
    name = "+".join(["iou"] * 17)
    assert_close(rows(*pairs(9), kind=name), 17 * rows(*pairs(9), kind="iou"))
    with pytest.raises(UnusableError, match="at most 16"):
        rows(*pairs(9), kind=name, backend="native")
