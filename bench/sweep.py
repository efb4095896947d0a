"""Tries block sizes and warps on both GPU backends, to choose the fixed `Tuning` of each."""

import argparse
import itertools
from functools import partial
from typing import Any
from unittest import mock

import torch

from smoothciou_kernels import box_loss_and_grad
from smoothciou_kernels.core import backends as kernels
from smoothciou_kernels.core import plan
from smoothciou_kernels.core.backends.gpu import Tuning

from . import boxes, contenders, measure

_GRAPH_CALLS = 20


def candidates(backend: str) -> list[Tuning]:
    if backend == "native":
        shapes = [(32 * warps, warps) for warps in (4, 8, 16)]
    else:
        shapes = [(32 * warps * each, warps) for warps in (4, 8, 16) for each in (1, 2, 4)]
    return [Tuning(rows, warps, max_blocks=limit) for (rows, warps), limit in itertools.product(shapes, (2048, 8192))]


def device_time(work: measure.Work, device: torch.device, seconds: float) -> float:
    """Microseconds a call. On a GPU the calls are replayed from a graph, which takes the host out."""
    work()
    if device.type != "cuda":
        return 1e6 * measure.seconds(work, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            work()
    return measure.take_turns({"": graph.replay}, device, seconds)[""].median_us / _GRAPH_CALLS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 16_000_000])
    measure.add_arguments(parser, seconds=0.1)
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    pool, results = boxes.targets(None, torch.Generator().manual_seed(0)), []
    usable = {
        name: kernels.choose(name, device)
        for name, status in kernels.backends().items()
        if str(device) in status.devices
    }
    for rows, (backend, kernel) in itertools.product(args.rows, usable.items()):
        if not hasattr(kernel, "tuning"):
            continue
        pred, target, *_ = contenders.batches(contenders.Case(rows), pool, device)[0]
        work = partial(box_loss_and_grad, pred, target, box_format="cxcywh", backend=backend)
        expected, times = work(), {}
        for tuning in candidates(backend):
            plan.plans.clear()  # a plan keeps its launch
            with mock.patch.object(kernel, "tuning", tuning):
                torch.testing.assert_close(work(), expected, rtol=1e-4, atol=1e-5 / rows)
                times[tuning] = device_time(work, device, args.seconds)
        print(f"\n{backend}, {rows:,} boxes, best first")
        for tuning in sorted(times, key=times.__getitem__):
            print(f"  {times[tuning]:10.1f} us  {tuning}{'  (in use)' * (tuning == kernel.tuning)}")
            row: dict[str, Any] = {"backend": backend, "rows": rows, **tuning._asdict(), "us": times[tuning]}
            results.append(row)
    if not results:
        parser.error(f"no GPU backend runs on {device}")
    print(f"\nWrote {measure.save(args.out, device, 'sweep', results)}")


if __name__ == "__main__":
    main()
