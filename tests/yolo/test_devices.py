"""What the criterion does for the device and the dtype of a run."""

import collections

import pytest
import torch

pytest.importorskip("ultralytics")
from smoothciou_kernels.core.backends.interface import FailedError
from smoothciou_kernels.core.backends.verify import require_close
from smoothciou_kernels.yolo import make_criterion
from smoothciou_kernels.yolo.criterion import verify
from smoothciou_kernels.yolo.criterion.route import Part

from .test_criterion import HAS_YOLO26, MODELS, batch_of, network, with_all_labels


@pytest.fixture
def variants(monkeypatch, untried):
    """Gives each kernel's count of variants, by the dtype of its head. Triton compiles once for each."""
    from smoothciou_kernels.detection.dense.assign import kernels as assignment
    from smoothciou_kernels.detection.dense.terms import losses as terms

    kernels = {"decode": assignment.decode_kernel, "pick": assignment.pick_kernel, "terms": terms.terms_kernel}
    seen = collections.Counter()
    for name, kernel in kernels.items():

        def counted(warps, arguments, name=name, launch=kernel.for_triton):
            seen[name, next(arguments[part] for part in ("box_logits", "class_logits") if part in arguments).dtype] += 1
            return launch(warps, arguments)

        monkeypatch.setattr(kernel, "variants", {})
        monkeypatch.setattr(kernel, "for_triton", counted)
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_compiles_nothing_for_float32(variants, dtype):
    model, batch = network().cuda(), batch_of(device="cuda")
    model.criterion = make_criterion(model, kind="ciou")
    assert not variants
    with torch.autocast("cuda", dtype):
        model(batch)[0].sum().backward()
        first_step = variants.copy()
        with torch.inference_mode():
            model.eval()(batch)
    assert variants == first_step == {("decode", dtype): 1, ("pick", dtype): 2, ("terms", dtype): 2}
    assert model.criterion.fused


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith(("segment", "pose"))])
def test_each_dtype_is_compared_with_stock_at_its_first_step(name, monkeypatch, untried):
    if "26" in name and not HAS_YOLO26:
        pytest.skip("came with Ultralytics 8.4")
    model = MODELS[name]().cuda()
    batch = {key: value.cuda() for key, value in with_all_labels(batch_of()).items()}
    model.criterion, compared, compare = make_criterion(model), [], verify.fused
    monkeypatch.setattr(verify, "fused", lambda *given: compared.append(given[3:]) or compare(*given))
    with torch.autocast("cuda", torch.bfloat16):
        model(batch)
    with torch.inference_mode(), torch.autocast("cuda"):  # Ultralytics validates in float16 even so
        model.eval()(batch)
        model(batch)
    branches = 1 + ("26" in name)
    assert model.criterion.fused
    assert compared == [("auto", torch.bfloat16)] * branches + [("auto", torch.float16)] * branches


@pytest.mark.gpu
def test_kernels_that_differ_from_stock_are_left_out_one_part_at_a_time(monkeypatch, untried):
    model, compare = MODELS["pose"]().cuda(), verify.fused
    batch = {key: value.cuda() for key, value in with_all_labels(batch_of()).items()}
    outputs, criterion = model(batch["img"]), make_criterion(model, kind="ciou")
    monkeypatch.setattr(verify, "fused", lambda *given: "a wrong keypoint" if given[2] else compare(*given))
    with pytest.warns(RuntimeWarning, match="a wrong keypoint"):
        found = criterion(outputs, batch)[0]
    assert criterion.stock._branch.route().part is Part.DETECTION
    torch.testing.assert_close(found, model.init_criterion()(outputs, batch)[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_rounding_is_forgiven(dtype):
    expected = torch.logspace(-9, 2, 50)
    require_close("rounded", expected.to(dtype), expected, 0, 0)
    wrong = (expected * (1 + 3 * torch.finfo(dtype).eps)).to(dtype)
    for found, value in zip(wrong[expected > 1e-4], expected[expected > 1e-4], strict=True):
        with pytest.raises(FailedError):
            require_close("wrong", found, value, 0, 0)


def test_on_an_apple_gpu_only_the_box_term_is_replaced_by_default():
    criterion = make_criterion(network(), scope="box")
    criterion.stock.device, criterion.scope = torch.device("mps"), "auto"
    assert not criterion.fused and "box term" in criterion.description
    criterion.stock.device = torch.device("cpu")
    assert criterion.fused
