"""The rig catches the mistakes that a GPU would, and counts what a GPU would do."""

from functools import partial

import pytest
import torch

from bench.counting import count
from smoothciou_kernels import box_loss
from smoothciou_kernels.core import arguments, compat

from ..helpers import pairs, run_python

loss = partial(box_loss, box_format="xyxy")
both_backends = pytest.mark.parametrize("backend", ["triton", "native"])


@pytest.fixture
def x(emulator):
    return torch.tensor([3.0, 1.0, 2.0], device="cuda")


MISMATCHES = {
    "add": (lambda x: x + torch.ones(3), "same device"),
    "cat": (lambda x: torch.cat((x, torch.ones(3))), "same device"),
    "stack of 0-d": (lambda x: torch.stack((x[0], torch.ones(()))), "same device"),
    "two GPUs": (lambda x: x + x.to("cuda:1"), "same device"),
    "matrix product": (lambda x: x[None] @ torch.ones(3, 1), "same device"),
    "numpy": (lambda x: x.numpy(), "cuda:0 device type tensor"),
    "GPU index": (lambda x: torch.ones(4)[x.long()], "indices should be"),
    "index on another GPU": (lambda x: x[x.to("cuda:1").long() - 1], "indices should be"),
    "CPU generator": (lambda x: x.uniform_(generator=torch.Generator()), "device type for generator"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_device_mismatch_raises_every_time(x, name):
    mismatch, message = MISMATCHES[name]
    (x + x).uniform_()  # the same ops without a mismatch must not hide it
    for _ in range(2):
        with pytest.raises((RuntimeError, TypeError), match=message):
            mismatch(x)


def test_a_0_d_tensor_and_an_index_may_be_on_the_cpu(x):
    assert (x * torch.tensor(2.0))[torch.tensor([0])].item() == 6


@both_backends
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_our_kernels_refuse_memory_that_is_not_on_their_gpu(emulator, monkeypatch, backend, device):
    monkeypatch.setattr(arguments, "_check_device", lambda *_: None)
    boxes = pairs(5, device="cuda")
    loss(*boxes, weight=torch.ones(5, device="cuda"), backend=backend)
    with pytest.raises(RuntimeError, match=f"illegal address.*{device}"):
        loss(*boxes, weight=torch.ones(5, device=device), backend=backend)


@both_backends
def test_a_launch_on_another_stream_is_refused(emulator, monkeypatch, backend):
    boxes = pairs(5, device="cuda")
    loss(*boxes, backend=backend)
    monkeypatch.setattr(compat, "current_stream", lambda _: 0)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="not the current one"):
        loss(*boxes, reduction="sum" if backend == "native" else "mean", backend=backend)


def test_a_graph_replays_its_ops_and_allows_no_wait(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * x
        with pytest.raises(RuntimeError, match="capturing"):
            x[0].item()
    x.fill_(5)
    graph.replay()
    assert doubled.tolist() == [10] * 3


@pytest.mark.parametrize(
    ("work", "launches", "syncs"),
    [
        (lambda x: x.view(3, 1) * 2, 1, 0),
        (lambda x: x.sum().item(), 1, 1),
        (lambda x: x[x > 1], 2, 1),
        (lambda x: x[[1, 0]], 1, 1),
        (lambda x: x.new_tensor([1.0, 2.0]), 0, 1),
        (lambda x: torch.tensor(1.0, device=x.device), 0, 1),
        (lambda x: (torch.tensor([1.0, 2.0]) * 2).to(x.device), 0, 1),
        (lambda x: torch.tensor([1.0, 2.0]).to(x.device, non_blocking=True) * 2, 1, 0),
        (lambda x: x[torch.tensor([1, 0])], 1, 1),
        (lambda x: x.cpu().square().tolist(), 0, 1),
        (lambda x: torch.repeat_interleave(x.long()), 2, 2),
        (lambda x: torch.repeat_interleave(x.long(), output_size=6), 2, 0),
    ],
)
def test_it_counts_each_way_of_waiting(x, work, launches, syncs):
    assert count(lambda: work(x))[:2] == (launches, syncs)


@both_backends
def test_no_kernel_runs_while_only_the_host_is_timed(x, backend):
    from . import cuda

    pred, target = pairs(5, device="cuda")
    expected = loss(pred.requires_grad_(), target, backend=backend)
    expected.backward()
    before = cuda.launches()
    with cuda.only_the_host():
        (2 * loss(pred, target, backend=backend)).backward()
        x.add_(1)
    assert cuda.launches() == before
    assert x.add(1).tolist() == [4, 2, 3] and loss(pred, target, backend=backend) == expected


def test_it_must_come_before_torch(emulator):
    assert "before torch" in run_python("-c", "import torch, tests.rigs.cuda", succeeds=False)
