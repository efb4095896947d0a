"""The choice of a backend, its proof at first use, and what happens where one is missing or wrong."""

import os
import re
import shutil
import sys
import warnings
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.torch_version import TorchVersion

from smoothciou_kernels import backends, box_loss
from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core.backends import native
from smoothciou_kernels.core.backends.interface import UnusableError

from ..helpers import differentiate, pairs, run_python
from ..rigs.builds import ROOT
from ..routes import CPU, CUDA

loss = partial(box_loss, box_format="xyxy")


def assert_right(function, device="cpu"):
    expected = differentiate(partial(loss, backend="reference"), *pairs(20))
    assert_close(differentiate(function, *pairs(20, device=device)), expected)


def test_backends_says_where_each_runs():
    found = backends()
    assert list(found) == ["triton", "native", "reference"]
    assert found["native"].usable and found["native"].devices["cpu"].startswith("C++")
    assert all("cpu" in status.devices | status.reasons for status in found.values())
    assert kernels.choose("auto", torch.device("cpu")).name == "native"


@pytest.mark.slow
def test_an_extension_that_will_not_load(tmp_path):
    package = shutil.copytree(
        ROOT / "smoothciou_kernels", tmp_path / "smoothciou_kernels", ignore=shutil.ignore_patterns("_cpu*", "_build*")
    )
    (package / f"_cpu{EXTENSION_SUFFIXES[0]}").write_text("not a library")
    code = """if True:
        import torch, warnings
        from smoothciou_kernels import backends, box_loss
        warnings.simplefilter("always")
        boxes = torch.tensor([[0., 0, 4, 2], [1, 1, 3, 5]])
        for _ in range(3):
            print(f"loss {box_loss(*boxes, box_format='xyxy', kind='iou'):.4f}")
        print("usable", backends()["native"].devices.get("cpu"))
        box_loss(*boxes, box_format="xyxy", backend="native")
    """
    output = run_python("-u", "-c", code, cwd=tmp_path, succeeds=False)
    assert output.count("loss 0.8571") == 3 and output.count("RuntimeWarning") == 1 and "usable None" in output
    assert "does not load" in output and "pip install --force-reinstall" in output.splitlines()[-1]


def test_a_stale_extension_is_refused_with_the_cure(untried, monkeypatch):
    monkeypatch.setattr("smoothciou_kernels._cpu.kinds_digest", "another")
    with pytest.warns(RuntimeWarning, match="stale.*pip install"):
        assert_right(loss)
    monkeypatch.undo()
    monkeypatch.setattr("smoothciou_kernels._cpu.sources_digest", "another")
    with pytest.raises(UnusableError, match="stale"):
        native.load(CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["None in sys.modules", "3.2.0 is older than 3.3"])
