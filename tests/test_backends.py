"""The choice of a backend, where some are missing."""

import shutil
import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch

from smoothciou_kernels import backends, box_loss
from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core.backends import native
from smoothciou_kernels.core.backends.interface import UnusableError

from .helpers import pairs, run_python
from .rigs.builds import ROOT

CUDA = torch.device("cuda", 0)


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(kernels, "_loaded", {})


def test_backends_says_where_each_runs():
    found = backends()
    assert list(found) == ["triton", "native", "reference"]
    assert found["native"].usable and found["native"].devices["cpu"].startswith("C++")
    assert all("cpu" in status.devices | status.reasons for status in found.values())
    assert kernels.choose("auto", torch.device("cpu")).name == "native"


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
    output = run_python("-c", code, cwd=tmp_path, succeeds=False)
    assert output.count("loss 0.8571") == 3 and output.count("RuntimeWarning") == 1 and "usable None" in output
    assert "does not load" in output and "pip install --force-reinstall" in output.splitlines()[-1]


def test_without_triton_a_gpu_takes_the_extension(untried, monkeypatch):
    monkeypatch.setitem(sys.modules, "smoothciou_kernels.core.backends.triton", None)
    monkeypatch.setattr(native, "load", lambda device: native.CudaKernel(None, device.index))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kernels.choose("auto", CUDA).name == "native"
    with pytest.raises(UnusableError, match="Triton cannot be imported"):
        box_loss(*pairs(1), box_format="xyxy", backend="triton")


def test_a_gpu_that_neither_backend_fits_warns_once_with_both_causes(untried, monkeypatch):
    triton = pytest.importorskip("smoothciou_kernels.core.backends.triton")

    def too_old(*_):
        raise RuntimeError("PTX feature requires sm_70")

    def not_built(_):
        raise UnusableError("nvcc was not found")

    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(0, 4))
    monkeypatch.setattr(triton.TritonKernel, "run", too_old)
    monkeypatch.setattr(native, "load", not_built)
    with pytest.warns(RuntimeWarning, match="requires sm_70.*nvcc was not found") as caught:
        assert [kernels.choose("auto", CUDA).name for _ in range(2)] == ["reference"] * 2
    assert len(caught) == 1


def test_a_named_backend_raises_on_a_device_that_it_does_not_serve(untried):
    with pytest.raises(UnusableError, match="CPUs and NVIDIA GPUs only"):
        box_loss(*(boxes.to("meta") for boxes in pairs(1)), box_format="xyxy", backend="native")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_cuda_module_reports_a_missing_driver():
    module = pytest.importorskip("smoothciou_kernels._cuda", reason="built without nvcc")
    with pytest.raises(RuntimeError, match="CUDA error"):
        module.check(0)
