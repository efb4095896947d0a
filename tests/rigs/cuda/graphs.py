"""A CUDA graph is a list of the ops and launches that were made under its capture."""

from collections.abc import Callable

import torch

from . import runtime


class Graph:
    """Stands in for torch.cuda.CUDAGraph."""

    in_capture: "Graph | None" = None

    def capture_begin(self, *_, **__) -> None:
        self.steps: list[Callable[[], None]] = []
        Graph.in_capture, runtime.capturing.value = self, True

    def capture_end(self) -> None:
        Graph.in_capture, runtime.capturing.value = None, False

    @torch.no_grad()
    def replay(self) -> None:
        for step in self.steps:
            step()


def is_capturing() -> bool:
    return Graph.in_capture is not None


def record(step: Callable[[], None]) -> None:
    Graph.in_capture.steps.append(step)


def replace() -> None:
    torch.cuda.CUDAGraph = Graph
    torch.cuda.is_current_stream_capturing = is_capturing
