"""What reaches the CUDA driver, through Triton's real cache and launcher."""

import struct
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from bench import scenes
from bench.counting import count
from bench.stand_in import STREAM
from smoothciou_kernels import box_loss, box_loss_and_grad
from smoothciou_kernels.core.backends import triton as triton_backend
from smoothciou_kernels.core.backends.triton.kernel import box_loss_kernel
from smoothciou_kernels.detection import detection_loss
from smoothciou_kernels.detection.triton import assignment, terms

loss = partial(box_loss, box_format="xyxy", backend="triton")


def variants(*launchers):
    """As Triton counts them, and as we do."""
    return [(len(launcher.function.device_caches[0][0]), len(launcher.variants)) for launcher in launchers]


@pytest.mark.parametrize(("rows", "forward"), [(0, 1), (2000, 1), (134_400, 2)])
def test_launches_and_syncs(driver, rows, forward):
    pred, target = torch.rand(rows, 4, requires_grad=True), torch.rand(rows, 4)
    extras = {"mask": torch.ones(rows, dtype=torch.bool), "weight": torch.rand(rows), "lambda_dist": torch.tensor(3.0)}
    for options in ({}, extras):
        assert count(partial(loss, pred, target, **options), driver)[:2] == (forward, 0)
    backward = partial(torch.autograd.grad, loss(pred, target, **extras), pred, torch.ones(()), retain_graph=True)
    assert count(backward, driver)[:2] == (1, 0)
    value, before = loss(pred, target), driver.launches
    value.backward()
    assert driver.launches == before  # it only scales the gradient that forward wrote


def test_the_first_launch_may_come_under_a_transform(driver, monkeypatch):
    empty, loaded = torch.empty, []
    monkeypatch.setattr(torch, "empty", lambda *shape, device, **options: empty(*shape, **options))
    monkeypatch.setattr(triton_backend.TritonKernel, "__init__", lambda self, _: setattr(self, "index", -1))

    def load(x):
        loaded.append(triton_backend.load(torch.device("cuda", 0)).name)
        return x

    torch.func.grad(load)(torch.ones(()))
    with FakeTensorMode():
        load(None)
    assert loaded == ["triton"] * 2


def test_no_compile_for_a_new_size_stride_or_setting(driver):
    def run(rows):
        pred = torch.rand(rows, 4, requires_grad=True)
        loss(pred, torch.rand(rows, 4), lambda_dist=rows / 7).backward()
        weight = torch.rand(rows * 17)[rows % 3 :: 1 + rows % 16][:rows]
        loss(pred, torch.rand(rows, 4), weight=weight, avg_factor=rows, reduction="mean").backward()

    run(2)
    before = variants(box_loss_kernel)
    for rows in [*range(1, 301), 1024, 100_000]:
        run(rows)
    assert variants(box_loss_kernel) == before


def test_a_cached_launch_passes_what_tritons_own_does(driver):
    pred, target = torch.rand(2, 700, 4, dtype=torch.float64)
    options = {"box_format": "xywh", "backend": "triton", "reduction": "none", "lambda_dist": 0.7, "eps_shape": 0.3}
    numbers = [struct.unpack("Q", struct.pack("d", value))[0] for value in (0.7, 0.3, 1.0)]
    outputs = []
    for new_variants in (1, 0):
        known = len(box_loss_kernel.variants)
        config, words = driver.last_launch(lambda: outputs.extend(box_loss_and_grad(pred, target, **options)), 15)
        assert len(box_loss_kernel.variants) - known == new_variants
        assert words == [*(t.data_ptr() for t in (pred, target, *outputs[-2:])), 700, 4, 1, 4, 1, 0, 0, 0, *numbers]
        assert (list(config.grid), list(config.block), config.stream) == ([2, 1, 1], [256, 1, 1], STREAM)


def test_a_misaligned_view_never_gets_the_aligned_variant(driver):
    storage, target = torch.rand(41), torch.rand(10, 4)
    loss(storage[:40].view(10, 4), target, kind="diou")
    ((theirs, ours),) = variants(box_loss_kernel)
    loss(storage[1:].view(10, 4), target, kind="diou")
    assert variants(box_loss_kernel) == [(theirs + 1, ours + 1)]


def test_the_criterion_meets_its_budgets(driver):
    launchers = [assignment.decode_kernel, assignment.pick_kernel, assignment.claim_kernel, assignment.weigh_kernel]
    launchers += [terms.terms_kernel, terms.total_kernel]
    head = scenes.untrained_head(16, 80, (640, 640))

    def step(head, labels):
        torch.autograd.grad(detection_loss(head, labels, backend="triton").sum(), head[:2])

    step(scenes.untrained_head(1, 1, (32, 64)), scenes.random_labels(1, 1, 1))
    before = variants(*launchers)
    for objects, megabytes in ((0, 150), (9, 150), (500, 200)):
        found = count(partial(step, head, scenes.random_labels(16, objects, 80)), driver)
        assert found.launches <= 15 and found.syncs == 0 and found.allocated <= megabytes * 1e6
    assert variants(*launchers) == before