def test_without_a_usable_triton_a_gpu_takes_the_extension(untried, monkeypatch, cause):
    if "None" in cause:
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr("triton.__version__", "3.2.0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_right(loss, CUDA)
    assert kernels.choose("auto", CUDA).detail == "CUDA"
    with pytest.raises(UnusableError, match=f"Triton cannot be imported.*{cause}.*GPU builds for Linux"):
        loss(*pairs(1, device=CUDA), backend="triton")


def plant(monkeypatch, emulator, old, new):
    """A fault in each Triton kernel's machine code."""
    run = emulator.run
    monkeypatch.setattr(
        emulator, "run", lambda ptx, name, *rest: run(ptx.replace(old, new) if name[0] != "_" else ptx, name, *rest)
    )


def test_a_wrong_kernel_is_passed_over_with_one_warning(emulator, untried, monkeypatch):
    plant(monkeypatch, emulator, "0f3F000000", "0f3F008000")  # a half becomes 0.502
    with pytest.warns(
        RuntimeWarning, match="using backend='native'.*Triton.*failed its check.*reference has"
    ) as caught:
        assert_right(loss, CUDA)
        assert_right(loss, CUDA)
    assert len(caught) == 1
    with pytest.raises(UnusableError, match="failed its check"):
        loss(*pairs(1, device=CUDA), backend="triton")


@pytest.mark.gpu
def test_the_proof_reaches_the_cached_launcher(untried, monkeypatch):
    from smoothciou_kernels.core.backends.triton.kernel import box_loss_kernel

    def not_built(_):
        raise UnusableError("nvcc was not found")

    monkeypatch.setattr(box_loss_kernel, "variants", {})
    monkeypatch.setattr("smoothciou_kernels.core.compat.triton_launch_of", lambda _: lambda *_: 1 / 0)
    monkeypatch.setattr(native, "load", not_built)
    with pytest.warns(RuntimeWarning, match="slow PyTorch reference.*ZeroDivisionError.*nvcc was not found") as caught:
        assert_right(loss, CUDA)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, FakeTensorMode, partial(torch.autocast, "cuda"), partial(torch.device, "meta")]
)
def test_the_first_use_may_come_under_any_mode_and_draws_no_random_number(emulator, untried, mode):
    state, before = torch.get_rng_state(), emulator.launches
    with warnings.catch_warnings(), mode():
        warnings.simplefilter("error")
        assert kernels.choose("auto", CUDA).name == "triton"
    assert emulator.launches - before == 2 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "wrap",
    [
        partial(torch.compile, backend="aot_eager", fullgraph=True),
        lambda function: make_fx(function)(*pairs(20, device=CUDA)),
        lambda function: lambda pred, target: torch.func.vmap(function)(pred, target).mean(),
    ],
    ids=["compile", "make_fx", "vmap"],
)
@pytest.mark.gpu
def test_the_first_call_may_come_under_a_compiler(untried, wrap):
    torch.compiler.reset()
    assert_right(wrap(lambda pred, target: loss(pred, target, backend="triton")), CUDA)


def test_graph_capture_puts_the_proof_off_and_no_further(emulator, untried, monkeypatch):
    boxes, graph = pairs(20, device=CUDA), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = loss(*boxes)
    graph.replay()
    assert_close(captured, loss(*boxes, backend="reference"))
    plant(monkeypatch, emulator, "0f3F000000", "0f3F008000")
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert_right(loss, CUDA)


@pytest.mark.slow
def test_each_private_name_of_torch_may_be_missing():
    """Each is hidden while the package is imported, since torch itself still needs it."""
    code = r"""if True:
        import re, sys, torch
        from functools import partial, reduce
        from torch.fx.experimental.proxy_tensor import make_fx
        source = open("smoothciou_kernels/core/compat.py").read()
        paths = [f"_C.{path}" for path in re.findall(r'"torch._C",\s+"(.*?)"', source)]
        pred, target = torch.rand(2, 9, 4) + 1
        for path in [*paths, "_C._dynamo.guards._empty_strided_cpu", "autograd.forward_ad._current_level"]:
            *owners, name = path.split(".")
            owner = reduce(getattr, owners, torch)
            hidden = vars(owner).pop(name, None)
            for module in [module for module in sys.modules if module.startswith("smoothciou_kernels")]:
                if ops := getattr(sys.modules.pop(module), "LIBRARY", None):
                    ops._destroy()
            from smoothciou_kernels import box_loss
            if hidden is not None:
                setattr(owner, name, hidden)
            results = []
            for backend in ("native", "reference"):
                loss = partial(box_loss, box_format="cxcywh", backend=backend)
                jacobian = torch.autograd.functional.jacobian
                traced = make_fx(lambda p, t: loss(p, t))(target, target)
                results.append([jacobian(loss, (pred, target), vectorize=many) for many in (False, True)])
                results[-1] += [torch.func.grad(loss)(pred, target), traced(pred, target)]
            torch.testing.assert_close(*results)
            print("without", path)
    """
    assert run_python("-c", code).count("without") == 9


def test_no_private_name_of_torch_is_used_elsewhere():
    private = re.compile(r"\b(torch|triton|forward_ad)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\S* import .*\b_[a-z]")
    files = [path for path in (ROOT / "smoothciou_kernels").rglob("*.py") if path.name != "compat.py"]
    assert files and not [path for path in files if private.search(path.read_text(encoding="utf-8"))]


