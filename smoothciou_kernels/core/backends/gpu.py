"""What both GPU backends need for a launch."""

from typing import NamedTuple

import torch


class Tuning(NamedTuple):
    """How rows are spread over a GPU. `python -m bench.sweep` measures the alternatives."""

    block_rows: int
    warps: int
    # Up to here one block loops over all rows and reduces them, which saves a launch.
    single_block_rows: int = 8192
    # The same for float64 or oriented boxes, which would keep one multiprocessor busy for too long.
    single_block_heavy_rows: int = 512
    # A power of two. More rows than fit in this many blocks are looped over, which keeps the second launch tiny.
    max_blocks: int = 8192

    def blocks(self, rows: int, reduces: bool, is_heavy: bool = False) -> int:
        if reduces and rows <= (self.single_block_heavy_rows if is_heavy else self.single_block_rows):
            return 1
        return min(-(-rows // self.block_rows), self.max_blocks) or 1


def index_of(device: torch.device) -> int | None:
    """None unless the device is a GPU that Triton or the extension might serve."""
    return device.index if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    """Under the capture of a CUDA graph, nothing may wait for a result."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
