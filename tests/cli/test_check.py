import json

import pytest
import torch

from smoothciou_kernels import __version__, box_loss
from smoothciou_kernels.cli import main
from smoothciou_kernels.core.backends import native
from smoothciou_kernels.diagnostics import speed

from ..helpers import pairs
from ..routes import CPU, CUDA


def test_it_passes_and_times_each_fused_backend(capsys, monkeypatch):
    monkeypatch.setattr(speed, "SIZES", (100,))
    main(["check"])
    lines = capsys.readouterr().out.splitlines()
    assert __version__ in lines[0] and lines[-1].startswith("All passed")
    assert any(line.split()[:4] == ["ok", "cpu", "native", "oriented"] for line in lines)
    assert any(
        line.split()[:4] == ["ok", "cpu", "native", "speed"] and "x eager at 100 boxes" in line for line in lines
    )


def test_its_baseline_computes_the_same_loss():
    pred, target = pairs(100, "cxcywh")
    torch.testing.assert_close(speed.eager(pred, target), box_loss(pred, target, box_format="cxcywh"))


def failures(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["check", "--json", "--no-speed"])
    report = json.loads(capsys.readouterr().out)
    assert stopped.value.code == 1 and not report["passed"] and report["machine"]["torch"]
    return {(row["backend"], row["check"]): row["detail"] for row in report["results"] if row["status"] == "FAILED"}


def test_a_backend_that_fails_at_first_use_is_a_failure_and_not_absent(capsys, untried, monkeypatch):
    monkeypatch.setattr(native.CpuKernel, "driver", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in failures(capsys)["native", "first use"]


@pytest.mark.slow
def test_a_fault_in_one_kinds_machine_code_is_found(emulator, capsys, monkeypatch):
    """4 / pi**2 becomes 0.406: only the kinds built on CIoU have it, and only Triton's are changed."""
    run = emulator.run

    def faulty(ptx, name, *rest):
        run(ptx.replace("0f3ECF817B", "0f3ECFE17B") if name == "box_loss_kernel" else ptx, name, *rest)

    monkeypatch.setattr(emulator, "run", faulty)
    monkeypatch.setattr("smoothciou_kernels.core.backends.devices", lambda: [CPU, CUDA])
    found = failures(capsys)
    assert list(found) == [("triton", "every kind")] and found["triton", "every kind"].startswith("ciou is off by")