@pytest.mark.slow
def test_tritons_interpreter_runs_it_on_a_cpu():
    pytest.importorskip("triton", minversion="3.3")
    code = """if True:
        import torch
        from smoothciou_kernels import box_loss_and_grad, kinds
        pred, target = torch.rand(2, 9, 4).add(1).bfloat16()
        for kind in ("smooth_ciou", lambda pair: kinds.siou(pair) ** 2):
            options = {"box_format": "cxcywh", "kind": kind}
            results = [box_loss_and_grad(pred, target, backend=name, **options) for name in ("triton", "reference")]
            torch.testing.assert_close(*results)
    """
    run_python("-c", code, env={"TRITON_INTERPRET": "1"})


def test_a_named_backend_raises_on_a_device_that_it_does_not_serve(untried):
    with pytest.raises(UnusableError, match="CPUs and NVIDIA GPUs only"):
        box_loss(*(boxes.to("meta") for boxes in pairs(1)), box_format="xyxy", backend="native")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.slow
def test_the_cuda_module_reports_a_missing_driver():
    pytest.importorskip("smoothciou_kernels._cuda", reason="built without nvcc")
    code = "import smoothciou_kernels._cuda as module; module.check(0)"
    assert "RuntimeError: CUDA error" in run_python("-c", code, succeeds=False)


@pytest.mark.parametrize("errors", [1, 99])
def test_an_error_of_tritons_shared_cache_ends_no_call(emulator, monkeypatch, tmp_path, errors):
    from triton.runtime.cache import FileCacheManager

    loss(*pairs(20, device=CUDA), backend="triton")
    put, raised = FileCacheManager.put, []

    def busy(manager, *arguments, **options):
        if str(tmp_path) in manager.cache_dir and len(raised) < errors:
            raised.append(manager)
            raise OSError(16, "Device or resource busy")
        return put(manager, *arguments, **options)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(FileCacheManager, "put", busy)
    # No other test compiles these variants.
    boxes, weight = pairs(20, device=CUDA), torch.ones(20, dtype=torch.int32 if errors == 1 else torch.bool).cuda()
    options = {"kind": "0.25*piou+0.75*iou", "weight": weight}
    assert_close(loss(*boxes, backend="triton", **options), loss(*boxes, backend="reference", **options))
    assert raised and os.environ["TRITON_CACHE_DIR"] == str(tmp_path)


@pytest.mark.parametrize(
    ("version", "advice"),
    [
        ("2.6.0+cu124", "torch 2.7 or later"),
        ("2.7.1+cu128", 'pip install -U "triton-windows==3.3.*"'),
        ("2.11.0", 'pip install -U "triton-windows==3.6.*"'),
        ("2.14.1", 'pip install -U "triton-windows==3.8.*"'),
        ("2.99.0", "pip install -U triton-windows`"),
    ],
)
def test_windows_is_told_the_command_for_its_torch(untried, monkeypatch, version, advice):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(kernels, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert advice in backends()["triton"].reasons["cpu"]


def test_triton_is_not_tried_on_a_gpu_that_it_does_not_support(emulator, untried, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    before = emulator.launches
    with pytest.raises(UnusableError, match=r"compute capability 7\.0"):
        kernels.choose("triton", CUDA)
    assert emulator.launches == before and kernels.choose("auto", CUDA).name == "native"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("own", ["none", "tf32"])
def test_a_check_leaves_tf32_to_the_user(request, own):
    products = torch.backends.cuda.matmul
    for holder, precision in ((products, own), (torch.backends, "tf32")):
        request.addfinalizer(partial(setattr, holder, "fp32_precision", holder.fp32_precision))
        holder.fp32_precision = precision
    with kernels.verify.exact_matrix_products():
        assert products.fp32_precision == "ieee" and not products.allow_tf32
    assert products.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert products.fp32_precision == ("ieee" if own == "none" else own)
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize(
    ("mistake", "meant"),
    [
        ({"box_format": "xyxi"}, "xyxy"),
        ({"backend": "trition"}, "triton"),
        ({"reduction": "Mean"}, "mean"),
        ({"lamda_dist": 2}, "lambda_dist"),
        ({"diagonal": "enclose"}, "enclosing"),
        ({"weights": 1}, "weight"),
    ],
)
def test_a_misspelling_gets_a_suggestion(mistake, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        loss(*pairs(1), **mistake)
