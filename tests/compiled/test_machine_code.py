"""The kernels compiled for GPUs that are not there."""

import re
import struct
from functools import partial

import pytest
import torch

from bench import machine_code, scenes
from bench.stand_in import TARGETS
from smoothciou_kernels import box_loss, box_loss_and_grad
from smoothciou_kernels.detection import Assigner, Terms, detection_loss

from ..helpers import every_formula

every_target = pytest.mark.parametrize("target", TARGETS)


def everything(pred_dtype, target_dtype, **options):
    """Forward in two launches and backward, with both gradients and every optional input."""
    pred, target = (torch.rand(9000, 4).to(dtype).requires_grad_() for dtype in (pred_dtype, target_dtype))
    extras = {"weight": torch.rand(9000), "mask": torch.ones(9000, dtype=torch.bool), "lambda_dist": torch.tensor(3)}
    return lambda: box_loss(pred, target, box_format="xyxy", backend="triton", **extras | options).sum().backward()


def plain(dtype=torch.float32, **options):
    boxes = torch.rand(100, 4, dtype=dtype)
    return partial(box_loss_and_grad, boxes, boxes, box_format="cxcywh", backend="triton", **options)


@every_target
def test_the_op_compiles_without_spills(driver, target):
    works = [plain(), plain(torch.float64, kind="ciou"), everything(torch.bfloat16, torch.float16)]
    for work, launches in zip(works, (1, 1, 3), strict=True):
        assert [machine_code.spilled_bytes(kernel) for kernel in driver.compile(work, target)] == [0] * launches


@every_formula
def test_float32_moves_a_box_in_one_instruction_on_sm_90(driver, formula):
    (kernel,) = driver.compile(plain(**formula), "sm_90")
    code = machine_code.of_triton(kernel)
    assert code.spilled_bytes == 0
    assert set(code.access_bits("LDG")) == set(code.access_bits("STG")) == {128}
    assert not any(re.search(r"\b(BAR|STS|LDS|ATOM|RED|D[AMF][A-Z]+)\b", text) for text in code.loop())


def test_a_masked_row_is_not_loaded(driver):
    kernel = driver.compile(everything(torch.float32, torch.float32, reduction="none"), "sm_90")[0]
    loads = [text for text in machine_code.of_triton(kernel).loop() if "LDG.E.128" in text]
    assert loads and all(text.startswith("@") for text in loads)


def test_strided_boxes_compile(driver):
    boxes = torch.rand(4, 100).T
    (kernel,) = driver.compile(partial(box_loss, boxes, boxes, box_format="xywh", backend="triton"), "sm_90")
    assert set(machine_code.of_triton(kernel).access_bits("LDG")) == {32}


@pytest.mark.parametrize("kind", ["smooth_ciou", "ciou"])
def test_float64_constants_are_not_rounded_to_float32(driver, kind):
    """The interpreter would hide this."""
    (kernel,) = driver.compile(plain(torch.float64, kind=kind), "sm_90")
    constants = re.findall(
        r"arith.constant (?:dense<)?(-?\d\.\d+(?:[eE][-+]\d+)?)>? : .*f(?:32|64)", kernel.asm["ttir"]
    )
    inexact = [value for value in map(float, constants) if value * 2 % 1]
    assert 1e-7 in inexact and "truncf" not in kernel.asm["ttir"]
    assert not [value for value in inexact if struct.unpack("f", struct.pack("f", value))[0] == value]
    assert all(float(value) * 2 % 1 == 0 for value in re.findall(r"dense<(\S+?)> : tensor<\w*xf32", kernel.asm["ttir"]))


def criterion(dtype, bins, assigner, terms):
    head = scenes.untrained_head(2, 3, (64, 96), bins=bins, dtype=dtype)
    return lambda: (
        detection_loss(head, scenes.random_labels(2, 3, 3), assigner, terms, backend="triton").sum().backward()
    )


def check_criterion(kernels):
    assert [machine_code.spilled_bytes(kernel) for kernel in kernels] == [0] * 7
    assert not any(re.search(r"atomic_rmw.*f(16|32|64)", kernel.asm["ttir"]) for kernel in kernels)


@every_target
def test_the_criterion_compiles_without_spills_or_float_atomics(driver, target):
    check_criterion(driver.compile(criterion(torch.float16, 16, Assigner(), Terms()), target))


def test_the_criterions_other_branches_compile(driver):
    terms = Terms("ciou", torch.tensor(2.0), class_weights=torch.ones(3))
    check_criterion(driver.compile(criterion(torch.bfloat16, 1, Assigner(7, 1.0, 2.5, True, None), terms), "sm_90"))
