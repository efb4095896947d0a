"""Sends what the host knows about a batch to its device."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for queued work. CUDA has read ordinary memory when the call returns; others may not have."""
    return torch.from_numpy(values).to(device, non_blocking=device.type in ("cuda", "cpu"))
