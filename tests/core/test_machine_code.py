"""The kernels compiled for GPUs that are not there."""

import os
import re
import struct
from functools import partial

import pytest
import torch

from smoothciou_kernels import box_loss, box_loss_and_grad

from ..helpers import TARGETS, every_formula, run_python

pytest.importorskip("triton", minversion="3.3")
from bench import machine_code

rand = partial(torch.rand, device="cuda")


@pytest.fixture
def for_sm_90(emulator):
    from ..rigs.cuda import compile_for

    return partial(compile_for, "sm_90")


def everything(pred_dtype, target_dtype, **options):
    """Forward in two launches and backward, with both gradients and every optional input."""
    pred, target = (rand(9000, 4).to(dtype).requires_grad_() for dtype in (pred_dtype, target_dtype))
    extras = {"weight": rand(9000), "mask": rand(9000) >= 0, "lambda_dist": torch.tensor(3).cuda()}
    return lambda: box_loss(pred, target, box_format="xyxy", backend="triton", **extras | options).sum().backward()


def plain(dtype=torch.float32, **options):
    boxes = rand(9, 4, dtype=dtype)
    return partial(box_loss_and_grad, boxes, boxes, box_format="cxcywh", backend="triton", **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_and_format_compiles_without_spills(emulator, target):
    assert run_python("-m", "tests.rigs.cuda", "tests.core.every_kind", target).endswith("all compiled\n")


@every_formula
def test_float32_moves_a_box_in_one_instruction_on_sm_90(for_sm_90, formula):
    (kernel,) = for_sm_90(plain(**formula))
    code = machine_code.of_triton(kernel)
    assert code.spilled_bytes == 0
    assert set(code.access_bits("LDG")) == set(code.access_bits("STG")) == {128}
    assert not any(re.search(r"\b(BAR|STS|LDS|ATOM|RED|D[AMF][A-Z]+)\b", text) for text in code.loop())


def test_a_masked_row_is_not_loaded(for_sm_90):
    kernel = for_sm_90(everything(torch.float32, torch.float32, reduction="none"))[0]
    loads = [text for text in machine_code.of_triton(kernel).loop() if "LDG.E.128" in text]
    assert loads and all(text.startswith("@") for text in loads)


def test_strided_boxes_compile(for_sm_90):
    boxes = rand(4, 100).T
    (kernel,) = for_sm_90(partial(box_loss, boxes, boxes, box_format="xywh", backend="triton"))
    assert set(machine_code.of_triton(kernel).access_bits("LDG")) == {32}


@pytest.mark.parametrize("kind", ["smooth_ciou", "ciou"])
def test_float64_constants_are_not_rounded_to_float32(for_sm_90, kind):
    (kernel,) = for_sm_90(plain(torch.float64, kind=kind))
    constants = re.findall(
        r"arith.constant (?:dense<)?(-?\d\.\d+(?:[eE][-+]\d+)?)>? : .*f(?:32|64)", kernel.asm["ttir"]
    )
    inexact = [value for value in map(float, constants) if value * 2 % 1]
    assert 1e-7 in inexact and "truncf" not in kernel.asm["ttir"]
    assert not [value for value in inexact if struct.unpack("f", struct.pack("f", value))[0] == value]
    assert all(float(value) * 2 % 1 == 0 for value in re.findall(r"dense<(\S+?)> : tensor<\w*xf32", kernel.asm["ttir"]))


def test_the_extension_spills_nothing_on_sm_90():
    module = pytest.importorskip("smoothciou_kernels._cuda", reason="built without nvcc")
    if "90" not in os.environ.get("SMOOTHCIOU_CUDA_ARCHS", "90").split():
        pytest.skip("built for other GPUs")
    stacks = machine_code.extension_stack_bytes(module.__file__, "sm_90")
    # box_loss_kernel<double, both, true, ...>: a composed kind in float64 needs more registers than a thread can have.
    excused = [name for name in stacks if re.search(r"box_loss_kernelId\w+GradientsE2ELb1E", name)]
    assert len(excused) == 2 and [size for name, size in stacks.items() if name not in excused] == [0] * 12
